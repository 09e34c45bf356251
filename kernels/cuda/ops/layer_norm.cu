// RMSNorm and LayerNorm. A block takes one row, which the later passes find in the cache.

#include "rows.cuh"

// The row's mean, or zero if it is not centred, and the scale that normalises its deviations.
INLINE float2 moments_of(Rows<false> x, bool centred, float eps) {
    float mean = 0.0f, squares = 0.0f;
    if (centred) {
        for_quads(x.width, [&](i64 column) {
            for (const float value : x.load(blockIdx.x, column).lane) mean += value;
        });
        mean = over_block(mean, Sum()) / x.width;
    }
    for_quads(x.width, [&](i64 column) {
        const Values values = x.load(blockIdx.x, column);
        UNROLL for (int i = 0; i < 4; i++)
            if (column + i < x.width) squares = fmaf(values.lane[i] - mean, values.lane[i] - mean, squares);
    });
    return {mean, 1.0f / sqrtf(over_block(squares, Sum()) / x.width + eps)};
}

KERNEL(ROW_THREADS) layer_norm(Operand x, Operand weight, Operand bias, Operand y, i64 width, u64 centred, float eps) {
    const float2 moments = moments_of(rows_of(x, width), centred, eps);
    for_quads(width, [&](i64 column) {
        Values values = rows_of(x, width).load(blockIdx.x, column);
        const Values weights = load(weight, Quad(column, width));
        const Values biases = bias.address ? load(bias, Quad(column, width)) : Values{};
        UNROLL for (int i = 0; i < 4; i++)
            values.lane[i] = fmaf((values.lane[i] - moments.x) * moments.y, weights.lane[i], biases.lane[i]);
        rows_of(y, width).store(blockIdx.x, column, values);
    });
}

// Writes `dx`, and the rows' `moments` for `column_sums`. Either may be absent.
KERNEL(ROW_THREADS) layer_norm_backward(Operand x, Operand weight, Operand dy, Operand dx, float2* all_moments,
                                        i64 width, u64 centred, float eps) {
    const float2 moments = moments_of(rows_of(x, width), centred, eps);
    if (all_moments && threadIdx.x == 0) all_moments[blockIdx.x] = moments;
    if (!dx.address) return;

    const auto read = [&](i64 column, Values& normal, Values& d_normal) {
        normal = rows_of(x, width).load(blockIdx.x, column);
        d_normal = rows_of(dy, width).load(blockIdx.x, column);
        const Values weights = load(weight, Quad(column, width));
        UNROLL for (int i = 0; i < 4; i++) {
            normal.lane[i] = (normal.lane[i] - moments.x) * moments.y;
            d_normal.lane[i] *= weights.lane[i];
        }
    };
    float sum = 0.0f, dot = 0.0f;
    for_quads(width, [&](i64 column) {
        Values normal, d_normal;
        read(column, normal, d_normal);
        UNROLL for (int i = 0; i < 4; i++) sum += d_normal.lane[i], dot = fmaf(d_normal.lane[i], normal.lane[i], dot);
    });
    const float mean = centred ? over_block(sum, Sum()) / width : 0.0f, projection = over_block(dot, Sum()) / width;
    for_quads(width, [&](i64 column) {
        Values normal, d_normal;
        read(column, normal, d_normal);
        UNROLL for (int i = 0; i < 4; i++)
            d_normal.lane[i] = fmaf(-normal.lane[i], projection, d_normal.lane[i] - mean) * moments.y;
        rows_of(dx, width).store(blockIdx.x, column, d_normal);
    });
}
