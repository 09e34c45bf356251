// Flash attention on tensor cores, for bf16 and fp16 heads of 64 and 128. Scores and the softmax are fp32.
//
// A block keeps 64 * STRIPS positions of one head in shared memory, and each warp computes a quarter of them. The
// positions that they see pass through two buffers, COLS at a time, so that one is copied while the other is used.
// Tiles that a warp cannot see are skipped, and only those on the edge of what it sees are masked.
//
// The shapes at the end of the file are mirrored in zero-ops' attention launcher.

#include "attention.cuh"
#include "mma.cuh"

extern __shared__ __align__(128) u8 shared[];

// The positions that a block and its warp own, and the ones that those see.
template <int STRIPS, bool OWNS_KEYS> struct Task {
    static constexpr u32 WARP_ROWS = 16 * STRIPS, ROWS = THREADS / WARP * WARP_ROWS;
    u32 sequence, head, first, warp_first;
    // What any of the block's rows sees, what any of the warp's does, and what all of the warp's do.
    Span block, any, all;

    INLINE Task(const Attention& a) {
        const u32 heads = OWNS_KEYS ? a.kv_heads() * a.parts : a.heads, order = blockIdx.x / heads / a.batch;
        head = blockIdx.x % heads, sequence = blockIdx.x / heads % a.batch;
        // Blocks with the most to see under a causal mask start first.
        first = (OWNS_KEYS ? order : (a.len() - 1) / ROWS - order) * ROWS;
        warp_first = first + warp_index() * WARP_ROWS;
        block = {seen(a, first).first, seen(a, first + ROWS - 1).end};
        const Span top = seen(a, warp_first), bottom = seen(a, warp_first + WARP_ROWS - 1);
        any = warp_first < a.len() ? Span{top.first, bottom.end} : Span{0, 0};
        all = {bottom.first, top.end};
    }

    // Rows past the sequence's end see what its last one does, and are never stored.
    INLINE Span seen(const Attention& a, u32 position) const {
        position = min(position, a.len() - 1);
        return OWNS_KEYS ? a.queries_of(sequence, position) : a.keys_of(sequence, position);
    }

    INLINE u32 position(int row) const { return warp_first + Accumulators<STRIPS, 8>::row_of(row); }
    INLINE bool sees(u32 start, u32 count) const { return start < any.end && start + count > any.first; }

    // The products of the warp's rows of `own` with a tile from `start` on: minus infinity where it may not look.
    template <DType D, int COLS, int DIM>
    INLINE Accumulators<STRIPS, COLS> products(const Attention& a, Tile<DIM> own, Tile<DIM> other, u32 start) const {
        Accumulators<STRIPS, COLS> s;
        add_row_products<D>(s, rows_in(own), other);
        if (start < all.first || start + COLS > all.end) {
            Span spans[2 * STRIPS];
            UNROLL for (int row = 0; row < 2 * STRIPS; row++) spans[row] = seen(a, position(row));
            s.each([&](float& value, int row, int pair, int side) {
                if (!spans[row].has(start + s.column_of(pair) + side)) value = -infinity();
            });
        }
        return s;
    }

    template <int DIM> INLINE Tile<DIM> rows_in(Tile<DIM> own) const { return own.after(warp_index() * WARP_ROWS); }

    template <DType D, int DIM, typename Factor>
    INLINE void store(const Attention& a, Head to, Accumulators<STRIPS, DIM>& c, Factor factor) const {
        UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
            if (position(row) >= a.len()) continue;
            u8* const start = at<u8>(to.row(position(row)));
            UNROLL for (int pair = 0; pair < DIM / 8; pair++) {
                const float2 values = {c.get(row, pair, 0) * factor(row), c.get(row, pair, 1) * factor(row)};
                const u32 index = 4 * pair + lane_index() % 4;
                if (D == F32) reinterpret_cast<float2*>(start)[index] = values;
                else reinterpret_cast<u32*>(start)[index] = narrow_pair(D, values.x, values.y);
            }
        }
    }
};

template <int DIM, int SIZE = 2>
INLINE Head head_of(const Attention& a, u64 address, u32 sequence, u32 head, u32 heads) {
    return {address + (u64(sequence) * a.len() * heads + head) * DIM * SIZE, u64(heads) * DIM * SIZE};
}

template <int DIM> INLINE Tile<DIM> first_tile() { return {u32(__cvta_generic_to_shared(shared))}; }

