// Turning a quantized weight into floats.

struct Quantiles {
    float values[16];
};

template <class T> struct alignas(16) Piece {
    T elements[8];
};

template <class T, bool IS_NF4, int PIECES>
__global__ void unpack(const u8* codes, const float* scales, Quantiles quantiles, u64 len, T* out) {
    __shared__ float table[16];
    if (threadIdx.x == 0) {
        UNROLL for (int i = 0; i < 16; i++) table[i] = quantiles.values[i];
    }
    __syncthreads();
    await_previous_kernel();
    u64 first = u64(blockIdx.x) * blockDim.x * PIECES + threadIdx.x, words[PIECES];
    float scale[PIECES];
    UNROLL for (int p = 0; p < PIECES; p++) {
        u64 piece = min(first + p * blockDim.x, (len - 1) / 8);
        words[p] = IS_NF4 ? reinterpret_cast<const u32*>(codes)[piece] : reinterpret_cast<const u64*>(codes)[piece];
        scale[p] = scales[piece / 8];
    }
    UNROLL for (int p = 0; p < PIECES; p++) {
        u64 start = (first + p * blockDim.x) * 8;
        Piece<T> piece;
        UNROLL for (int i = 0; i < 8; i++) {
            float unit = IS_NF4 ? table[words[p] >> 4 * (i ^ 1) & 15]
                                : __fmul_rn(int(words[p] >> 8 * i & 255) - 128, 1.0f / 127);
            piece.elements[i] = narrow<T>(__fmul_rn(unit, scale[p]));
        }
        if (start + 8 <= len) {
            *reinterpret_cast<Piece<T>*>(out + start) = piece;
        } else {
            UNROLL for (int i = 0; i < 8; i++) {
                if (start + i < len) out[start + i] = piece.elements[i];
            }
        }
    }
}
