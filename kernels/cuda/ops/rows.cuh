// What the training ops share: rows of any float dtype, read a quad at a time, and reductions in a fixed order.
//
// No op uses a floating-point atomic, so a launch repeats bit for bit. The launchers, which check every length and
// choose every grid, are in zero-ops.

#pragma once

#include "tile.cuh"

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;
// Where a running maximum starts. It is finite, so subtracting it from itself gives zero.
constexpr float LOWEST = -3.402823466e38f;

INLINE float infinity() { return __uint_as_float(0x7f800000); }
INLINE float not_a_number() { return __uint_as_float(0x7fffffff); }
INLINE u32 lane_index() { return threadIdx.x % WARP; }
INLINE u32 warp_index() { return threadIdx.x / WARP; }

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE Operand advanced(Operand operand, u64 elements) {
    return {operand.address + elements * operand.size(), operand.dtype};
}

INLINE float element(Operand from, u64 index) {
    const u32 bits = from.dtype == F32 ? at<u32>(from.address)[index] : at<u16>(from.address)[index];
    return widen(from.dtype, {bits, 0, 0, 0}).lane[0];
}

// Two values, rounded to nearest even, as they lie in memory.
INLINE u32 narrow_pair(DType dtype, float first, float second) {
    u32 pair;
    if (dtype == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE void set_element(Operand to, u64 index, float value) {
    if (to.dtype == F32) at<float>(to.address)[index] = value;
    else at<u16>(to.address)[index] = narrow_pair(to.dtype, value, 0.0f);
}

// Rows of `width` elements, `stride` apart. A quad starts inside its row, and is zero past the row's end.
// With ALIGNED, every quad is known to be whole and aligned, and is one access with no test.
template <bool ALIGNED> struct Rows {
    Operand base;
    i64 width, stride;

    INLINE Values load(u64 row, i64 column) const {
        if (!ALIGNED) return ::load(advanced(base, row * stride), Quad(column, width));
        const u64 address = advanced(base, row * stride + column).address;
        if (base.dtype == F32) return widen(F32, *at<uint4>(address));
        const uint2 pairs = *at<uint2>(address);
        return widen(base.dtype, {pairs.x, pairs.y, 0, 0});
    }

    INLINE void store(u64 row, i64 column, Values values) const {
        if (!ALIGNED) return ::store(advanced(base, row * stride), Quad(column, width), values);
        const u64 address = advanced(base, row * stride + column).address;
        const float* v = values.lane;
        if (base.dtype == F32) *at<float4>(address) = {v[0], v[1], v[2], v[3]};
        else *at<uint2>(address) = {narrow_pair(base.dtype, v[0], v[1]), narrow_pair(base.dtype, v[2], v[3])};
    }
};

INLINE Rows<false> rows_of(Operand base, i64 width) { return {base, width, width}; }

// Calls `work(rows)`. For loops that arithmetic bounds, not memory: if `aligned`, the dtype becomes a constant and
// the accesses lose their tests.
template <typename Work> INLINE void specialised(Operand base, i64 width, bool aligned, Work work) {
    if (!aligned) work(rows_of(base, width));
    else if (base.dtype == F32) work(Rows<true>{{base.address, F32}, width, width});
    else if (base.dtype == F16) work(Rows<true>{{base.address, F16}, width, width});
    else work(Rows<true>{{base.address, BF16}, width, width});
}

struct Sum {
    INLINE float operator()(float a, float b) const { return a + b; }
};

// It passes over a NaN, which then shows in the sum of exponentials.
struct Largest {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each LANES neighbouring lanes, all of which get the result.
template <int LANES = WARP, typename Combine> INLINE float over_lanes(float value, Combine combine) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <typename Combine> INLINE float over_block(float value, Combine combine) {
    __shared__ float of_warps[WARP];
    value = over_lanes(value, combine);
    if (blockDim.x == WARP) return value;
    __syncthreads();
    if (lane_index() == 0) of_warps[warp_index()] = value;
    __syncthreads();
    value = of_warps[0];
    NO_UNROLL for (u32 warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warps[warp]);
    return value;
}

// The most threads in a block that works on one row.
constexpr int ROW_THREADS = 512;

// Calls `work(column)` for each of this thread's quads in a row that the block shares.
template <typename Work> INLINE void for_quads(i64 width, Work work) {
    NO_UNROLL for (i64 column = threadIdx.x * 4; column < width; column += blockDim.x * 4) work(column);
}

// Token ids or labels, u32 or i64.
struct Indices {
    u64 address, is_wide;

    INLINE i64 operator[](u64 index) const { return is_wide ? at<i64>(address)[index] : at<u32>(address)[index]; }
};
