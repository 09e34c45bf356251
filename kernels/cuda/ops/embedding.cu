// Looking up rows of a table, and summing their gradients. A block takes one token.

#include "rows.cuh"

// An id outside the table gives a row of NaN.
KERNEL(ROW_THREADS) embedding(Operand table, Indices ids, Operand y, u64 count, i64 width) {
    const u64 id = ids[blockIdx.x];
    const float nan = not_a_number();
    for_quads(width, [&](i64 column) {
        const Values values = id < count ? rows_of(table, width).load(id, column) : Values{nan, nan, nan, nan};
        rows_of(y, width).store(blockIdx.x, column, values);
    });
}

// The first token with an id adds the gradients of all that have it, in their order, so nothing is sorted and no
// atomic is needed. The other rows of `gradient`, and row `padding`, are not written.
KERNEL(ROW_THREADS) embedding_backward(Operand dy, Indices ids, Operand gradient, u64 count, i64 width, u64 padding) {
    const u64 id = ids[blockIdx.x];
    if (id >= count || id == padding) return;
    bool is_repeat = false;
    NO_UNROLL for (u32 token = threadIdx.x; token < blockIdx.x && !is_repeat; token += blockDim.x)
        is_repeat = ids[token] == id;
    if (__syncthreads_or(is_repeat)) return;

    NO_UNROLL for (i64 start = warp_index() * WARP * 4; start < width; start += blockDim.x * 4) {
        const i64 column = start + lane_index() * 4;
        Values sum = {};
        NO_UNROLL for (u32 first = blockIdx.x; first < gridDim.x; first += WARP) {
            const u32 token = first + lane_index();
            u32 uses = __ballot_sync(ALL_LANES, token < gridDim.x && ids[token] == id);
            NO_UNROLL for (; uses != 0 && column < width; uses &= uses - 1) {
                const Values term = rows_of(dy, width).load(first + __ffs(uses) - 1, column);
                UNROLL for (int i = 0; i < 4; i++) sum.lane[i] += term.lane[i];
            }
        }
        if (column < width) rows_of(gradient, width).store(id, column, sum);
    }
}
