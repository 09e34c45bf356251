// Conversion between fp32, fp16 and bf16.

#include "tile.cuh"

struct Cast {
    u64 first_tile;
    Operand from, to;
    i64 len;
};

extern "C" __global__ void __launch_bounds__(THREADS) cast(const Cast* __restrict__ rows, u64 count, u64 tiles) {
    for_tiles(rows, count, tiles, [](Cast row, u64 tile) {
        constexpr int DEPTH = 4;
        Quad quad(row.to, row.len, tile);
#pragma unroll 1
        for (int round = 0; round < ROUNDS && !quad.past_end(); round += DEPTH, quad = quad.after(DEPTH)) {
            uint4 bits[DEPTH];
#pragma unroll
            for (int i = 0; i < DEPTH; i++) bits[i] = fetch(row.from, quad.after(i));
#pragma unroll
            for (int i = 0; i < DEPTH; i++) store(row.to, quad.after(i), widen(row.from.dtype, bits[i]));
        }
    });
}
