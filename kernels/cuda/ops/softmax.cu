// Softmax and cross-entropy. A block takes one row.

#include "rows.cuh"

INLINE float exponential(float x) { return power_of_two(x * LOG2_E); }

// In one pass: the row's largest element, and the sum of e^(element - largest) over all columns but `omitted`.
INLINE float2 largest_and_sum(Rows<false> x, i64 omitted) {
    float largest = LOWEST, sum = 0.0f;
    for_quads(x.width, [&](i64 column) {
        const Values values = x.load(blockIdx.x, column);
        const float before = largest;
        UNROLL for (int i = 0; i < 4; i++)
            if (column + i < x.width) largest = fmaxf(largest, values.lane[i]);
        sum *= exponential(before - largest);
        UNROLL for (int i = 0; i < 4; i++)
            if (column + i < x.width && column + i != omitted) sum += exponential(values.lane[i] - largest);
    });
    const float overall = over_block(largest, Largest());
    return {overall, over_block(sum * exponential(largest - overall), Sum())};
}

// The softmax of `x` or, with `dy`, the gradient of `x`.
KERNEL(ROW_THREADS) softmax(Operand x, Operand dy, Operand result, i64 width) {
    const float2 row = largest_and_sum(rows_of(x, width), -1);
    const auto probabilities = [&](i64 column) {
        Values values = rows_of(x, width).load(blockIdx.x, column);
        UNROLL for (int i = 0; i < 4; i++)
            values.lane[i] = column + i < width ? exponential(values.lane[i] - row.x) / row.y : 0.0f;
        return values;
    };
    float dot = 0.0f;
    if (dy.address) {
        for_quads(width, [&](i64 column) {
            const Values p = probabilities(column), upstream = rows_of(dy, width).load(blockIdx.x, column);
            UNROLL for (int i = 0; i < 4; i++) dot = fmaf(p.lane[i], upstream.lane[i], dot);
        });
        dot = over_block(dot, Sum());
    }
    for_quads(width, [&](i64 column) {
        Values values = probabilities(column);
        if (dy.address) {
            const Values upstream = rows_of(dy, width).load(blockIdx.x, column);
            UNROLL for (int i = 0; i < 4; i++) values.lane[i] *= upstream.lane[i] - dot;
        }
        rows_of(result, width).store(blockIdx.x, column, values);
    });
}

constexpr i64 IGNORED_LABEL = -100;

// Each row's loss, from fp32 logits whose rows are `stride` apart. A label that is no class gives NaN.
//
// With `gradient`, which has the logits' address, each row is then overwritten from its start by the loss's gradient
// times `gain`, in that operand's dtype. The label stays out of the sum, so nothing cancels when it is almost certain.
KERNEL(ROW_THREADS) cross_entropy(u64 address, i64 classes, i64 stride, Indices labels, float* losses,
                                  Operand gradient, float gain) {
    const Rows<false> logits = {{address, F32}, classes, stride};
    const i64 label = labels[blockIdx.x];
    const bool ignored = label == IGNORED_LABEL;
    float loss = 0.0f, largest = 0.0f, others = 0.0f, share = 0.0f;
    if (!ignored) {
        const float2 row = largest_and_sum(logits, label);
        largest = row.x, others = row.y;
        const bool is_class = u64(label) < u64(classes);
        const float offset = (is_class ? element(logits.base, blockIdx.x * stride + label) : not_a_number()) - largest;
        const float total = others + exponential(offset);
        loss = offset == 0.0f ? log1pf(others) : logf(total) - offset;
        share = gain / total;
    }
    if (threadIdx.x == 0) losses[blockIdx.x] = loss;
    if (!gradient.address) return;

    const Rows<false> gradients = {gradient, classes, gradient.dtype == F32 ? stride : 2 * stride};
    NO_UNROLL for (i64 start = 0; start < classes; start += blockDim.x * 4) {
        const i64 column = start + threadIdx.x * 4;
        Values values = {};
        if (!ignored && column < classes) {
            values = logits.load(blockIdx.x, column);
            UNROLL for (int i = 0; i < 4; i++)
                values.lane[i] = (column + i == label ? -others : exponential(values.lane[i] - largest)) * share;
        }
        // A narrower element lands on a logit at or before its own, which every thread has read by now.
        __syncthreads();
        if (column < classes) gradients.store(blockIdx.x, column, values);
    }
}
