// Attention for any head size and dtype, in fp32 without tensor cores.
//
// A warp takes one position of one head, and columns 128 * blockIdx.y onwards of its result. It meets the other
// positions 32 at a time: each lane scores one of them, and then adds up its own quad of columns over all of them.

#include "attention.cuh"

struct Task {
    u32 sequence, position, head, column;

    INLINE Task(const Attention& a, u32 heads) {
        const u32 index = blockIdx.x * (THREADS / WARP) + warp_index();
        head = index % heads, position = index / heads % a.len(), sequence = index / heads / a.len();
        column = (blockIdx.y * WARP + lane_index()) * 4;
    }

    INLINE bool writes_statistics() const { return column == 0; }
};

// One head of one sequence, with a row for each position.
template <bool ALIGNED>
INLINE Rows<ALIGNED> head_of(Rows<ALIGNED> like, u64 address, const Attention& a, u32 sequence, u32 head, u32 heads) {
    const u64 start = (u64(sequence) * a.len() * heads + head) * a.dim;
    return {advanced({address, like.base.dtype}, start), a.dim, i64(heads) * a.dim};
}

template <typename Head> INLINE float dot(Head a, u32 row_of_a, Head b, u32 row_of_b) {
    Values sums = {};
    NO_UNROLL for (i64 column = 0; column < a.width; column += 4) {
        const Values left = a.load(row_of_a, column), right = b.load(row_of_b, column);
        UNROLL for (int i = 0; i < 4; i++) sums.lane[i] = fmaf(left.lane[i], right.lane[i], sums.lane[i]);
    }
    return (sums.lane[0] + sums.lane[1]) + (sums.lane[2] + sums.lane[3]);
}

// Adds row `first + lane` of `head` times that lane's `weight`, for the rows before `end`.
template <typename Head> INLINE void add_rows(Values& sum, float weight, Head head, u32 first, u32 end, u32 column) {
    NO_UNROLL for (u32 row = first; row < min(end, first + WARP); row++) {
        const float factor = __shfl_sync(ALL_LANES, weight, row - first);
        const Values values = head.load(row, column < head.width ? column : 0);
        UNROLL for (int i = 0; i < 4; i++) sum.lane[i] = fmaf(factor, values.lane[i], sum.lane[i]);
    }
}

template <typename Head> INLINE void store_scaled(Head head, Task task, Values values, float factor) {
    for (float& value : values.lane) value *= factor;
    if (task.column < head.width) head.store(task.position, task.column, values);
}

template <typename Work> INLINE void with_task(const Attention& a, u32 heads, Work work) {
    const Task task(a, heads);
    if (task.sequence < a.batch) specialised({0, a.dtype}, a.dim, a.dim % 4 == 0, [&](auto like) { work(task, like); });
}

KERNEL(THREADS) attention_forward(const Attention a) {
    with_task(a, a.heads, [&](Task task, auto like) {
        const auto own = [&](u64 address) { return head_of(like, address, a, task.sequence, task.head, a.heads); };
        const auto shared = [&](u64 address) {
            return head_of(like, address, a, task.sequence, task.head / a.group, a.kv_heads());
        };
        const Span keys = a.keys_of(task.sequence, task.position);
        float largest = LOWEST, total = 0.0f;
        Values y = {};
        NO_UNROLL for (u32 first = keys.first; first < keys.end; first += WARP) {
            const u32 key = first + lane_index();
            const float score = key < keys.end ? dot(own(a.q), task.position, shared(a.k), key) * a.scale : -infinity();
            const float before = largest;
            largest = fmaxf(largest, over_lanes(score, Largest()));
            const float weight = expf(score - largest), correction = expf(before - largest);
            total = fmaf(total, correction, over_lanes(weight, Sum()));
            for (float& value : y.lane) value *= correction;
            add_rows(y, weight, shared(a.v), first, keys.end, task.column);
        }
        store_scaled(own(a.y), task, y, 1.0f / total);
        if (task.writes_statistics()) {
            a.statistics(a.offsets, task.sequence, task.head)[task.position] = largest;
            a.statistics(a.factors, task.sequence, task.head)[task.position] = 1.0f / total;
        }
    });
}

INLINE float probability(const Attention& a, u32 sequence, u32 head, u32 query, float product) {
    const float offset = a.statistics(a.offsets, sequence, head)[query];
    return expf(product * a.scale - offset) * a.statistics(a.factors, sequence, head)[query];
}

KERNEL(THREADS) attention_queries(const Attention a) {
    with_task(a, a.heads, [&](Task task, auto like) {
        const auto own = [&](u64 address) { return head_of(like, address, a, task.sequence, task.head, a.heads); };
        const auto shared = [&](u64 address) {
            return head_of(like, address, a, task.sequence, task.head / a.group, a.kv_heads());
        };
        const u32 query = task.position;
        const float delta = dot(own(a.dy), query, own(a.y), query);
        if (task.writes_statistics()) a.statistics(a.deltas, task.sequence, task.head)[query] = delta;
        const Span keys = a.keys_of(task.sequence, query);
        Values dq = {};
        NO_UNROLL for (u32 first = keys.first; first < keys.end; first += WARP) {
            const u32 key = min(first + lane_index(), keys.end - 1);
            const float p = probability(a, task.sequence, task.head, query, dot(own(a.q), query, shared(a.k), key));
            const float d_score = p * (dot(own(a.dy), query, shared(a.v), key) - delta);
            add_rows(dq, d_score, shared(a.k), first, keys.end, task.column);
        }
        store_scaled(own(a.dq), task, dq, a.scale);
    });
}

KERNEL(THREADS) attention_keys(const Attention a) {
    with_task(a, a.kv_heads(), [&](Task task, auto like) {
        const auto own = [&](u64 address) { return head_of(like, address, a, task.sequence, task.head, a.kv_heads()); };
        const u32 key = task.position;
        const Span queries = a.queries_of(task.sequence, key);
        Values dk = {}, dv = {};
        NO_UNROLL for (u32 head = task.head * a.group; head < (task.head + 1) * a.group; head++) {
            const auto q = head_of(like, a.q, a, task.sequence, head, a.heads);
            const auto dy = head_of(like, a.dy, a, task.sequence, head, a.heads);
            NO_UNROLL for (u32 first = queries.first; first < queries.end; first += WARP) {
                const u32 query = min(first + lane_index(), queries.end - 1);
                const float p = probability(a, task.sequence, head, query, dot(q, query, own(a.k), key));
                const float delta = a.statistics(a.deltas, task.sequence, head)[query];
                add_rows(dv, p, dy, first, queries.end, task.column);
                add_rows(dk, p * (dot(dy, query, own(a.v), key) - delta), q, first, queries.end, task.column);
            }
        }
        store_scaled(own(a.dk), task, dk, a.scale);
        store_scaled(own(a.dv), task, dv, 1.0f);
    });
}
