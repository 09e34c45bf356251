// Packs and unpacks: copies or clears any number of byte ranges, whatever they hold.

#include "tile.cuh"

struct Pack {
    u64 first_tile;
    // Zero clears the destination.
    u64 from;
    u64 to;
    i64 bytes;
};

// Sixteen bytes from an address that is aligned only for `T`.
template <typename T> __device__ __forceinline__ uint4 assemble(u64 address) {
    constexpr int PER_WORD = 4 / sizeof(T);
    u32 words[4] = {};
    for (int part = 0; part < 4 * PER_WORD; part++)
        words[part / PER_WORD] |= u32(at<T>(address)[part]) << 8 * sizeof(T) * (part % PER_WORD);
    return {words[0], words[1], words[2], words[3]};
}

// Writes this thread's aligned 16-byte lines, from byte `first` and before byte `end`.
template <int DEPTH, typename Read>
__device__ __forceinline__ void move_lines(Pack row, i64 first, i64 end, Read read) {
    constexpr int STRIDE = THREADS * 16;
#pragma unroll 1
    for (int round = 0; round < ROUNDS && first < end; round += DEPTH, first += DEPTH * STRIDE) {
        uint4 lines[DEPTH] = {};
        for (int i = 0; i < DEPTH; i++)
            if (first + i * STRIDE < end) lines[i] = read(row.from + first + i * STRIDE);
        for (int i = 0; i < DEPTH; i++)
            if (first + i * STRIDE < end) *at<uint4>(row.to + first + i * STRIDE) = lines[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) pack(const Pack* __restrict__ rows, u64 count, u64 tiles) {
    for_tiles(rows, count, tiles, [](Pack row, u64 tile) {
        const i64 head = min(i64(-row.to % 16), row.bytes);
        const i64 end = head + (row.bytes - head & -16);
        if (tile == 0 && threadIdx.x < 32) {
            // The head and the tail have under 16 bytes each: a thread for every one.
            const bool in_head = threadIdx.x < 16;
            const i64 byte = in_head ? threadIdx.x : end + threadIdx.x - 16;
            if (byte < (in_head ? head : row.bytes)) *at<u8>(row.to + byte) = row.from ? *at<u8>(row.from + byte) : 0;
        }
        const i64 first = head + tile * TILE * 4 + threadIdx.x * 16;
        const u64 skew = row.from - row.to;
        if (!row.from) move_lines<1>(row, first, end, [](u64) { return uint4{}; });
        else if (skew % 16 == 0) move_lines<4>(row, first, end, [](u64 from) { return *at<uint4>(from); });
        else if (skew % 4 == 0) move_lines<2>(row, first, end, assemble<u32>);
        else if (skew % 2 == 0) move_lines<1>(row, first, end, assemble<u16>);
        else move_lines<1>(row, first, end, assemble<u8>);
    });
}
