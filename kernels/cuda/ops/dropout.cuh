// The dropout mask, hashed where it is used. It is the host's mask, bit for bit.
//
// Elements form rows of 1,024. Each row and each column has two keys, and an element draws the low bits of
// (r0 + c0)(r1 + c1). A block hashes the columns' keys once, into shared memory.

#pragma once

#include "rows.cuh"

constexpr u32 MASK_WIDTH = 1024, MASK_RANGE = 1 << 30;

__shared__ __align__(16) uint2 column_keys[MASK_WIDTH];

struct Mask {
    u64 seed;
    // The smallest draw that is kept.
    u32 threshold;
    float factor;

    INLINE bool keeps_all() const { return threshold == 0 && factor == 1.0f; }

    // SplitMix64.
    INLINE uint2 keys(u64 index) const {
        u64 x = seed + index * 0x9e3779b97f4a7c15;
        x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
        x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
        x ^= x >> 31;
        return {u32(x), u32(x >> 32)};
    }

    // Every thread of a block calls this before `applied`.
    INLINE void prepare() const {
        if (keeps_all()) return;
        NO_UNROLL for (u32 column = threadIdx.x; column < MASK_WIDTH; column += THREADS)
            column_keys[column] = keys(column);
        __syncthreads();
    }

    // The four elements from `index` on, masked and rescaled. With ALIGNED, the index is a multiple of four.
    template <bool ALIGNED> INLINE Values applied(Values values, u64 index) const {
        if (keeps_all()) return values;
        const u32 start = ALIGNED ? index % MASK_WIDTH & ~3 : index % MASK_WIDTH;
        const uint2 first = keys(MASK_WIDTH + index / MASK_WIDTH);
        const uint2 second = !ALIGNED && start + 4 > MASK_WIDTH ? keys(MASK_WIDTH + index / MASK_WIDTH + 1) : first;
        UNROLL for (int i = 0; i < 4; i++) {
            const uint2 row = start + i < MASK_WIDTH ? first : second, column = column_keys[(start + i) % MASK_WIDTH];
            values.lane[i] *= (row.x + column.x) * (row.y + column.y) % MASK_RANGE >= threshold ? factor : 0.0f;
        }
        return values;
    }

    // A quad of `rows`, masked and rescaled.
    template <bool ALIGNED> INLINE Values applied(Values values, Rows<ALIGNED> rows, u64 row, i64 column) const {
        return applied<ALIGNED>(values, row * rows.width + column);
    }
};
