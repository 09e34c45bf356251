// Adam and AdamW: unscale, clip, update and cast in one pass. src/adam.rs explains the coefficients.

#include "tile.cuh"

struct AdamStep {
    float gradient_scale, l2, shrink, betas[2], complements[2], step_size, deviation_scale, eps;

    // Compiled with --fmad=false, so it rounds as the host does.
    __device__ void apply(float gradient, float& master, float& mean, float& variance) const {
        gradient = gradient * gradient_scale + master * l2;
        mean = flush(mean * betas[0] + gradient * complements[0]);
        variance = flush(variance * betas[1] + gradient * gradient * complements[1]);
        const float denominator = sqrtf(variance) * deviation_scale + eps;
        master = master * shrink - step_size * (mean / denominator);
    }
};

struct Adam {
    u64 first_tile;
    u64 gradient, master, mean, variance;
    // Its address is zero if there is none.
    Operand weight;
    i64 len;
    AdamStep step;
};

extern "C" __global__ void __launch_bounds__(THREADS) adam(const Adam* __restrict__ rows, u64 count, u64 tiles) {
    for_tiles(rows, count, tiles, [](Adam row, u64 tile) {
        Quad quad({row.master, F32}, row.len, tile);
#pragma unroll 1
        for (int round = 0; round < ROUNDS && !quad.past_end(); round++, quad = quad.after(1)) {
            const Values gradient = load({row.gradient, F32}, quad);
            Values master = load({row.master, F32}, quad);
            Values mean = load({row.mean, F32}, quad);
            Values variance = load({row.variance, F32}, quad);
#pragma unroll
            for (int lane = 0; lane < 4; lane++)
                row.step.apply(gradient.lane[lane], master.lane[lane], mean.lane[lane], variance.lane[lane]);
            store({row.master, F32}, quad, master);
            store({row.mean, F32}, quad, mean);
            store({row.variance, F32}, quad, variance);
            if (row.weight.address) store(row.weight, quad, master);
        }
    });
}
