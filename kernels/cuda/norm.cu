// The sum of squares, in the integer digits that src/norm.rs explains. They add to the same value in any
// order, so each block writes its own sum, with no atomics, and the host merges them.

#include "tile.cuh"

constexpr int DIGIT_BITS = 50;
constexpr u32 NON_FINITE_EXPONENT = 255;
constexpr int NON_FINITE = 0x7fffffff;

// A 128-bit two's complement integer.
struct Digit {
    u64 low, high;

    static __device__ Digit of(i64 value) { return {u64(value), u64(value >> 63)}; }

    __device__ Digit operator+(Digit other) const {
        const u64 sum = low + other.low;
        return {sum, high + other.high + (sum < low)};
    }
};

struct SquareSum {
    i64 place;
    Digit first, second;

    // The same sum with its digits at a place that is no lower.
    __device__ SquareSum raised(i64 to) const {
        if (to == place) return *this;
        return {to, {}, to == place + 1 ? first : Digit{}};
    }

    __device__ SquareSum merge(SquareSum other) const {
        const i64 top = max(place, other.place);
        const SquareSum a = raised(top), b = other.raised(top);
        return {top, a.first + b.first, a.second + b.second};
    }
};

// 1.5 × 2^52 units of the digit at `place`. Adding it rounds to a whole unit, and leaves the count in the low bits.
__device__ __forceinline__ double bias(int place) {
    return __longlong_as_double(i64(DIGIT_BITS * place - 301 + 1023 + 52) << 52 | 1ll << 51);
}

template <int DEPTH> __device__ __forceinline__ SquareSum square_sum_of(const Values (&quads)[DEPTH]) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < DEPTH * 4; i++) largest = max(largest, __float_as_uint(quads[i / 4].lane[i % 4]) << 1);
    const u32 exponent = largest >> 24;
    if (exponent == NON_FINITE_EXPONENT) return {NON_FINITE, {}, {}};
    const int place = (exponent + DIGIT_BITS / 2 - 1) / (DIGIT_BITS / 2);

    const double high_bias = bias(place), low_bias = bias(place - 1);
    u64 high = 0, low = 0;
#pragma unroll
    for (int i = 0; i < DEPTH * 4; i++) {
        // The square is exact, so fusing it into a sum changes no bit.
        const double value = quads[i / 4].lane[i % 4];
        const double rounded = fma(value, value, high_bias);
        const double rest = fma(value, value, high_bias - rounded);
        high += __double_as_longlong(rounded);
        low += __double_as_longlong(rest + low_bias);
    }
    high -= u64(__double_as_longlong(high_bias)) * (DEPTH * 4);
    low -= u64(__double_as_longlong(low_bias)) * (DEPTH * 4);
    return {place, Digit::of(high), Digit::of(low)};
}

struct Squares {
    u64 first_tile;
    u64 values;
    i64 len;
};

// Eight blocks fit on a multiprocessor, which is how many the host launches.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    square_sum(const Squares* __restrict__ rows, u64 count, u64 tiles, SquareSum* __restrict__ sums) {
    SquareSum sum = {};
    for_tiles(rows, count, tiles, [&](Squares row, u64 tile) {
        constexpr int DEPTH = 4;
        const Operand values = {row.values, F32};
        Quad quad(values, row.len, tile);
#pragma unroll 1
        for (int round = 0; round < ROUNDS && !quad.past_end(); round += DEPTH, quad = quad.after(DEPTH)) {
            Values quads[DEPTH];
#pragma unroll
            for (int i = 0; i < DEPTH; i++) quads[i] = load(values, quad.after(i));
            sum = sum.merge(square_sum_of(quads));
        }
    });

    // Each round, the upper half of the threads that are left hand their sums to the lower half.
    __shared__ SquareSum handed[THREADS];
#pragma unroll 1
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) handed[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < half) sum = sum.merge(handed[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
