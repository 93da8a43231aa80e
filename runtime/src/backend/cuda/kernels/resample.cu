// Pooling and resizing. A thread takes a pack of one pixel's channels, or a single one.

constexpr int THREADS = 256;

enum Blend { WEIGHTED, LARGEST, CHOSEN, CHOOSERS };

struct Run {
    u32 first, count, mark;
};

struct Line {
    u32 sources, results, step, mark_step;
    u32 first_repeated, period, shift, repeats;

    INLINE u32 listed() const { return results - repeats * period; }

    INLINE Run run(const Run* runs, u32 result) const {
        u32 times = repeats > 0 && result > first_repeated ? min((result - first_repeated) / period, repeats) : 0;
        Run run = runs[result - times * period];
        run.first += times * shift;
        return run;
    }
};

struct Resample {
    u64 outer, inner;
    Line lines[3];
};

template <class T, class Out, class Choice, int BLEND, int N>
__global__ void __launch_bounds__(THREADS)
    resample(const __grid_constant__ Resample p, const T* x, const Run* runs, const Wide<T>* weights,
             Choice* choices, Out* out) {
    await_previous_kernel();
    using W = Wide<T>;
    u64 item = thread_index(), to = item * N, channel = divide(item, p.inner / N) * N;
    auto &slabs = p.lines[0], &lines = p.lines[1], &columns = p.lines[2];
    Run c = columns.run(runs + slabs.listed() + lines.listed(), divide(item, columns.results));
    Run b = lines.run(runs + slabs.listed(), divide(item, lines.results));
    Run a = slabs.run(runs, divide(item, slabs.results));
    if (item >= p.outer) return;

    W sums[N];
    Choice chosen[N];
    UNROLL for (int n = 0; n < N; n++) {
        sums[n] = BLEND == LARGEST ? -infinity() : 0;
        chosen[n] = a.mark + b.mark + c.mark;
    }
    if (BLEND == CHOSEN) load(chosen, choices + to);
    _Pragma("unroll 1") for (u32 i = 0; i < a.count; i++) {
        u64 slab = item * slabs.sources + a.first + i * slabs.step;
        _Pragma("unroll 1") for (u32 j = 0; j < b.count; j++) {
            u64 line = slab * lines.sources + b.first + j * lines.step;
            u32 marks[] = {a.mark + i * slabs.mark_step, b.mark + j * lines.mark_step};
            W outer_weight = BLEND == WEIGHTED ? weights[marks[0]] * weights[marks[1]] : W(0);
            u64 from = (line * columns.sources + c.first) * p.inner + channel;
            _Pragma("unroll 2") for (u32 k = 0; k < c.count; k++, from += columns.step * p.inner) {
                u32 mark = c.mark + k * columns.mark_step;
                Choice own = marks[0] + marks[1] + mark;
                W xs[N], weight = BLEND == WEIGHTED ? outer_weight * weights[mark] : W(0);
                load(xs, x + from);
                if (BLEND == CHOOSERS) load(chosen, choices + from);
                UNROLL for (int n = 0; n < N; n++) {
                    if (BLEND == WEIGHTED) {
                        sums[n] += xs[n] * weight;
                    } else if (BLEND != LARGEST) {
                        if (chosen[n] == own) sums[n] += xs[n];
                    } else if (!(xs[n] <= sums[n]) && sums[n] == sums[n]) {
                        sums[n] = xs[n];
                        chosen[n] = own;
                    }
                }
            }
        }
    }
    store(out + to, sums);
    if (BLEND == LARGEST) store(choices + to, chosen);
}
