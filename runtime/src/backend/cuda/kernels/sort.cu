// A merge sort of each row's positions, one pass a launch.

constexpr u64 SIGN = 1ull << 63;

// Keys order as their values do, with the two zeros equal and NaN above all.
INLINE u64 sort_key(i64 x) { return u64(x) ^ SIGN; }

INLINE u64 sort_key(double x) {
    if (x != x) return ~0ull;
    u64 bits = x == 0 ? 0 : u64(__double_as_longlong(x));
    return bits & SIGN ? ~bits : bits | SIGN;
}

INLINE u64 sort_key(float x) { return sort_key(double(x)); }

// Merges sorted runs in pairs: each thread finds its element's place by bisecting the other run.
// `run` is a power of two, and a null `from` stands for the positions in order.
template <class T>
__global__ void merge_positions(const T* x, const i64* from, i64* to, u64 count, u64 width, u64 run,
                                u64 kept, u64 reversal) {
    await_previous_kernel();
    if (thread_index() >= count) return;
    u64 row = thread_index() / width, place = thread_index() % width;
    auto position = [&](u64 at) { return from ? from[row * width + at] : i64(at); };
    auto key = [&](u64 at) { return sort_key(widen(x[row * width + position(at)])) ^ reversal; };

    u64 own = key(place), start = place & ~(run - 1), other = start ^ run;
    u64 first = other < width ? other : width;
    u64 low = first, high = other + run < width ? other + run : width;
    while (low < high) {
        u64 middle = (low + high) / 2, rival = key(middle);
        if (rival < own || (rival == own && other < start)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    u64 target = (start & ~run) + (place - start) + (low - first);
    if (target < kept) to[row * kept + target] = position(place);
}
