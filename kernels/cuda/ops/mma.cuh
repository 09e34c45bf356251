// Products of half-precision tiles on tensor cores, accumulated in fp32.
//
// A warp's accumulators are strips of 16 rows. Of each 8 columns of a strip, a lane holds columns 2 * (lane % 4) and the
// next, in row lane / 4 and in the row 8 below.

#pragma once

#include "rows.cuh"

template <int STRIPS, int COLS> struct Accumulators {
    // Rows that a lane has a part of.
    static constexpr int ROWS = 2 * STRIPS;
    float values[STRIPS][COLS / 8][4] = {};

    static INLINE u32 row_of(int row) { return row * 8 + lane_index() / 4; }

    // Calls `work(value, row, pair, side)` for each of this lane's values. `row` counts to ROWS, and the value is in
    // column `column_of(pair) + side`.
    template <typename Work> INLINE void each(Work work) {
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int pair = 0; pair < COLS / 8; pair++)
                UNROLL for (int side = 0; side < 2; side++) work(get(row, pair, side), row, pair, side);
    }

    static INLINE u32 column_of(int pair) { return pair * 8 + lane_index() % 4 * 2; }
    INLINE float& get(int row, int pair, int side) { return values[row / 2][pair][row % 2 * 2 + side]; }
};

// Rows of DIM halves in global memory, `stride` bytes apart.
struct Head {
    u64 address, stride;

    INLINE u64 row(u32 position) const { return address + position * stride; }
};

// Copies BYTES to shared memory in the background, or clears them unless `present`.
template <int BYTES> INLINE void copy_async(u32 to, u64 from, bool present) {
    const u32 size = present ? BYTES : 0;
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
}

// Makes every copy that the block has started visible to all of it.
INLINE void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Rows of DIM halves in shared memory. A row's 16-byte chunks are permuted by its number, so that the 8 rows which one
// `ldmatrix` reads lie in different banks. The address is a multiple of 128.
template <int DIM> struct Tile {
    static constexpr u32 ROW_BYTES = 2 * DIM;
    u32 address;

    // `rows` is a multiple of 8.
    INLINE Tile after(u32 rows) const { return {address + rows * ROW_BYTES}; }
    INLINE u32 chunk(u32 row, u32 index) const { return address + row * ROW_BYTES + (index ^ row % 8) * 16; }

    // Starts to copy ROWS rows from `first` on. Those from `end` on are zero.
    template <int ROWS> INLINE void fill(Head from, u32 first, u32 end) const {
        constexpr u32 CHUNKS = DIM / 8, STEP = THREADS / CHUNKS;
        const u32 row = threadIdx.x / CHUNKS, index = threadIdx.x % CHUNKS, to = chunk(row, index);
        UNROLL for (u32 step = 0; step < ROWS; step += STEP) {
            const u32 position = first + row + step;
            copy_async<16>(to + step * ROW_BYTES, from.row(min(position, end - 1)) + index * 16, position < end);
        }
    }

    // Reads square (`down`, `across`) of 16 by 16 as four 8 by 8 matrices. `start` is this lane's `chunk` in the first.
    template <bool TRANSPOSED> static INLINE uint4 square(u32 start, int down, int across) {
        const u32 from = (start ^ across % 4 * 32) + across / 4 * 128 + down * 16 * ROW_BYTES;
        uint4 m;
        if (TRANSPOSED)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(from) : "memory");
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(from) : "memory");
        return m;
    }

    // Starts for `square` that give its matrices column by column, and row by row.
    INLINE u32 by_columns() const { return chunk(lane_index() % 16, lane_index() / 16); }
    INLINE u32 by_rows() const { return chunk(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2); }
};

template <DType D> INLINE void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
#define MMA(type)                                                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};"                                                                                         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if (D == F16) MMA("f16");
    else MMA("bf16");
#undef MMA
}

// c += a * b^T, for the first STRIPS strips of `a` and the first COLS rows of `b`.
template <DType D, int STRIPS, int COLS, int DIM>
INLINE void add_row_products(Accumulators<STRIPS, COLS>& c, Tile<DIM> a, Tile<DIM> b) {
    UNROLL for (int k = 0; k < DIM / 16; k++) {
        uint4 left[STRIPS];
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            left[strip] = a.template square<false>(a.by_columns(), strip, k);
        UNROLL for (int n = 0; n < COLS / 16; n++) {
            const uint4 right = b.template square<false>(b.by_rows(), n, k);
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                mma<D>(c.values[strip][2 * n], left[strip], right.x, right.y);
                mma<D>(c.values[strip][2 * n + 1], left[strip], right.z, right.w);
            }
        }
    }
}

// c += a * b, for the first COLS rows of `b`. `a` is rounded to the tile's dtype, and never leaves the registers.
template <DType D, int STRIPS, int COLS, int DIM>
INLINE void add_product(Accumulators<STRIPS, DIM>& c, const Accumulators<STRIPS, COLS>& a, Tile<DIM> b) {
    UNROLL for (int k = 0; k < COLS / 16; k++) {
        uint4 left[STRIPS];
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            const float *near = a.values[strip][2 * k], *far = a.values[strip][2 * k + 1];
            left[strip] = {narrow_pair(D, near[0], near[1]), narrow_pair(D, near[2], near[3]),
                           narrow_pair(D, far[0], far[1]), narrow_pair(D, far[2], far[3])};
        }
        UNROLL for (int n = 0; n < DIM / 16; n++) {
            const uint4 right = b.template square<true>(b.by_columns(), k, n);
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                mma<D>(c.values[strip][2 * n], left[strip], right.x, right.y);
                mma<D>(c.values[strip][2 * n + 1], left[strip], right.z, right.w);
            }
        }
    }
}
