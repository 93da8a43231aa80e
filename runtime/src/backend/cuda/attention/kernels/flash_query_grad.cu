// The queries' gradient and their notes, or else the gradient of the bias. The keys' gradient
// recomputes the weights in a kernel of its own, so that no sum crosses blocks and the results are
// the same on every run.
//
// Shared memory holds the stages of keys and values, then each group's queries and `dout`.

// What a query's gradients need of it. `delta` is its `out . dout`.
template <bool PLAIN> struct Note;

template <> struct alignas(8) Note<true> {
    float shift, delta;

    static INLINE Note of(float log_sum, float, float delta) { return {log_sum * LOG2_E, delta}; }
    INLINE float weight(float dot, float unit) const { return power_of_two(fmaf(dot, unit, -shift)); }
};

template <> struct alignas(16) Note<false> {
    float peak, delta, rest;

    static INLINE Note of(float peak, float rest, float delta) { return {peak, delta, rest * LOG2_E}; }
    INLINE float weight(float score, float) const { return power_of_two(fmaf(score - peak, LOG2_E, -rest)); }
};

// Turns a chunk's dot products into weights, before dropout, and the weights' gradients into those of
// the scaled dot products, or of the scores if TO_BIAS. Both products have been started, in that order.
// `note(n, e)` is of that score's query, and `drop()` applies dropout to the gradients.
template <bool PLAIN, bool TO_BIAS, class T, class Block, class Bias, int EIGHTS, class NoteOf, class Drop>
INLINE void differentiate(const Problem<T>& p, const Block& block, const Bias& bias, float (&weights)[EIGHTS][4],
                          float (&grads)[EIGHTS][4], int query_head, int chunk, NoteOf note, Drop drop) {
    auto centre = [&] {
        await_products<T, 0>(grads);
        drop();
        UNROLLED(n, EIGHTS) UNROLLED(e, 4) grads[n][e] -= note(n, e).delta;
    };
    await_products<T, 1>(weights);
    if constexpr (!PLAIN) {
        centre();
        block.template score<false>(p, bias, weights, query_head, chunk, [&](int n, int e, float slope) {
            if (!TO_BIAS) grads[n][e] *= slope;
        });
    }
    float unit = float(p.scale) * LOG2_E;
    UNROLLED(n, EIGHTS) UNROLLED(e, 4) weights[n][e] = note(n, e).weight(weights[n][e], unit);
    if constexpr (PLAIN) {
        if constexpr (IS_ASYNC<T>) pin(weights);
        centre();
    }
    block.hide(p, weights, chunk, 0.0f);
    UNROLLED(n, EIGHTS) UNROLLED(e, 4) grads[n][e] *= weights[n][e];
}

FLASH_KERNEL flash_query_grad(const __grid_constant__ Problem<T> p, const __grid_constant__ Bias bias) {
    await_previous_kernel();
    Block<false> block(p);
    Stages<T, STEP, HEAD> stages{first_tile_address()};
    Factor<T, HEAD, HELD> q, dout;
    q.tile = {stages.address + stages.BYTES + 2 * block.group * q.tile.BYTES};
    dout.tile = {q.tile.address + q.tile.BYTES};
    int rows = block.row_end - block.group_row;
    i64 q_start = p.q_strides.start(block.b, block.h) + block.group_row * p.q_strides.row;
    i64 out_start = p.out_strides.start(block.b, block.h), out_stride = p.out_strides.row;
    q.tile.template fetch<ALIGNED>(p.q + q_start, p.q_strides.row, rows, p.head_size);
    dout.tile.template fetch<ALIGNED>(p.dout + out_start + block.group_row * out_stride, out_stride, rows, p.head_size);
    block.look(p);
    if (TO_BIAS) block.template share<STEP>();
    u64 random_key = DROPOUT ? *p.random_key : 0;

    // Each of a row's four lanes takes every fourth piece of it.
    constexpr int PIECES = (HEAD / PACK<T> + 3) / 4;
    Pack<T, PACK<T>> outs[2][PIECES];
    float statistics[2][2] = {};
    i64 first_note = i64(block.head) * p.queries;
    UNROLLED(half, 2) {
        int query = block.row(half), columns = query < block.row_end ? p.head_size : 0;
        UNROLLED(i, PIECES) {
            int column = (4 * i + lane() % 4) * PACK<T>;
            outs[half][i] = load_piece<ALIGNED>(p.out + out_start + query * out_stride + column, columns - column);
        }
        if (query >= block.row_end) continue;
        statistics[half][0] = p.log_sums[first_note + query];
        if (!PLAIN) statistics[half][1] = p.rests[first_note + query];
    }
    Note<PLAIN> notes[2];
    auto begin = [&] {
        UNROLLED(half, 2) {
            float delta = 0;
            UNROLLED(i, PIECES) {
                int number = 4 * i + lane() % 4, row = block.row(half) - block.group_row;
                if (number >= dout.tile.PIECES) continue;
                auto slopes = Pack<T, PACK<T>>::load(&in_shared<T>(dout.tile.piece(row, number)));
                UNROLLED(j, PACK<T>) delta = fmaf(outs[half][i][j], slopes[j], delta);
            }
            notes[half] = Note<PLAIN>::of(statistics[half][0], statistics[half][1], row_sum(delta));
            if (!TO_BIAS && block.row(half) < block.row_end && lane() % 4 == 0) {
                reinterpret_cast<Note<PLAIN>*>(p.notes)[first_note + block.row(half)] = notes[half];
            }
        }
        q.hold();
        dout.hold();
    };

    Product<HEAD> dq = {};
    stream_keys<CHUNK, ALIGNED>(p, block, stages, begin, [&](auto keys, auto values, int row, int key) {
        Product<CHUNK> weights, grads;
        start_dots(weights, q, keys, row);
        start_dots(grads, dout, values, row);
        differentiate<PLAIN, TO_BIAS>(p, block, bias, weights, grads, block.h, key, [&](int, int e) { return notes[e / 2]; }, [&] {
            if constexpr (DROPOUT) {
                block.template visit_dropout<CHUNK>(p, random_key, block.head, key, [&](int n, int e, bool kept) {
                    grads[n][e] *= kept ? float(p.keep_scale) : 0.0f;
                });
            }
        });
        if constexpr (TO_BIAS) {
            UNROLLED(n, CHUNK / 8) UNROLLED(e, 4) {
                int query = block.row(e / 2), column = key + column_of(n, e);
                i64 line = i64(block.head) * (p.query_end - p.first_query) + query - p.first_query;
                if (query < block.row_end && column < p.keys) p.dbias[line * p.keys + column] = grads[n][e];
            }
        } else {
            start_weighted(dq, grads, keys, row);
            await_products<T, 0>(dq);
        }
    });
    if (!TO_BIAS) q.tile.template store<ALIGNED>(dq, p.scale, p.dq + q_start, p.q_strides.row, rows, p.head_size);
}
