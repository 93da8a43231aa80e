// Rounding a matrix to fp8. A thread takes 8 by 8 elements, so it can write them either way round, and
// a warp 64 lines by 32.

constexpr int THREADS = 256, TILE = 128;

struct Matrix {
    u64 lines, len, leading;
    float tiny, largest;
};

template <bool IS_E5M2> INLINE u32 round_pair(float low, float high) {
    u16 pair;
    if constexpr (IS_E5M2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

// Either result may be null.
template <bool IS_E5M2>
__global__ void __launch_bounds__(THREADS)
    quantize(const Matrix m, const bf16* x, const bf16* largest, u8* straight, u8* turned) {
    await_previous_kernel();
    u64 block = blockIdx.x, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    u64 place = divide(block, (m.len + TILE - 1) / TILE) * TILE + warp % 4 * 32 + lane % 4 * 8;
    u64 line = block * TILE + warp / 4 * 64 + lane / 4 * 8;
    bool is_aligned = m.leading % 8 == 0;
    Pack<bf16, 8> packs[8];
    UNROLL for (int i = 0; i < 8; i++) {
        packs[i] = Pack<bf16, 8>::load(x + (line + i) * m.leading + place, line + i < m.lines ? m.len - place : 0, is_aligned);
    }
    float size = widen(*largest), scale = (size < m.tiny ? m.tiny : size) / m.largest, factor = 1 / scale;

    auto write = [&](u8* to, u64 first_line, u64 lines, u64 first, u64 len, auto element) {
        if (!to) return;
        u64 padded = (len + 15) / 16 * 16;
        if (thread_index() == 0) *reinterpret_cast<float4*>(to + lines * padded) = {scale};
        UNROLL for (int i = 0; i < 8; i++) {
            u32 words[2] = {};
            UNROLL for (int j = 0; j < 8; j += 2) {
                words[j / 4] |= round_pair<IS_E5M2>(element(i, j) * factor, element(i, j + 1) * factor) << j % 4 * 8;
            }
            if (first_line + i < lines && first < padded) {
                *reinterpret_cast<uint2*>(to + (first_line + i) * padded + first) = {words[0], words[1]};
            }
        }
    };
    write(straight, line, m.lines, place, m.len, [&](int i, int j) { return packs[i][j]; });
    write(turned, place, m.len, line, m.lines, [&](int i, int j) { return packs[j][i]; });
}
