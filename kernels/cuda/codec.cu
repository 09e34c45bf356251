// Block quantisation. src/codec/ states the formats, and has the same arithmetic.

#include "tile.cuh"

enum Code : u64 { NF4, FP8, INT8, INT4 };

struct Codec {
    Code code;
    u64 block, row, blocks_per_row, skipped, block_bytes;

    __device__ bool is_packed() const { return code == NF4 || code == INT4; }
};

struct Encode {
    u64 first_tile;
    Codec codec;
    Operand from;
    u64 elements;
    // Zero if each block has its own.
    u64 magnitudes;
    u64 to;
    u64 blocks;
};

struct Decode {
    u64 first_tile;
    Codec codec;
    Operand to;
    i64 len;
    u64 fresh;
    // A range of the operands that follow the table's last row.
    u64 first_term, end_term;
};

constexpr int WARPS = THREADS / 32;
constexpr u32 FP8_REBIAS = (127 - 7) << 3;

constexpr float nf4_level(int code) {
    constexpr float LEVELS[16] = {
        -1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,
        -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,
        0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
        0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.0f};
    return LEVELS[code];
}

__device__ __forceinline__ float largest(Code code) {
    return code == NF4 ? 1.0f : code == FP8 ? 448.0f : code == INT8 ? 127.0f : 7.0f;
}

