// Kernels over many values at once.

constexpr int THREADS = 256;

template <class T> struct Squared {
    const T* elements;
    u64 count;
};

constexpr int SQUARE_BATCH = 4;

template <class T, int CAPACITY>
__global__ void __launch_bounds__(THREADS)
    square_sum(const __grid_constant__ Table<Squared<T>, CAPACITY> table, double* out, u32 adds,
               double* partials, u32* tickets) {
    await_previous_kernel();
    constexpr int N = PACK<T>;
    double sum[] = {0};
    for (u32 next = blockIdx.x; next < table.tiles(); next += gridDim.x) {
        u32 tile = next;
        Squared<T> value = table.entries[table.find(tile)];
        Pack<T, N> packs[SQUARE_BATCH];
        UNROLL for (int i = 0; i < SQUARE_BATCH; i++) {
            u64 at = ((u64(tile) * SQUARE_BATCH + i) * THREADS + threadIdx.x) * N;
            packs[i] = Pack<T, N>::load(value.elements + at, value.count - at, true);
        }
        UNROLL for (const auto& pack : packs) {
            UNROLL for (int j = 0; j < N; j++) sum[0] += double(pack[j]) * double(pack[j]);
        }
    }
    Team{THREADS}.sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum[0];
    if (!last_to_finish(tickets, gridDim.x)) return;
    sum[0] = 0;
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) sum[0] += partials[block];
    Team{THREADS}.sum(sum);
    if (threadIdx.x == 0) *out = adds ? *out + sum[0] : sum[0];
}

enum Rule { SGD, MOMENTUM, NESTEROV, ADAMW };

struct Hyper {
    double rate, beta1, beta2, eps, decay, max_norm;
};

// What one weight's update needs, worked out once in double precision.
template <class T> struct alignas(16) Coefficients {
    T applies, clip, rate, decay, beta1, rest1, beta2, rest2, correction, eps;
};

struct Member {
    u32 group;
    u32 count;
};

template <int CAPACITY> struct Members {
    Member members[CAPACITY];
};

// A thread for each weight.
template <class T, int RULE, int CAPACITY>
__global__ void prepare_update(const __grid_constant__ Members<CAPACITY> table, float* counts,
                               const Hyper* groups, const double* square_sum,
                               const Signals* signals, Coefficients<T>* coefficients) {
    await_previous_kernel();
    Member member = table.members[threadIdx.x];
    Hyper hyper = groups[member.group];
    float count = counts[member.count] + 1;
    double norm = sqrt(*square_sum), clip = 1;
    bool applies = !signals->cancels();
    if (applies) counts[member.count] = count;
    if (hyper.max_norm != infinity()) {
        double ratio = hyper.max_norm / (norm + 1e-6);
        clip = ratio > 1 ? 1 : ratio;
    }
    double rate = hyper.rate, decay = hyper.decay, correction = 1;
    if (RULE == ADAMW) {
        decay = 1 - rate * decay;
        rate /= 1 - pow(hyper.beta1, double(count));
        correction = rsqrt(1 - pow(hyper.beta2, double(count)));
    }
    coefficients[threadIdx.x] = {T(applies),     T(clip),           T(rate),        T(decay),
                                 T(hyper.beta1), T(1 - hyper.beta1), T(hyper.beta2), T(1 - hyper.beta2),
                                 T(correction),  T(hyper.eps)};
}

template <class T> struct Updated {
    const T* gradient;
    T* weight;
    T* moments[2];
    bf16* mirror;
    u64 count;
};

constexpr int UPDATE_PACK = 4, UPDATE_BATCH = 2;

template <class T, int RULE, int CAPACITY>
__global__ void __launch_bounds__(THREADS)
    update(const __grid_constant__ Table<Updated<T>, CAPACITY> table,
           const Coefficients<T>* coefficients) {
    await_previous_kernel();
    constexpr int N = UPDATE_PACK, MOMENTS = RULE == SGD ? 0 : RULE == ADAMW ? 2 : 1;
    using Packed = Pack<T, N>;
    u32 tile = blockIdx.x, which = table.find(tile);
    Updated<T> entry = table.entries[which];
    Coefficients<T> c = coefficients[which];
    u64 first = (u64(tile) * UPDATE_BATCH * THREADS + threadIdx.x) * N;

    struct {
        Packed gradient, weight, moments[2];
    } loaded[UPDATE_BATCH] = {};
    UNROLL for (int i = 0; i < UPDATE_BATCH; i++) {
        u64 at = first + i * THREADS * N;
        i64 left = entry.count - at;
        loaded[i].gradient = Packed::load(entry.gradient + at, left, true);
        loaded[i].weight = Packed::load(entry.weight + at, left, true);
        UNROLL for (int k = 0; k < 2; k++) {
            if (k < MOMENTS) loaded[i].moments[k] = Packed::load(entry.moments[k] + at, left, true);
        }
    }
    if (c.applies == 0) return;

    UNROLL for (int i = 0; i < UPDATE_BATCH; i++) {
        u64 at = first + i * THREADS * N;
        i64 left = entry.count - at;
        if (left <= 0) return;
        T weights[N], moments[2][N];
        float rounded[N];
        UNROLL for (int j = 0; j < N; j++) {
            T g = loaded[i].gradient[j] * c.clip, w = loaded[i].weight[j];
            T m = loaded[i].moments[0][j], v = loaded[i].moments[1][j];
            if (RULE == ADAMW) {
                m = c.beta1 * m + c.rest1 * g;
                v = c.beta2 * v + c.rest2 * g * g;
                w = w * c.decay - c.rate * (m / (sqrt(v) * c.correction + c.eps));
            } else {
                g += c.decay * w;
                m = c.beta1 * m + g;
                w -= c.rate * (RULE == SGD ? g : RULE == MOMENTUM ? m : g + c.beta1 * m);
            }
            weights[j] = w, rounded[j] = w, moments[0][j] = m, moments[1][j] = v;
        }
        Packed::of(weights).store(entry.weight + at, left, true);
        UNROLL for (int k = 0; k < 2; k++) {
            if (k < MOMENTS) Packed::of(moments[k]).store(entry.moments[k] + at, left, true);
        }
        if (entry.mirror) Pack<bf16, N>::of(rounded).store(entry.mirror + at, left, true);
    }
}
