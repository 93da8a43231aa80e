// The positions of each document, or of the keys that are not padding.

constexpr int THREADS = 256;

// A block takes THREADS positions, and looks through all the keys once for each run of equal ids
// among them. With no documents it takes an item of the batch.
template <class Element> __global__ void __launch_bounds__(THREADS)
    attention_spans(const u8* padding, const i64* documents, Span* spans, int keys) {
    await_previous_kernel();
    int count = documents ? keys : 1, blocks = (count + THREADS - 1) / THREADS;
    i64 b = blockIdx.x / blocks, row = b * keys;
    int start = blockIdx.x % blocks * THREADS, end = min(start + THREADS, count), own = start + threadIdx.x;
    auto id = [&](int key) { return documents ? documents[row + key] : 0; };
    Team block{THREADS};
    while (start < end) {
        i64 wanted = id(start);
        // The first position, one past the last, negated, and where the next run starts.
        int least[] = {keys, 0, own > start && own < end && id(own) != wanted ? own : end}, shown[] = {0};
        _Pragma("unroll 8") for (int key = threadIdx.x; key < keys; key += THREADS) {
            bool is_shown = !(padding && padding[row + key]);
            if (documents ? id(key) != wanted : !is_shown) continue;
            least[0] = min(least[0], key);
            least[1] = -(key + 1);
            shown[0] += is_shown;
        }
        block.combine(least, [](int a, int b) { return min(a, b); });
        block.sum(shown);
        int first = min(least[0], -least[1]);
        if (start <= own && own < least[2]) spans[b * count + own] = {first, -least[1], shown[0] < -least[1] - first};
        start = least[2];
    }
}
