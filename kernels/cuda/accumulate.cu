// The ordered fp32 sum of gradients.

#include "tile.cuh"

struct Accumulate {
    u64 first_tile;
    u64 sum;
    i64 len;
    u64 fresh;
    // A range of the operands that follow the table's last row.
    u64 first_term, end_term;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(const Accumulate* __restrict__ rows, u64 count, u64 tiles) {
    const Operand* terms = reinterpret_cast<const Operand*>(rows + count);
    for_tiles(rows, count, tiles, [=](Accumulate row, u64 tile) {
        constexpr int DEPTH = 2;
        const Operand total = {row.sum, F32};
        Quad quad(total, row.len, tile);
#pragma unroll 1
        for (int round = 0; round < ROUNDS && !quad.past_end(); round += DEPTH, quad = quad.after(DEPTH)) {
            Values sums[DEPTH] = {};
#pragma unroll
            for (int i = 0; i < DEPTH; i++)
                if (!row.fresh) sums[i] = load(total, quad.after(i));
#pragma unroll 1
            for (u64 index = row.first_term; index < row.end_term; index++) {
                const Operand term = terms[index];
                uint4 bits[DEPTH];
#pragma unroll
                for (int i = 0; i < DEPTH; i++) bits[i] = fetch(term, quad.after(i));
#pragma unroll
                for (int i = 0; i < DEPTH; i++) {
                    const Values values = widen(term.dtype, bits[i]);
                    for (int lane = 0; lane < 4; lane++) sums[i].lane[lane] += values.lane[lane];
                }
            }
#pragma unroll
            for (int i = 0; i < DEPTH; i++) store(total, quad.after(i), sums[i]);
        }
    });
}
