// How a launch is cut into tiles, and how a thread reads and writes its share of one.
//
// A kernel takes a table with a row for each job, so one launch serves any number of tensors. Rows are cut
// into tiles, and a block finds the row of its tile by binary search. A thread works on quads of four
// elements: a 128-bit access in fp32, with neighbouring threads at neighbouring addresses. Quads are laid on
// the alignment of one operand, so the first and last of a row may be partial. Those, and operands that are
// aligned differently, go element by element.
//
// The constants and rows are mirrored in src/cuda.rs.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int THREADS = 128;
// Accesses that a thread makes to each operand in a tile.
constexpr int ROUNDS = 8;
constexpr int TILE = THREADS * ROUNDS * 4;

enum DType : u64 { F32, F16, BF16 };

struct Operand {
    u64 address;
    DType dtype;

    __device__ u64 size() const { return dtype == F32 ? 4 : 2; }
};

// Says that the address is in global memory, which the compiler cannot know of one read from a table.
template <typename T> __device__ __forceinline__ T* at(u64 address) {
    // Unless each use hides its address from the others, NVRTC 12.0 to 12.4 never finish compiling some of the ops.
    asm("" : "+l"(address));
    return static_cast<T*>(__cvta_global_to_generic(address));
}

// Calls `work(row, tile within the row)` for each of this block's tiles.
template <typename Row, typename Work>
__device__ __forceinline__ void for_tiles(const Row* __restrict__ rows, u64 count, u64 tiles, Work work) {
    for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        u64 low = 0, high = count;
        while (high - low > 1) {
            const u64 middle = (low + high) / 2;
            (rows[middle].first_tile <= tile ? low : high) = middle;
        }
        const Row row = rows[low];
        work(row, tile - row.first_tile);
    }
}

// Elements `first` to `first + 3` of a row, of which only those from 0 to `len - 1` exist.
struct Quad {
    i64 first, len;

    __device__ Quad(i64 first, i64 len) : first(first), len(len) {}

    // This thread's first quad in `tile`, on the alignment of `anchor`.
    __device__ Quad(Operand anchor, i64 len, u64 tile) : len(len) {
        const u64 skew = (anchor.address >> (anchor.dtype == F32 ? 2 : 1)) % 4;
        first = tile * TILE + threadIdx.x * 4 - skew;
    }

    __device__ Quad after(int rounds) const {
        Quad later = *this;
        later.first += rounds * THREADS * 4;
        return later;
    }

    __device__ bool past_end() const { return first >= len; }
    __device__ bool has(int lane) const { return u64(first + lane) < u64(len); }
    __device__ bool is_vector(u64 address, u64 bytes) const {
        return first >= 0 && first + 4 <= len && address % bytes == 0;
    }
};

struct Values {
    float lane[4];
};

// A quad's bits, zero where it has no element. Halves fill the first two words. Widening is left to `widen`,
// so that a thread can have several loads in flight before it waits for one.
__device__ __forceinline__ uint4 fetch(Operand from, Quad quad) {
    const u64 address = from.address + quad.first * from.size();
    u32 bits[4];
    if (from.dtype == F32) {
        if (quad.is_vector(address, 16)) return *at<uint4>(address);
        for (int lane = 0; lane < 4; lane++) bits[lane] = quad.has(lane) ? at<u32>(address)[lane] : 0;
        return {bits[0], bits[1], bits[2], bits[3]};
    }
    if (quad.is_vector(address, 8)) {
        const uint2 pairs = *at<uint2>(address);
        return {pairs.x, pairs.y, 0, 0};
    }
    for (int lane = 0; lane < 4; lane++) bits[lane] = quad.has(lane) ? at<u16>(address)[lane] : 0;
    return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16, 0, 0};
}

__device__ __forceinline__ Values widen(DType dtype, uint4 bits) {
    if (dtype == F16) {
        const u16 halves[4] = {u16(bits.x), u16(bits.x >> 16), u16(bits.y), u16(bits.y >> 16)};
        Values wide;
        for (int lane = 0; lane < 4; lane++) asm("cvt.f32.f16 %0, %1;" : "=f"(wide.lane[lane]) : "h"(halves[lane]));
        return wide;
    }
    if (dtype == BF16) bits = {bits.x << 16, bits.x & 0xffff0000, bits.y << 16, bits.y & 0xffff0000};
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)};
}

__device__ __forceinline__ Values load(Operand from, Quad quad) { return widen(from.dtype, fetch(from, quad)); }

// Rounds to nearest even, and writes the elements that exist.
__device__ __forceinline__ void store(Operand to, Quad quad, Values values) {
    const u64 address = to.address + quad.first * to.size();
    const float* wide = values.lane;
    if (to.dtype == F32) {
        if (quad.is_vector(address, 16)) {
            *at<float4>(address) = {wide[0], wide[1], wide[2], wide[3]};
        } else {
            for (int lane = 0; lane < 4; lane++)
                if (quad.has(lane)) at<float>(address)[lane] = wide[lane];
        }
        return;
    }
    u16 halves[4];
    for (int lane = 0; lane < 4; lane++) {
        if (to.dtype == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[lane]) : "f"(wide[lane]));
        else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(halves[lane]) : "f"(wide[lane]));
    }
    if (quad.is_vector(address, 8)) {
        *at<ushort4>(address) = {halves[0], halves[1], halves[2], halves[3]};
    } else {
        for (int lane = 0; lane < 4; lane++)
            if (quad.has(lane)) at<u16>(address)[lane] = halves[lane];
    }
}

// Zero for a subnormal moment, as on the host.
__device__ __forceinline__ float flush(float moment) { return fabsf(moment) < 0x1p-126f ? 0.0f : moment; }
