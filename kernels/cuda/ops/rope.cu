// Rotary position embedding. A block takes one position, and computes its angles once for all heads.

#include "documents.cuh"

// Some of a head's pairs. They come as an argument, so no table is built or uploaded.
struct Frequencies {
    u32 first, count;
    float values[THREADS];
};

KERNEL(THREADS) rope(Operand x, Operand y, u32 heads, u32 half, float sign, const Documents documents,
                     const __grid_constant__ Frequencies pairs) {
    __shared__ float sines[THREADS], cosines[THREADS];
    if (threadIdx.x < pairs.count) {
        const u32 position = blockIdx.x % u32(documents.len);
        const u32 offset = position - documents.around(blockIdx.x / u32(documents.len), position).first;
        // The angle is rounded to fp32, as it was when the models were trained. Whole turns are removed in fp64.
        const double turns = double(float(offset) * pairs.values[threadIdx.x]) * 0.15915494309189535;
        float sine, cosine;
        sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
        sines[threadIdx.x] = sine * sign, cosines[threadIdx.x] = cosine;
    }
    __syncthreads();

    // Each half of each head is a row.
    const Rows<false> from = {advanced(x, pairs.first), pairs.count, half};
    const Rows<false> to = {advanced(y, pairs.first), pairs.count, half};
    const u32 quads = (pairs.count + 3) / 4;
    NO_UNROLL for (u32 item = threadIdx.x; item < heads * quads; item += THREADS) {
        const u64 row = 2 * (u64(blockIdx.x) * heads + item / quads);
        const u32 column = item % quads * 4;
        Values low = from.load(row, column), high = from.load(row + 1, column);
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 pair = min(column + i, pairs.count - 1);
            const float a = low.lane[i], b = high.lane[i];
            low.lane[i] = fmaf(a, cosines[pair], -b * sines[pair]);
            high.lane[i] = fmaf(b, cosines[pair], a * sines[pair]);
        }
        to.store(row, column, low);
        to.store(row + 1, column, high);
    }
}
