// Cross-entropy. A team takes a row.

constexpr int MAX_THREADS = 512;

struct Rows {
    u64 rows;
    u64 width;
    u64 lanes;
};

// A row seen through the aligned packs that cover it, so that any width gets wide accesses.
template <class T> struct Row {
    using W = Wide<T>;
    static constexpr int N = PACK<T>, BATCH = 4;
    Team team;
    u64 number;
    bool exists;
    // The first pack's position in the whole value, and the row's extent from there.
    u64 origin;
    u64 start;
    u64 end;

    INLINE Row(Rows rows) : team{u32(rows.lanes)} {
        number = team.in_grid();
        exists = number < rows.rows;
        start = number * rows.width % N;
        origin = number * rows.width - start;
        end = exists ? start + rows.width : 0;
    }

    INLINE bool whole(u64 at) const { return start <= at && at + N <= end; }

    // Visits this thread's packs, with their positions from the origin.
    template <class Visit> INLINE void each(const T* x, Visit visit) const {
        u32 stride = team.lanes * N;
        for (u64 first = team.lane() * N; first < end; first += BATCH * stride) {
            Pack<T, N> packs[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                u64 at = first + i * stride;
                if (at < end) packs[i] = Pack<T, N>::load(x + origin + at);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                u64 at = first + i * stride;
                if (at >= end) break;
                W values[N];
                UNROLL for (int j = 0; j < N; j++) values[j] = packs[i][j];
                visit(values, at);
            }
        }
    }

    INLINE void store(T* y, const W (&values)[N], u64 at) const {
        auto pack = Pack<T, N>::of(values);
        if (whole(at)) return pack.store(y + origin + at);
        int first = at < start ? start : 0, last = at + N > end ? end - at : N;
        Pack<T, N>::store_singly(pack, y + origin + at, first, last);
    }

    struct Summary {
        // The largest element, or zero if that is -inf.
        W shift;
        // Of exp(x - shift).
        W exp_sum;
        W sum;
    };

    INLINE Summary summarize(const T* x) const {
        auto shift_for = [](W largest) { return largest == -infinity() ? W(0) : largest; };
        W largest = -infinity(), sums[] = {0, 0};
        each(x, [&](W(&values)[N], u64 at) {
            if (whole(at)) {
                UNROLL for (W value : values) sums[1] += value;
            } else {
                UNROLL for (int j = 0; j < N; j++) {
                    bool inside = start <= at + j && at + j < end;
                    sums[1] += inside ? values[j] : W(0);
                    values[j] = inside ? values[j] : -infinity();
                }
            }
            W before = largest, exp_sum = 0;
            UNROLL for (W value : values) largest = fmax(largest, value);
            W shift = shift_for(largest);
            UNROLL for (W value : values) exp_sum += quick_exp(value - shift);
            sums[0] = sums[0] * quick_exp(before - shift) + exp_sum;
        });
        W overall[] = {largest};
        team.combine(overall, [](W a, W b) { return fmax(a, b); });
        W shift = shift_for(overall[0]);
        sums[0] *= quick_exp(largest - shift);
        team.sum(sums);
        return {shift, sums[0], sums[1]};
    }
};

struct Targets {
    const i64* classes;
    i64 ignored;
    double smoothing;
    Signals* signals;
    u32 ignores;
    u32 tag;

    INLINE bool skips(i64 target) const { return ignores && target == ignored; }
};

template <class T>
INLINE void write_gradient(const Row<T>& row, u64 width, const Targets& targets, const T* logits,
                           Wide<T> shift, const Wide<T>* dlosses, T* dlogits) {
    using W = Wide<T>;
    constexpr int N = PACK<T>;
    i64 target = targets.classes[row.number];
    W scale = dlosses[row.number], smoothing = targets.smoothing, spread = smoothing / W(width);
    if (targets.skips(target)) {
        W zeros[N] = {};
        for (u64 at = row.team.lane() * N; at < row.end; at += row.team.lanes * N) {
            row.store(dlogits, zeros, at);
        }
        return;
    }
    // A bad target lies outside the row, where nothing is stored.
    check_index(target, width, targets.signals, targets.tag);
    row.each(logits, [&](W(&values)[N], u64 at) {
        UNROLL for (W& value : values) value = quick_exp(value - shift) - spread;
        if (u64 hit = row.start + target - at; hit < N) {
            UNROLL for (int j = 0; j < N; j++) values[j] -= j == int(hit) ? 1 - smoothing : W(0);
        }
        UNROLL for (W& value : values) value *= scale;
        row.store(dlogits, values, at);
    });
}

// With `dlogits` it goes on to the gradient, while the row is still in the cache.
template <class T>
__global__ void __launch_bounds__(MAX_THREADS, 2)
    cross_entropy(Rows rows, Targets targets, const T* logits, Wide<T>* losses,
                  Wide<T>* log_sum_exp, const Wide<T>* dlosses, T* dlogits) {
    await_previous_kernel();
    using W = Wide<T>;
    Row<T> row(rows);
    bool writes = row.exists && row.team.lane() == 0;
    i64 target = writes ? targets.classes[row.number] : 0;
    bool counts = writes && !targets.skips(target);
    bool valid = counts && check_index(target, rows.width, targets.signals, targets.tag);
    W chosen = valid ? widen(logits[row.number * rows.width + target]) : W(0);
    auto summary = row.summarize(logits);
    W log_sum = log(summary.exp_sum), smoothing = targets.smoothing;
    if (writes) {
        // Each logit is taken from the shift first, so that large ones lose no precision.
        W loss = log_sum + (1 - smoothing) * (summary.shift - chosen);
        if (smoothing != 0) loss += smoothing * (summary.shift - summary.sum / W(rows.width));
        losses[row.number] = counts ? loss : W(0);
        log_sum_exp[row.number] = summary.shift + log_sum;
    }
    if (!dlogits) return;
    // The chosen logit is read before another lane overwrites it.
    __syncthreads();
    if (row.exists) write_gradient(row, rows.width, targets, logits, summary.shift + log_sum, dlosses, dlogits);
}

template <class T>
__global__ void __launch_bounds__(MAX_THREADS, 2)
    cross_entropy_grad(Rows rows, Targets targets, const T* logits, const Wide<T>* log_sum_exp,
                       const Wide<T>* dlosses, T* dlogits) {
    await_previous_kernel();
    Row<T> row(rows);
    if (row.exists) write_gradient(row, rows.width, targets, logits, log_sum_exp[row.number], dlosses, dlogits);
}
