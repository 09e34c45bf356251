// SGD and Lion: unscale, clip, update and cast in one pass. src/momentum.rs explains the coefficients.

#include "tile.cuh"

struct MomentumStep {
    float gradient_scale, l2, shrink, lr, direction[2], carry[2];
    u64 is_signed;

    // Compiled with --fmad=false, so it rounds as the host does.
    __device__ void apply(float gradient, float& master, float& moment) const {
        gradient = gradient * gradient_scale + master * l2;
        const float blend = moment * direction[0] + gradient * direction[1];
        const float sign = blend > 0.0f ? 1.0f : blend < 0.0f ? -1.0f : blend;
        moment = flush(moment * carry[0] + gradient * carry[1]);
        master = master * shrink - lr * (is_signed ? sign : blend);
    }
};

struct Momentum {
    u64 first_tile;
    // The addresses of the moment and the weight are zero if there is none.
    u64 gradient, master, moment;
    Operand weight;
    i64 len;
    MomentumStep step;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    momentum(const Momentum* __restrict__ rows, u64 count, u64 tiles) {
    for_tiles(rows, count, tiles, [](Momentum row, u64 tile) {
        Quad quad({row.master, F32}, row.len, tile);
#pragma unroll 1
        for (int round = 0; round < ROUNDS && !quad.past_end(); round++, quad = quad.after(1)) {
            const Values gradient = load({row.gradient, F32}, quad);
            Values master = load({row.master, F32}, quad);
            Values moment = row.moment ? load({row.moment, F32}, quad) : Values{};
#pragma unroll
            for (int lane = 0; lane < 4; lane++)
                row.step.apply(gradient.lane[lane], master.lane[lane], moment.lane[lane]);
            store({row.master, F32}, quad, master);
            if (row.moment) store({row.moment, F32}, quad, moment);
            if (row.weight.address) store(row.weight, quad, master);
        }
    });
}
