// Adding, multiplying and keeping extremes at indices.

constexpr int THREADS = 256;

struct Lookup {
    const i64* indices;
    u64 outer;
    u64 len;
    u64 inner;
    u64 picks;
    Signals* signals;
    u32 per_element;
    u32 tag;

    INLINE bool holds(i64 index) const { return check_index(index, len, signals, tag); }
};

// Integers are added unsigned, where overflow wraps.
template <class T> struct Summed { using Type = Wide<T>; };
template <> struct Summed<i64> { using Type = u64; };
template <class T> using Sum = typename Summed<T>::Type;

// For indices that differ by column. `sharers` threads split each column's picks: with one, the
// additions happen in order.
template <class T>
__global__ void __launch_bounds__(THREADS)
    scatter_columns(Lookup lookup, const T* part, Sum<T>* base, u64 sharers) {
    await_previous_kernel();
    u64 outer = thread_index();
    u64 column = divide(outer, lookup.inner), first = divide(outer, sharers);
    if (outer >= lookup.outer) return;
    for (u64 pick = first; pick < lookup.picks; pick += sharers) {
        u64 position = (outer * lookup.picks + pick) * lookup.inner + column;
        i64 index = lookup.indices[position];
        if (!lookup.holds(index)) continue;
        u64 target = (outer * lookup.len + index) * lookup.inner + column;
        atomicAdd(base + target, Sum<T>(widen(part[position])));
    }
}

// Mirrors `Combine` in kernel/mod.rs.
enum Combine : u32 { LARGEST, SMALLEST, PRODUCT };

template <class T> INLINE void multiply_at(T* target, T factor) {
    using Word = Bits<sizeof(T)>;
    Word* word = reinterpret_cast<Word*>(target);
    for (Word seen = *word;;) {
        Sum<T> product = bit_cast<Sum<T>>(seen) * Sum<T>(factor);
        Word found = atomicCAS(word, seen, bit_cast<Word>(product));
        if (found == seen) return;
        seen = found;
    }
}

// A float's bits are in its order as signed integers if its sign is clear, and in the opposite order
// as unsigned ones if it is set. A NaN is given the bits that beat all others.
template <class Signed, class T> INLINE void keep_extreme(T* target, T value, bool largest) {
    using Word = Bits<sizeof(T)>;
    T old = *target;
    if (old != old) return;
    Word bits = value == value ? bit_cast<Word>(value) : largest ? ~Word(0) >> 1 : ~Word(0);
    if (Signed(bits) >= 0) {
        Signed* word = reinterpret_cast<Signed*>(target);
        largest ? atomicMax(word, Signed(bits)) : atomicMin(word, Signed(bits));
    } else {
        Word* word = reinterpret_cast<Word*>(target);
        largest ? atomicMin(word, bits) : atomicMax(word, bits);
    }
}

// `sharers` threads split each column's picks.
template <class T>
__global__ void __launch_bounds__(THREADS)
    scatter_reduce(Lookup lookup, const T* part, T* base, u64 sharers, u32 how) {
    await_previous_kernel();
    u64 outer = thread_index();
    u64 column = divide(outer, lookup.inner), first = divide(outer, sharers);
    if (outer >= lookup.outer) return;
    for (u64 pick = first; pick < lookup.picks; pick += sharers) {
        u64 position = (outer * lookup.picks + pick) * lookup.inner + column;
        i64 index = lookup.indices[lookup.per_element ? position : pick];
        if (!lookup.holds(index)) continue;
        T* target = base + (outer * lookup.len + index) * lookup.inner + column;
        T value = part[position];
        if (how == PRODUCT) {
            multiply_at(target, value);
        } else if constexpr (same<T, i64>) {
            how == LARGEST ? atomicMax(target, value) : atomicMin(target, value);
        } else if constexpr (same<T, float>) {
            keep_extreme<i32>(target, value, how == LARGEST);
        } else {
            keep_extreme<i64>(target, value, how == LARGEST);
        }
    }
}

// Indices that whole rows share are sorted first, so that each row of the base has one owner, who
// adds its parts in a fixed order. A key is an index and then its pick, and so no two are equal.
constexpr int PICK_BITS = 22, RUN = 2048, WAYS = 16;

INLINE u64 index_of(u64 key) { return key >> PICK_BITS; }
INLINE u32 pick_of(u64 key) { return key & ((1u << PICK_BITS) - 1); }

