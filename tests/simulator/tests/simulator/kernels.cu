// Kernels for the simulator's own tests. kernels.ptx is NVRTC 12.1's output for this file, with
// --gpu-architecture=compute_80 --fmad=false.
typedef unsigned long long u64;

// Runs past the end if `count` is too large.
extern "C" __global__ void add_one(float *to, const float *from, u64 count) {
    u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) to[i] = from[i] + 1.0f;
}

extern "C" __global__ void copy_vectors(float4 *to, const float4 *from) { to[threadIdx.x] = from[threadIdx.x]; }

// Each thread reads the slot of another, which needs the barrier.
extern "C" __global__ void reverse(float *values, int barrier) {
    __shared__ float slots[64];
    slots[threadIdx.x] = 0.0f;
    __syncthreads();
    slots[threadIdx.x] = values[threadIdx.x];
    if (barrier) __syncthreads();
    values[threadIdx.x] = slots[blockDim.x - 1 - threadIdx.x];
}

// Sums within warps, then within the block, then across blocks.
extern "C" __global__ void sum(u64 *total, const unsigned *values, u64 count, int atomic) {
    extern __shared__ u64 warps[];
    u64 mine = 0;
#pragma unroll 1
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x)
        mine += values[i];
#pragma unroll 1
    for (int distance = 16; distance > 0; distance /= 2) mine += __shfl_down_sync(~0u, mine, distance);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = mine;
    __syncthreads();
    if (threadIdx.x != 0) return;
#pragma unroll 1
    for (int warp = 1; warp < blockDim.x / 32; warp++) mine += warps[warp];
    if (atomic) atomicAdd(total, mine);
    else *total += mine;
}

struct Tensor {
    float4 *weight, *mean, *variance;
    const float4 *gradient;
    u64 vectors;
};

struct Table {
    Tensor tensors[2];
};

__device__ void update(float &weight, float &mean, float &variance, float gradient) {
    mean = fmaf(0.9f, mean, 0.1f * gradient);
    variance = fmaf(0.99f, variance, 0.01f * gradient * gradient);
    weight -= 0.001f * mean / (sqrtf(variance) + 1e-8f);
}

extern "C" __global__ void adam(const __grid_constant__ Table table) {
    const Tensor &tensor = table.tensors[blockIdx.y];
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < tensor.vectors; i += (u64)gridDim.x * blockDim.x) {
        float4 w = tensor.weight[i], m = tensor.mean[i], v = tensor.variance[i], g = __ldg(tensor.gradient + i);
        update(w.x, m.x, v.x, g.x);
        update(w.y, m.y, v.y, g.y);
        update(w.z, m.z, v.z, g.z);
        update(w.w, m.w, v.w, g.w);
        tensor.weight[i] = w, tensor.mean[i] = m, tensor.variance[i] = v;
    }
}
