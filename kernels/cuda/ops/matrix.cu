// Transposing matrices, and summing their columns.

#include "rows.cuh"

// Each `rows` by `cols` matrix of `from`. A block turns one square through shared memory.
KERNEL(THREADS) transpose(Operand from, Operand to, u64 rows, u64 cols) {
    __shared__ float square[WARP][WARP + 1];
    const u32 across = (cols + WARP - 1) / WARP, down = (rows + WARP - 1) / WARP, lane = lane_index();
    const u64 left = u64(blockIdx.x % across) * WARP, top = u64(blockIdx.x / across % down) * WARP;
    const u64 start = blockIdx.x / across / down * rows * cols;
    NO_UNROLL for (u32 row = warp_index(); row < WARP && top + row < rows; row += THREADS / WARP)
        if (left + lane < cols) square[row][lane] = element(from, start + (top + row) * cols + left + lane);
    __syncthreads();
    NO_UNROLL for (u32 col = warp_index(); col < WARP && left + col < cols; col += THREADS / WARP)
        if (top + lane < rows) set_element(to, start + (left + col) * rows + top + lane, square[lane][col]);
}

// Row `blockIdx.y` of `sums` is the sum of that band of `values`' rows. A block takes 128 columns.
//
// With `moments`, a mean and a scale for each row, each value is first multiplied by the normalised element of `x`:
// that sum is the gradient of a norm's weight.
KERNEL(THREADS) column_sums(Operand values, Operand x, const float2* moments, Operand sums, u64 rows, i64 cols,
                            u64 band) {
    __shared__ Values of_warps[THREADS / WARP][WARP];
    const i64 column = (i64(blockIdx.x) * WARP + lane_index()) * 4;
    const u64 first = blockIdx.y * band, end = column < cols ? min(rows, first + band) : 0;
    Values sum = {};
    NO_UNROLL for (u64 row = first + warp_index(); row < end; row += THREADS / WARP) {
        Values term = rows_of(values, cols).load(row, column);
        if (moments) {
            const Values input = rows_of(x, cols).load(row, column);
            const float2 moment = moments[row];
            UNROLL for (int i = 0; i < 4; i++) term.lane[i] *= (input.lane[i] - moment.x) * moment.y;
        }
        UNROLL for (int i = 0; i < 4; i++) sum.lane[i] += term.lane[i];
    }
    of_warps[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() > 0 || column >= cols) return;
    UNROLL for (int warp = 1; warp < THREADS / WARP; warp++)
        UNROLL for (int i = 0; i < 4; i++) sum.lane[i] += of_warps[warp][lane_index()].lane[i];
    rows_of(sums, cols).store(blockIdx.y, column, sum);
}
