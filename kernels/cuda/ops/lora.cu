// The three narrow products of a LoRA adapter, in fp32, straight from activations of any dtype.
//
// A `factor` is [rank, width] in fp32. `inner` is [rows, padded] in fp32, where `padded` is the rank rounded up to
// RANKS, and is zero past the rank. Dropout is hashed as the wide operand is read or written, so no mask is stored.
// With `aligned`, the width is a multiple of four, and the wide operand and the factor start on a quad.

#include "dropout.cuh"

constexpr int RANKS = 8;

template <bool ALIGNED> INLINE Rows<ALIGNED> fp32_like(Rows<ALIGNED> wide, u64 address) {
    return {{address, F32}, wide.width, wide.width};
}

INLINE Rows<true> inner_rows(u64 address, u32 padded) { return {{address, F32}, padded, padded}; }

// inner = scale * dropout(x) * factor^T. A warp takes 8 rows and RANKS ranks, with its lanes across the width.
KERNEL(THREADS) lora_project(Operand x, u64 factor, float2* inner, u64 rows, i64 width, u32 rank, u32 padded,
                             u64 aligned, float scale, const Mask mask) {
    constexpr int ROWS = 8;
    mask.prepare();
    const u32 lane = lane_index(), first_rank = blockIdx.x % (padded / RANKS) * RANKS;
    const u64 first_row = (u64(blockIdx.x / (padded / RANKS)) * (THREADS / WARP) + warp_index()) * ROWS;
    if (first_row >= rows) return;

    float sums[ROWS * RANKS] = {};
    specialised(x, width, aligned, [&](auto wide) {
        NO_UNROLL for (i64 column = lane * 4; column < width; column += WARP * 4) {
            Values values[ROWS], weights[RANKS];
            UNROLL for (int row = 0; row < ROWS; row++) values[row] = wide.load(min(first_row + row, rows - 1), column);
            UNROLL for (int r = 0; r < RANKS; r++)
                weights[r] = fp32_like(wide, factor).load(min(first_rank + r, rank - 1), column);
            UNROLL for (int row = 0; row < ROWS; row++) {
                const Values kept = mask.applied(values[row], wide, first_row + row, column);
                UNROLL for (int r = 0; r < RANKS; r++)
                    UNROLL for (int i = 0; i < 4; i++)
                        sums[row * RANKS + r] = fmaf(kept.lane[i], weights[r].lane[i], sums[row * RANKS + r]);
            }
        }
    });
    // Pairs of lanes swap halves of their sums and add, until each lane has two totals.
    UNROLL for (int step = 0; step < 5; step++) {
        const int distance = 16 >> step, half = 2 * distance;
        const bool upper = lane & distance;
        UNROLL for (int i = 0; i < WARP; i++) {
            if (i >= half) continue;
            const float kept = upper ? sums[i + half] : sums[i], given = upper ? sums[i] : sums[i + half];
            sums[i] = kept + __shfl_xor_sync(ALL_LANES, given, distance);
        }
    }
    const u64 row = first_row + lane / 4;
    const u32 r = first_rank + lane % 4 * 2;
    if (row < rows)
        inner[(row * padded + r) / 2] = {r < rank ? sums[0] * scale : 0, r + 1 < rank ? sums[1] * scale : 0};
}

// y = dropout(inner * factor) + bias, to which cuBLAS then adds the base product. The rank may be zero, and the bias
// absent. A warp takes 16 rows and 128 columns.
KERNEL(THREADS) lora_expand(u64 inner, u64 factor, Operand bias, Operand y, u64 rows, i64 width, u32 rank, u32 padded,
                            u64 aligned, const Mask mask) {
    constexpr int ROWS = 16;
    mask.prepare();
    const u32 across = (width + WARP * 4 - 1) / (WARP * 4);
    const i64 column = (i64(blockIdx.x % across) * WARP + lane_index()) * 4;
    const u64 first_row = (u64(blockIdx.x / across) * (THREADS / WARP) + warp_index()) * ROWS;
    if (first_row >= rows || column >= width) return;

    const Values biases = bias.address ? load(bias, Quad(column, width)) : Values{};
    specialised(y, width, aligned, [&](auto wide) {
        Values sums[ROWS] = {};
        NO_UNROLL for (u32 first_rank = 0; first_rank < rank; first_rank += 4) {
            Values weights[4];
            UNROLL for (int r = 0; r < 4; r++)
                weights[r] = fp32_like(wide, factor).load(min(first_rank + r, rank - 1), column);
            UNROLL for (int row = 0; row < ROWS; row++) {
                const Values narrow = inner_rows(inner, padded).load(min(first_row + row, rows - 1), first_rank);
                UNROLL for (int r = 0; r < 4; r++)
                    UNROLL for (int i = 0; i < 4; i++)
                        sums[row].lane[i] = fmaf(narrow.lane[r], weights[r].lane[i], sums[row].lane[i]);
            }
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (first_row + row >= rows) break;
            Values values = mask.applied(sums[row], wide, first_row + row, column);
            UNROLL for (int i = 0; i < 4; i++) values.lane[i] += biases.lane[i];
            wide.store(first_row + row, column, values);
        }
    });
}

// inner^T * dropout(x) over band `blockIdx.y` of the rows, for `column_sums` to add up. Each band's result is
// [rank, width], or [width, rank] if `transposed`. A thread takes a quad of columns and RANKS ranks.
KERNEL(THREADS) lora_gradient(u64 inner, Operand x, float* bands, u64 rows, i64 width, u32 rank, u32 padded,
                              u64 aligned, u64 band, u64 transposed, const Mask mask) {
    constexpr int DEPTH = 4;
    mask.prepare();
    const u32 first_rank = blockIdx.x % (padded / RANKS) * RANKS;
    const i64 column = (i64(blockIdx.x / (padded / RANKS)) * THREADS + threadIdx.x) * 4;
    if (column >= width) return;

    const u64 end = min(rows, (blockIdx.y + 1) * band);
    Values sums[RANKS] = {};
    specialised(x, width, aligned, [&](auto wide) {
        NO_UNROLL for (u64 first_row = blockIdx.y * band; first_row < end; first_row += DEPTH) {
            Values values[DEPTH];
            UNROLL for (int row = 0; row < DEPTH; row++) values[row] = wide.load(min(first_row + row, end - 1), column);
            UNROLL for (int row = 0; row < DEPTH; row++) {
                if (first_row + row >= end) break;
                const Values kept = mask.applied(values[row], wide, first_row + row, column);
                const Values narrow[2] = {inner_rows(inner, padded).load(first_row + row, first_rank),
                                          inner_rows(inner, padded).load(first_row + row, first_rank + 4)};
                UNROLL for (int r = 0; r < RANKS; r++)
                    UNROLL for (int i = 0; i < 4; i++)
                        sums[r].lane[i] = fmaf(narrow[r / 4].lane[r % 4], kept.lane[i], sums[r].lane[i]);
            }
        }
    });
    const u64 next_rank = transposed ? 1 : width, next_column = transposed ? rank : 1;
    float* result = bands + u64(blockIdx.y) * rank * width + first_rank * next_rank + column * next_column;
    UNROLL for (int r = 0; r < RANKS; r++)
        UNROLL for (int i = 0; i < 4; i++)
            if (first_rank + r < rank && column + i < width) result[r * next_rank + i * next_column] = sums[r].lane[i];
}