// Calls `work(k, v, start)` for each tile of keys and values that the warp sees. `buffers` has room for four tiles.
template <int COLS, int STRIPS, int DIM, typename Work>
INLINE void for_keys(const Attention& a, const Task<STRIPS, false>& task, Tile<DIM> buffers, Work work) {
    const Head k = head_of<DIM>(a, a.k, task.sequence, task.head / a.group, a.kv_heads());
    const Head v = head_of<DIM>(a, a.v, task.sequence, task.head / a.group, a.kv_heads());
    const auto fill = [&](u32 buffer, u32 start) {
        buffers.after(buffer * 2 * COLS).template fill<COLS>(k, start, task.block.end);
        buffers.after(buffer * 2 * COLS + COLS).template fill<COLS>(v, start, task.block.end);
    };
    fill(0, task.block.first);
    NO_UNROLL for (u32 start = task.block.first, buffer = 0; start < task.block.end; start += COLS, buffer ^= 1) {
        finish_copies();
        if (start + COLS < task.block.end) fill(buffer ^ 1, start + COLS);
        if (task.sees(start, COLS))
            work(buffers.after(buffer * 2 * COLS), buffers.after(buffer * 2 * COLS + COLS), start);
    }
}

template <DType D, int DIM, int STRIPS, int COLS> INLINE void forward(const Attention& a) {
    const Task<STRIPS, false> task(a);
    const Tile<DIM> q = first_tile<DIM>();
    q.template fill<task.ROWS>(head_of<DIM>(a, a.q, task.sequence, task.head, a.heads), task.first, a.len());

    const float scale = a.scale * LOG2_E;
    Accumulators<STRIPS, DIM> y;
    float offsets[2 * STRIPS], totals[2 * STRIPS] = {};
    for (float& offset : offsets) offset = LOWEST;
    for_keys<COLS>(a, task, q.after(task.ROWS), [&](Tile<DIM> k, Tile<DIM> v, u32 start) {
        auto p = task.template products<D, COLS>(a, q, k, start);
        float largest[2 * STRIPS], corrections[2 * STRIPS];
        for (float& value : largest) value = -infinity();
        p.each([&](float& value, int row, int, int) { largest[row] = fmaxf(largest[row], value); });
        UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
            const float offset = fmaxf(offsets[row], over_lanes<4>(largest[row], Largest()) * scale);
            corrections[row] = power_of_two(offsets[row] - offset);
            offsets[row] = offset, totals[row] *= corrections[row];
        }
        p.each([&](float& value, int row, int, int) {
            value = power_of_two(fmaf(value, scale, -offsets[row]));
            totals[row] += value;
        });
        // After the first few tiles, a row's largest score seldom grows.
        bool has_grown = false;
        for (const float correction : corrections) has_grown |= correction != 1.0f;
        if (__any_sync(ALL_LANES, has_grown))
            y.each([&](float& value, int row, int, int) { value *= corrections[row]; });
        add_product<D>(y, p, v);
    });

    UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
        const float total = over_lanes<4>(totals[row], Sum());
        if (task.position(row) < a.len() && lane_index() % 4 == 0)
            a.statistics(a.offsets, task.sequence, task.head)[task.position(row)] = offsets[row] + __log2f(total);
        totals[row] = __frcp_rn(total);
    }
    const Head to = head_of<DIM>(a, a.y, task.sequence, task.head, a.heads);
    task.template store<D>(a, to, y, [&](int row) { return totals[row]; });
}

// The dot product of two rows, shared by four lanes.
template <DType D, int DIM> INLINE float dot(u64 left, u64 right) {
    float sum = 0.0f;
    UNROLL for (u32 start = 0; start < 2 * DIM; start += 64) {
        const uint4 l = *at<uint4>(left + start + lane_index() % 4 * 16);
        const uint4 r = *at<uint4>(right + start + lane_index() % 4 * 16);
        const Values a[2] = {widen(D, l), widen(D, {l.z, l.w})}, b[2] = {widen(D, r), widen(D, {r.z, r.w})};
        UNROLL for (int i = 0; i < 8; i++) sum = fmaf(a[i / 4].lane[i % 4], b[i / 4].lane[i % 4], sum);
    }
    return over_lanes<4>(sum, Sum());
}

template <DType D, int DIM, int STRIPS, int COLS> INLINE void queries(const Attention& a) {
    const Task<STRIPS, false> task(a);
    const auto own = [&](u64 address) { return head_of<DIM>(a, address, task.sequence, task.head, a.heads); };
    const Tile<DIM> q = first_tile<DIM>(), dy = q.after(task.ROWS);
    q.template fill<task.ROWS>(own(a.q), task.first, a.len());
    dy.template fill<task.ROWS>(own(a.dy), task.first, a.len());

    Accumulators<STRIPS, DIM> dq;
    float offsets[2 * STRIPS], deltas[2 * STRIPS];
    UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
        const u32 position = min(task.position(row), a.len() - 1);
        offsets[row] = a.statistics(a.offsets, task.sequence, task.head)[position];
        deltas[row] = dot<D, DIM>(own(a.y).row(position), own(a.dy).row(position));
        if (task.position(row) < a.len() && lane_index() % 4 == 0)
            a.statistics(a.deltas, task.sequence, task.head)[position] = deltas[row];
    }
    const float scale = a.scale * LOG2_E;
    for_keys<COLS>(a, task, dy.after(task.ROWS), [&](Tile<DIM> k, Tile<DIM> v, u32 start) {
        auto ds = task.template products<D, COLS>(a, q, k, start);
        Accumulators<STRIPS, COLS> dp;
        add_row_products<D>(dp, task.rows_in(dy), v);
        ds.each([&](float& value, int row, int pair, int side) {
            value = power_of_two(fmaf(value, scale, -offsets[row])) * (dp.get(row, pair, side) - deltas[row]);
        });
        add_product<D>(dq, ds, k);
    });
    task.template store<D>(a, own(a.dq), dq, [&](int) { return a.scale; });
}

