// The keys' and values' gradients. Rows are keys here, and the block streams the queries of every
// head that reads them. The widest heads' sums do not fit in registers, so two blocks take half each.
//
// Shared memory holds the stages of queries and `dout`, each group's keys and values, and then two
// stages of notes.

FLASH_KERNEL flash_key_grad(const __grid_constant__ Problem<T> p, const __grid_constant__ Bias bias) {
    await_previous_kernel();
    constexpr int WIDTH = HEAD == 256 ? 128 : HEAD;
    using Note = ::Note<PLAIN>;
    Block<true> block(p);
    Stages<T, STEP, HEAD> stages{first_tile_address()};
    Factor<T, HEAD, HELD> k, v;
    k.tile = {stages.address + stages.BYTES + 2 * block.group * k.tile.BYTES};
    v.tile = {k.tile.address + k.tile.BYTES};
    u32 notes = stages.address + stages.BYTES + 2 * block.groups * k.tile.BYTES;
    int rows = block.row_end - block.group_row;
    i64 k_start = p.k_strides.start(block.b, block.h) + block.group_row * p.k_strides.row;
    i64 v_start = p.v_strides.start(block.b, block.h) + block.group_row * p.v_strides.row;
    // Whatever lies in the padding at the end stays out of the products.
    int shown = p.padding && !p.documents ? p.spans[block.b].end - block.group_row : rows;
    k.tile.template fetch<ALIGNED>(p.k + k_start, p.k_strides.row, shown, p.head_size);
    v.tile.template fetch<ALIGNED>(p.v + v_start, p.v_strides.row, shown, p.head_size);
    block.look(p);
    u64 random_key = DROPOUT ? *p.random_key : 0;

    int readers = p.heads / p.kv_heads, h = block.h * readers, first = block.by_block.first, end = block.by_block.end;
    int head_end = first < end ? h + readers : h;
    auto fetch = [&](int stage, int h, int query) {
        if (h < head_end) {
            stages.template fetch<ALIGNED>(block, stage, query, p.head_size, p.q + p.q_strides.start(block.b, h), p.q_strides.row,
                                           p.dout + p.out_strides.start(block.b, h), p.out_strides.row);
            static_assert(STEP <= GROUP_THREADS, "a thread fetches one note");
            if (threadIdx.x < STEP) {
                auto from = reinterpret_cast<const Note*>(p.notes) + (i64(block.b) * p.heads + h) * p.queries + query + threadIdx.x;
                u32 to = notes + (stage * STEP + threadIdx.x) * sizeof(Note), bytes = query + threadIdx.x < end ? sizeof(Note) : 0;
                asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(sizeof(Note)), "r"(bytes) : "memory");
            }
        }
        end_fetches();
    };
    fetch(0, h, first);
    await_fetches();
    k.hold();
    v.hold();

    int slab = WIDTH < HEAD ? blockIdx.y * WIDTH : 0;
    auto in_slab = [&](auto tile) { return decltype(tile){tile.piece(0, slab / PACK<T>)}; };
    // Spelled as `Product<WIDTH>`, this crashes NVRTC before 12.3.
    float dk[WIDTH / 8][4] = {}, dv[WIDTH / 8][4] = {};
    for (int step = first, stage = 0; h < head_end; stage ^= 1) {
        bool is_last = step + STEP >= end;
        int next_h = h + is_last, next_step = is_last ? first : step + STEP;
        fetch(stage ^ 1, next_h, next_step);
        _Pragma("unroll 1") for (int row = 0; row < STEP; row += CHUNK) {
            if (!block.template sees<CHUNK>(step + row)) continue;
            Product<CHUNK> weights, grads;
            start_dots(weights, k, stages.tile(stage, 0), row);
            start_dots(grads, v, stages.tile(stage, 1), row);
            struct alignas(16) Pair {
                Note notes[2];
            };
            auto pairs = &in_shared<const Pair>(notes + (stage * STEP + row + column_of(0, 0)) * sizeof(Note));
            auto note = [&](int n, int e) { return Pair(pairs[4 * n]).notes[e % 2]; };
            u64 dropped = 0;
            differentiate<PLAIN, false>(p, block, bias, weights, grads, h, step + row, note, [&] {
                if constexpr (DROPOUT) {
                    block.template visit_dropout<CHUNK>(p, random_key, u32(block.b) * p.heads + h, step + row, [&](int n, int e, bool kept) {
                        grads[n][e] *= kept ? float(p.keep_scale) : 0.0f;
                        dropped |= u64(!kept) << 4 * n + e;
                    });
                }
            });
            UNROLLED(n, CHUNK / 8) UNROLLED(e, 4) {
                if (dropped >> 4 * n + e & 1) weights[n][e] = 0.0f;
            }
            start_weighted(dv, weights, in_slab(stages.tile(stage, 1)), row);
            start_weighted(dk, grads, in_slab(stages.tile(stage, 0)), row);
            await_products<T, 0>(dv, dk);
        }
        h = next_h;
        step = next_step;
        await_fetches();
    }
    int columns = p.head_size - slab;
    k.tile.template store<ALIGNED>(dk, p.scale, p.dk + k_start + slab, p.k_strides.row, rows, columns);
    v.tile.template store<ALIGNED>(dv, DROPOUT ? float(p.keep_scale) : 1.0f, p.dv + v_start + slab, p.v_strides.row, rows, columns);
}