__device__ __forceinline__ u32 nearest(Code code, float scaled) {
    float value = scaled > -largest(code) ? scaled : -largest(code);
    value = value < largest(code) ? value : largest(code);
    if (code == NF4) {
        u32 below = 0;
#pragma unroll
        for (int level = 0; level < 15; level++) below += (nf4_level(level) + nf4_level(level + 1)) / 2.0f < value;
        return below;
    }
    if (code != FP8) return __float_as_uint(value + 12582912.0f) & (code == INT8 ? 255 : 15);
    const float size = fabsf(value);
    const u32 bits = __float_as_uint(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - FP8_REBIAS;
    return (size < 1.0f / 64 ? __float_as_uint(size + 16384.0f) & 0x7f : normal) | (__float_as_uint(value) >> 24 & 0x80);
}

__device__ __forceinline__ float level(Code code, const float* nf4, u32 bits) {
    if (code == NF4) return nf4[bits];
    if (code != FP8) return code == INT8 ? int(bits ^ 128) - 128 : int(bits ^ 8) - 8;
    const u32 size = bits & 0x7f, normal = size == 0x7f ? 0x7fc00000 : (size + FP8_REBIAS) << 20;
    return __uint_as_float((size < 8 ? __float_as_uint(int(size) * (1.0f / 512)) : normal) | (bits & 0x80) << 24);
}

// A warp for each block: one pass finds its scale, and another writes its codes.
extern "C" __global__ void __launch_bounds__(THREADS) encode(const Encode* __restrict__ rows, u64 count, u64 tiles) {
    for_tiles(rows, count, tiles, [](Encode row, u64 tile) {
        const Codec codec = row.codec;
        const u64 end = min(row.blocks, (tile + 1) * WARPS * ROUNDS);
        const int thread = threadIdx.x % 32;
#pragma unroll 1
        for (u64 block = tile * WARPS * ROUNDS + threadIdx.x / 32; block < end; block += WARPS) {
            const u64 column = (block + codec.skipped) % codec.blocks_per_row * codec.block;
            const u64 start =
                (block + codec.skipped) / codec.blocks_per_row * codec.row + column - codec.skipped * codec.block;
            const i64 len = min(min(codec.block, codec.row - column), row.elements - start);
            const Operand from = {row.from.address + start * row.from.size(), row.from.dtype};

            float magnitude;
            if (row.magnitudes) {
                magnitude = at<float>(row.magnitudes)[block];
            } else {
                u32 most = 0;
#pragma unroll 1
                for (i64 first = thread * 4; first < len; first += 128) {
                    const Values values = load(from, Quad(first, len));
                    for (int lane = 0; lane < 4; lane++) most = max(most, __float_as_uint(values.lane[lane]) & 0x7fffffff);
                }
                for (int step = 16; step > 0; step /= 2) most = max(most, __shfl_xor_sync(~0u, most, step));
                magnitude = __uint_as_float(min(most, 0x7f800000u));
            }
            float factor = 1.0f / fmaxf(magnitude, codec.code == NF4 ? 1e-38f : 1e-35f) * largest(codec.code);
            if (codec.code != NF4 && magnitude == 0.0f) factor = 1.0f;

            const u64 to = row.to + block * codec.block_bytes, code_bytes = codec.block_bytes - 4;
            if (thread == 0) *at<float>(to + code_bytes) = codec.code == NF4 ? magnitude : 1.0f / factor;
#pragma unroll 1
            for (u64 quad = thread; quad < code_bytes / (codec.is_packed() ? 2 : 4); quad += 32) {
                const Values values = load(from, Quad(quad * 4, len));
                u32 codes[4];
                for (int lane = 0; lane < 4; lane++) codes[lane] = nearest(codec.code, values.lane[lane] * factor);
                if (codec.is_packed()) at<u16>(to)[quad] = codes[0] << 4 | codes[1] | codes[2] << 12 | codes[3] << 8;
                else at<u32>(to)[quad] = codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24;
            }
        }
    });
}

// Where an element is: the first byte of its block, its index there, and how many elements that block has.
struct Place {
    u64 block, index, len;

    __device__ Place(const Codec& codec, u64 element) {
        const u64 at = element + codec.skipped * codec.block, row = at / codec.row, column = at - row * codec.row;
        const u64 in_row = column / codec.block;
        block = (row * codec.blocks_per_row + in_row - codec.skipped) * codec.block_bytes;
        index = column - in_row * codec.block;
        len = min(codec.block, codec.row - in_row * codec.block);
    }
};

// A quad of one term. It takes two loads if it lies in one block, on a multiple of four.
__device__ __forceinline__ Values decoded(const Codec& codec, const float* nf4, u64 term, Quad quad) {
    Values values = {};
    const Place place(codec, max(quad.first, 0ll));
    if (quad.first >= 0 && place.index % 4 == 0 && place.index + 4 <= place.len) {
        const u64 block = term + place.block;
        const float scale = *at<float>(block + codec.block_bytes - 4);
        const u32 word = codec.is_packed() ? at<u16>(block)[place.index / 4] : at<u32>(block)[place.index / 4];
        for (int lane = 0; lane < 4; lane++) {
            const u32 bits = codec.is_packed() ? word >> 4 * (lane ^ 1) & 15 : word >> 8 * lane & 255;
            values.lane[lane] = level(codec.code, nf4, bits) * scale;
        }
        return values;
    }
#pragma unroll
    for (int lane = 0; lane < 4; lane++) {
        if (!quad.has(lane)) continue;
        const Place own(codec, quad.first + lane);
        const u64 block = term + own.block;
        const u32 byte = at<u8>(block)[codec.is_packed() ? own.index / 2 : own.index];
        const u32 bits = codec.is_packed() ? byte >> (4 - own.index % 2 * 4) & 15 : byte;
        values.lane[lane] = level(codec.code, nf4, bits) * *at<float>(block + codec.block_bytes - 4);
    }
    return values;
}

extern "C" __global__ void __launch_bounds__(THREADS) decode(const Decode* __restrict__ rows, u64 count, u64 tiles) {
    // Each level has a bank to itself, so no look-up waits for another.
    __shared__ float nf4[16];
    if (threadIdx.x == 0) {
#pragma unroll
        for (int code = 0; code < 16; code++) nf4[code] = nf4_level(code);
    }
    __syncthreads();
    const Operand* terms = reinterpret_cast<const Operand*>(rows + count);
    for_tiles(rows, count, tiles, [=](Decode row, u64 tile) {
        Quad quad(row.to, row.len, tile);
#pragma unroll 1
        for (int round = 0; round < ROUNDS && !quad.past_end(); round++, quad = quad.after(1)) {
            Values sum = {};
            if (!row.fresh) sum = load(row.to, quad);
#pragma unroll 1
            for (u64 index = row.first_term; index < row.end_term; index++) {
                const Values values = decoded(row.codec, nf4, terms[index].address, quad);
                const bool replaces = row.fresh && index == row.first_term;
                for (int lane = 0; lane < 4; lane++)
                    sum.lane[lane] = replaces ? values.lane[lane] : sum.lane[lane] + values.lane[lane];
            }
            store(row.to, quad, sum);
        }
    });
}
