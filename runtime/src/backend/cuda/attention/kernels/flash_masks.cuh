// Padding, causal and dropout masks, in the layout of `Product`.

// One past the last key that padding leaves visible, so that trailing padding costs nothing.
INLINE int end_of_keys(const u8* padding, int keys) {
    if (!padding) return keys;
    int end = 0;
#pragma unroll 4
    for (int key = lane(); key < keys; key += 32) {
        if (!padding[key]) end = key + 1;
    }
    return __reduce_max_sync(ALL_LANES, end);
}

// A block that owns queries, and the keys and values that it streams.
template <int HEAD_SIZE, int BANDS, int STEP> struct QueryBlock {
    static constexpr int WARP_ROWS = BANDS * 16, ROWS = WARPS * WARP_ROWS;

    int b, h;
    // The head, counted across the batch.
    u32 head;
    int first, warp_first;
    const bf16 *k, *v;
    const u8* padding;
    // One past the last key that any query of the block, or of the warp, sees.
    int key_end, warp_key_end;

    INLINE QueryBlock(const Problem<bf16>& p) {
        u32 blocks = (p.queries + ROWS - 1) / ROWS;
        head = blockIdx.x / blocks;
        b = head / p.heads;
        h = head % p.heads;
        // Under a causal mask the last queries take longest, so they start first.
        first = (blocks - 1 - blockIdx.x % blocks) * ROWS;
        warp_first = first + warp_row(BANDS);
        int kv_head = h / (p.heads / p.kv_heads);
        k = p.k + p.k_strides.start(b, kv_head);
        v = p.v + p.v_strides.start(b, kv_head);
        padding = p.padding ? p.padding + (i64)b * p.keys : nullptr;
    }

    INLINE void find_keys(const Problem<bf16>& p) {
        key_end = end_of_keys(padding, min(p.keys, first + ROWS + p.offset));
        warp_key_end = warp_first < p.queries ? min(key_end, warp_first + WARP_ROWS + p.offset) : 0;
    }

    INLINE void fetch_step(const Problem<bf16>& p, u32 stage, int key) const {
        fetch_rows<STEP, HEAD_SIZE>(stage, k, p.k_strides.row, key, key_end);
        fetch_rows<STEP, HEAD_SIZE>(stage + STEP * pitch(HEAD_SIZE), v, p.v_strides.row, key,
                                    key_end);
    }

    // Overwrites the scores, of the chunk that starts at `key`, that their queries may not see.
    template <int CHUNK>
    INLINE void hide(const Problem<bf16>& p, Product<BANDS, CHUNK>& scores, int key,
                     float fill) const {
        u64 padded = 0;
        if (padding) {
            UNROLLED(word, (CHUNK + 31) / 32) {
                int at = key + word * 32 + lane();
                padded |= (u64)__ballot_sync(ALL_LANES, at < key_end && padding[at]) << word * 32;
            }
        }
        if (!padded && key + CHUNK <= min(key_end, warp_first + p.offset + 1)) return;
        UNROLLED(band, BANDS)
            UNROLLED(half, 2) {
                int seen = min(key_end, warp_first + row_of(band, half) + p.offset + 1) - key;
                u64 hidden = (padded | (seen < 64 ? ~0ull << max(seen, 0) : 0)) >> column_of(0, 0);
                UNROLLED(n, CHUNK / 8)
                    UNROLLED(e, 2) {
                        if (hidden >> (n * 8 + e) & 1) scores[band][n][half * 2 + e] = fill;
                    }
            }
    }
};

INLINE u32 transpose_matrix(u32 x) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
    return x;
}

// Calls `visit(band, n, e, kept)` for each score of the warp's chunk at (query, key).
template <bool ROWS_ARE_KEYS, int BANDS, int CHUNK, class Visit>
INLINE void visit_dropout(const Problem<bf16>& p, u64 random_key, u32 head, int query, int key,
                          Visit visit) {
    // The host zeroes `keep_scale` for the one threshold that does not fit in 16 bits.
    u32 threshold = min(p.drop_threshold, 0xffffu) << 16;
    UNROLLED(band, BANDS)
        UNROLLED(n, CHUNK / 16) {
            uint4 bits = tile_bits(random_key, head, query + (ROWS_ARE_KEYS ? n : band) * 16,
                                   key + (ROWS_ARE_KEYS ? band : n) * 16, lane());
            // Across the warp, each word is an 8 by 8 matrix of 16-bit numbers.
            u32 words[2][2] = {{bits.x, bits.y}, {bits.z, bits.w}};
            UNROLLED(half, 2)
                UNROLLED(side, 2) {
                    u32 word =
                        ROWS_ARE_KEYS ? transpose_matrix(words[side][half]) : words[half][side];
                    visit(band, 2 * n + side, half * 2, word << 16 >= threshold);
                    visit(band, 2 * n + side, half * 2 + 1, word >= threshold);
                }
        }
}
