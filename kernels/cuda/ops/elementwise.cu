// Ops in which each result depends on one element of each argument. A block takes one tile.

#include "dropout.cuh"

struct Map {
    Operand from[3], to[2];
    // One element that `function` gets as its last argument.
    Operand scalar;
    i64 len;
};

template <int INPUTS, int OUTPUTS, typename Function> INLINE void map(const Map& job, Function function) {
    constexpr int DEPTH = INPUTS == 1 ? 4 : 2;
    const float scalar = job.scalar.address ? element(job.scalar, 0) : 1.0f;
    Quad quad(i64(blockIdx.x) * TILE + threadIdx.x * 4, job.len);
    NO_UNROLL for (int round = 0; round < ROUNDS && !quad.past_end(); round += DEPTH, quad = quad.after(DEPTH)) {
        uint4 bits[DEPTH][INPUTS];
        UNROLL for (int depth = 0; depth < DEPTH; depth++)
            UNROLL for (int input = 0; input < INPUTS; input++)
                bits[depth][input] = fetch(job.from[input], quad.after(depth));
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            if (quad.after(depth).past_end()) break;
            Values from[3] = {}, to[2];
            UNROLL for (int input = 0; input < INPUTS; input++)
                from[input] = widen(job.from[input].dtype, bits[depth][input]);
            UNROLL for (int i = 0; i < 4; i++) {
                const float2 results = function(from[0].lane[i], from[1].lane[i], from[2].lane[i], scalar);
                to[0].lane[i] = results.x, to[1].lane[i] = results.y;
            }
            UNROLL for (int output = 0; output < OUTPUTS; output++)
                store(job.to[output], quad.after(depth), to[output]);
        }
    }
}

#define MAP(name, inputs, outputs, ...)                                                             \
    KERNEL(THREADS) name(const Map job) {                                                           \
        map<inputs, outputs>(job, [](float a, float b, float c, float scalar) -> float2 __VA_ARGS__); \
    }

INLINE float sigmoid(float x) { return __frcp_rn(1.0f + expf(-x)); }
INLINE float normal_below(float x) { return 0.5f * erfcf(x * -0.70710678f); }

// The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
constexpr float LINEAR = 1.5957691216f, CUBIC = 0.044715f * LINEAR;

MAP(scale, 1, 1, { return {a * scalar}; })
MAP(add, 2, 1, { return {a + b}; })
MAP(where_positive, 2, 1, { return {a <= 0.0f ? 0.0f : b}; })
MAP(squared_difference, 2, 1, { return {(a - b) * (a - b)}; })
MAP(squared_error_backward, 2, 1, { return {2.0f * (a - b) * scalar}; })
MAP(swiglu, 2, 1, { return {a * sigmoid(a) * b}; })
MAP(swiglu_backward, 3, 2, {
    const float s = sigmoid(a);
    return {c * b * s * (1.0f + a * (1.0f - s)), c * a * s};
})
MAP(gelu, 1, 1, { return {a * normal_below(a)}; })
MAP(gelu_backward, 2, 1, { return {b * (normal_below(a) + a * 0.39894228f * expf(-0.5f * a * a))}; })
MAP(tanh_gelu, 1, 1, { return {a * sigmoid(a * (LINEAR + CUBIC * a * a))}; })
MAP(tanh_gelu_backward, 2, 1, {
    const float s = sigmoid(a * (LINEAR + CUBIC * a * a)), slope = s * (1.0f - s);
    // Far from zero the slope vanishes, and the polynomial may be infinite.
    return {b * (slope == 0.0f ? s : s + a * slope * (LINEAR + 3.0f * CUBIC * a * a))};
})

KERNEL(THREADS) dropout(Operand x, Operand y, i64 len, const Mask mask) {
    mask.prepare();
    Quad quad(i64(blockIdx.x) * TILE + threadIdx.x * 4, len);
    NO_UNROLL for (int round = 0; round < ROUNDS && !quad.past_end(); round++, quad = quad.after(1))
        store(y, quad, mask.applied<true>(load(x, quad), quad.first));
}
