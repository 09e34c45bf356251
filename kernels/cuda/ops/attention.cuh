// The argument of every attention kernel.
//
// There are three passes, none of which stores scores. `forward` writes y and each query's softmax statistics.
// `queries` writes dq and each query's delta, the dot product of y and dy. `keys` then writes dk and dv. Both backward
// passes compute the scores again; in return each result has one writer, and no atomic is needed.

#pragma once

#include "documents.cuh"

struct Attention {
    // q, y, dy and dq are [batch, len, heads, dim]. The others are [batch, len, heads / group, dim].
    // All start on 16 bytes.
    u64 q, k, v, y, dy, dq, dk, dv;
    // [batch, heads, len] in fp32. A probability is e^(score - offset) * factor. On tensor cores the offset is to base 2
    // and takes in the factor.
    u64 offsets, factors, deltas;
    DType dtype;
    Documents documents;
    u32 batch, heads, group, dim;
    // Positions see each other only if they are less than this far apart.
    u32 window, causal;
    float scale;
    // On tensor cores, the blocks that share a group's query heads in the `keys` pass. If there are several, dk and dv
    // are [parts, batch, len, heads / group, dim] in fp32, for `column_sums` to add up.
    u32 parts;

    INLINE u32 len() const { return documents.len; }
    INLINE u32 kv_heads() const { return heads / group; }

    // Neither end of a span moves back as the position advances. It holds the position itself.
    INLINE Span near(u32 sequence, u32 position) const {
        const Span document = documents.around(sequence, position);
        return {position - min(position - document.first, window - 1), position + min(document.end - position, window)};
    }

    INLINE Span keys_of(u32 sequence, u32 query) const {
        const Span span = near(sequence, query);
        return {span.first, causal ? query + 1 : span.end};
    }

    INLINE Span queries_of(u32 sequence, u32 key) const {
        const Span span = near(sequence, key);
        return {causal ? key : span.first, span.end};
    }

    // Where one head's statistics start in `table`.
    INLINE float* statistics(u64 table, u32 sequence, u32 head) const {
        return at<float>(table) + (u64(sequence) * heads + head) * len();
    }
};