// Works on transposed scores, with a row for each key, and sums over its part of the group's query heads.
template <DType D, int DIM, int STRIPS, int COLS> INLINE void keys(const Attention& a) {
    const Task<STRIPS, true> task(a);
    const u32 kv_head = task.head / a.parts;
    const auto own = [&](u64 address) { return head_of<DIM>(a, address, task.sequence, kv_head, a.kv_heads()); };
    const Tile<DIM> k = first_tile<DIM>(), v = k.after(task.ROWS), buffers = v.after(task.ROWS);
    k.template fill<task.ROWS>(own(a.k), task.first, a.len());
    v.template fill<task.ROWS>(own(a.v), task.first, a.len());

    // After the tiles, each buffer has its queries' offsets and then their deltas.
    constexpr u32 STATISTICS = (2 * task.ROWS + 4 * COLS) * k.ROW_BYTES;
    const u32 end = task.block.end;
    const auto fill = [&](u32 buffer, u32 head, u32 start) {
        const Tile<DIM> q = buffers.after(buffer * 2 * COLS);
        q.template fill<COLS>(head_of<DIM>(a, a.q, task.sequence, head, a.heads), start, end);
        q.after(COLS).template fill<COLS>(head_of<DIM>(a, a.dy, task.sequence, head, a.heads), start, end);
        if (threadIdx.x < 2 * COLS) {
            const u32 query = start + threadIdx.x % COLS;
            const float* table = a.statistics(threadIdx.x < COLS ? a.offsets : a.deltas, task.sequence, head);
            copy_async<4>(k.address + STATISTICS + (buffer * 2 * COLS + threadIdx.x) * 4,
                          __cvta_generic_to_global(table + min(query, end - 1)), query < end);
        }
    };

    const float scale = a.scale * LOG2_E;
    const u32 first_head = task.head * (a.group / a.parts), last_head = first_head + a.group / a.parts - 1;
    Accumulators<STRIPS, DIM> dk, dv;
    fill(0, first_head, task.block.first);
    NO_UNROLL for (u32 head = first_head, next = task.block.first, buffer = 0; head <= last_head; buffer ^= 1) {
        const u32 start = next;
        if ((next += COLS) >= end) next = task.block.first, head++;
        finish_copies();
        if (head <= last_head) fill(buffer ^ 1, head, next);
        if (!task.sees(start, COLS)) continue;

        const Tile<DIM> q = buffers.after(buffer * 2 * COLS), dy = q.after(COLS);
        const float2* statistics =
            reinterpret_cast<const float2*>(shared + STATISTICS) + buffer * COLS + lane_index() % 4;
        const auto statistic = [&](int table, int pair, int side) {
            const float2 both = statistics[table * COLS / 2 + 4 * pair];
            return side ? both.y : both.x;
        };
        auto p = task.template products<D, COLS>(a, k, q, start);
        p.each([&](float& value, int, int pair, int side) {
            value = power_of_two(fmaf(value, scale, -statistic(0, pair, side)));
        });
        add_product<D>(dv, p, dy);
        Accumulators<STRIPS, COLS> ds;
        add_row_products<D>(ds, task.rows_in(v), dy);
        ds.each([&](float& value, int row, int pair, int side) {
            value = p.get(row, pair, side) * (value - statistic(1, pair, side));
        });
        add_product<D>(dk, ds, q);
    }
    const auto store = [&](u64 address, Accumulators<STRIPS, DIM>& gradient, float factor) {
        const u32 sequence = task.head % a.parts * a.batch + task.sequence;
        const Head part = head_of<DIM, 4>(a, address, sequence, kv_head, a.kv_heads());
        if (a.parts == 1) task.template store<D>(a, own(address), gradient, [&](int) { return factor; });
        else task.template store<F32>(a, part, gradient, [&](int) { return factor; });
    };
    store(a.dk, dk, a.scale);
    store(a.dv, dv, 1.0f);
}

// Tiles as large as ptxas can hold in registers with no spill. The buffers fit the 99 KiB that every GPU allows a block.
#define FLASH(pass, dim, strips, cols)                                                                      \
    KERNEL(THREADS) flash_##pass##_bf16_##dim(const Attention a) { pass<BF16, dim, strips, cols>(a); } \
    KERNEL(THREADS) flash_##pass##_f16_##dim(const Attention a) { pass<F16, dim, strips, cols>(a); }

FLASH(forward, 64, 2, 64)
FLASH(forward, 128, 2, 32)
FLASH(queries, 64, 2, 48)
FLASH(queries, 128, 2, 32)
FLASH(keys, 64, 2, 32)
FLASH(keys, 128, 1, 48)