// Makes the keys, sorted in runs of twice the block's size. A bad index becomes `len`.
template <bool = true>
__global__ void __launch_bounds__(RUN / 2) sort_runs(Lookup lookup, u32 count, u64* keys) {
    await_previous_kernel();
    __shared__ u64 run[RUN];
    u32 size = 2 * blockDim.x, first = blockIdx.x * size;
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
        run[i] = ~0ull;
        if (first + i >= count) continue;
        i64 index = lookup.indices[first + i];
        run[i] = (lookup.holds(index) ? index : lookup.len) << PICK_BITS | (first + i);
    }
    // A bitonic network. Pairs less than 64 apart stay within a warp from one stage to the next.
    for (u32 merged = 2; merged <= size; merged *= 2) {
        for (u32 gap = merged / 2; gap > 0; gap /= 2) {
            if (gap >= WARP || merged == 2) {
                __syncthreads();
            } else {
                __syncwarp();
            }
            u32 low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
            u64 a = run[low], b = run[low + gap];
            if ((a > b) == !(low & merged)) run[low] = b, run[low + gap] = a;
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < size && first + i < count; i += blockDim.x) {
        keys[first + i] = run[i];
    }
}

// Merges each WAYS runs into one. A key's place is the number of smaller keys, which one thread
// counts in each run.
template <bool = true>
__global__ void __launch_bounds__(THREADS)
    merge_runs(const u64* from, u64* to, u32 count, u32 run) {
    await_previous_kernel();
    u32 position = thread_index() / WAYS, way = threadIdx.x % WAYS;
    u32 group = position - position % (run * WAYS);
    u32 start = min(group + way * run, count), low = start, high = min(start + run, count);
    u64 key = position < count ? from[position] : 0;
    while (low < high) {
        u32 middle = (low + high) / 2;
        if (from[middle] < key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    u32 smaller[] = {low - start};
    Team{WAYS}.sum(smaller);
    if (way == 0 && position < count) to[group + smaller[0]] = key;
}

// A block takes `slots` packs of columns and one key for each of its lanes. A lane whose key is the
// first with its index adds that index's parts, unless they outnumber the lanes: then all share them.
template <class T>
__global__ void __launch_bounds__(THREADS)
    add_sorted(Lookup lookup, const u64* keys, u32 count, const T* part, Wide<T>* base, u32 slots) {
    await_previous_kernel();
    constexpr int N = PACK<T>, BATCH = 4;
    u32 lanes = THREADS / slots, lane = threadIdx.x / slots;
    u64 block = blockIdx.x, packs = (lookup.inner + N - 1) / N;
    u64 outer = divide(block, (lookup.outer * packs + slots - 1) / slots) * slots + threadIdx.x % slots;
    u64 column = divide(outer, packs) * N;
    i64 columns = outer < lookup.outer ? lookup.inner - column : 0;
    bool aligned = lookup.inner % N == 0;
    part += outer * lookup.picks * lookup.inner + column;
    base += outer * lookup.len * lookup.inner + column;

    auto key_at = [&](u32 position) { return position < count ? keys[position] : ~0ull; };
    Sum<T> sums[N];
    auto gather_parts = [&](u64 index, u32 position, u32 stride) {
        UNROLL for (auto& sum : sums) sum = 0;
        for (bool more = true; more; position += BATCH * stride) {
            u64 found[BATCH];
            Pack<T, N> parts[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) found[i] = key_at(position + i * stride);
            UNROLL for (int i = 0; i < BATCH; i++) {
                more = index_of(found[i]) == index;
                const T* row = part + pick_of(found[i]) * lookup.inner;
                parts[i] = Pack<T, N>::load(row, more ? columns : 0, aligned);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                UNROLL for (int j = 0; j < N; j++) sums[j] += parts[i][j];
            }
        }
    };
    auto add_to_base = [&](u64 index) {
        Wide<T>* row = base + index * lookup.inner;
        auto old = Pack<Wide<T>, N>::load(row, columns, aligned);
        Wide<T> totals[N];
        UNROLL for (int j = 0; j < N; j++) totals[j] = sums[j] + old[j];
        Pack<Wide<T>, N>::of(totals).store(row, columns, aligned);
    };

    u32 position = block * lanes + lane;
    u64 index = index_of(key_at(position));
    bool leads = index < lookup.len && (position == 0 || index_of(key_at(position - 1)) != index);
    bool many = leads && index_of(key_at(position + lanes)) == index;
    if (leads && !many) {
        gather_parts(index, position, 1);
        add_to_base(index);
    }
    // Such a run covers the rest of the block's keys, so there is at most one.
    __shared__ u32 shared_run;
    if (many && threadIdx.x % slots == 0) shared_run = position;
    if (!__syncthreads_or(many)) return;
    index = index_of(keys[shared_run]);
    gather_parts(index, shared_run + lane, lanes);
    fold<THREADS>(sums, lane, lanes, slots, [](Sum<T> a, Sum<T> b) { return a + b; });
    if (lane == 0) add_to_base(index);
}
