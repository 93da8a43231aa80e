// What every kernel may use. NVRTC comes with no headers, so nothing is included.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

INLINE float infinity() { return __uint_as_float(0x7f800000u); }

// Every kernel starts with this: from Hopper on, it is launched before the one ahead has finished.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// bf16, and the "wide" types that arithmetic is done in.

struct bf16 {
    u16 bits;
};

template <class T> struct Widened { using Type = T; };
template <> struct Widened<bf16> { using Type = float; };
template <class T> using Wide = typename Widened<T>::Type;

// Rounds two floats to nearest even, into the low and high halves of a word.
INLINE u32 pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto round = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

INLINE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(bf16 x) { return low_bf16(x.bits); }

template <class T> INLINE T narrow(Wide<T> x) { return x; }
template <> INLINE bf16 narrow<bf16>(float x) { return {u16(pack_bf16(x, 0.0f))}; }

// Philox4x32-10.
INLINE uint4 philox(uint4 counter, u64 key) {
    u32 key0 = u32(key), key1 = u32(key >> 32);
    UNROLL for (int round = 0; round < 10; round++) {
        u64 a = u64(0xd2511f53u) * counter.x, b = u64(0xcd9e8d57u) * counter.z;
        counter = {u32(b >> 32) ^ counter.y ^ key0, u32(b), u32(a >> 32) ^ counter.w ^ key1, u32(a)};
        key0 += 0x9e3779b9u;
        key1 += 0xbb67ae85u;
    }
    return counter;
}

enum Cancelled : u32 { NOT_CANCELLED, SKIPPED, NON_FINITE, BAD_INDEX };

// In host memory.
struct Report {
    i64 index;
    u64 bound;
    u32 tag;
    u32 on_other_rank;
    u32 cancelled;
    u32 unmet;
};

struct Signals {
    // The running program's.
    volatile Report* report;
    u32 cancelled;
    // Set from the host, when collectives are cut short.
    u32 halted;

    INLINE bool cancels() const { return cancelled || halted; }

    // The first fault stays, and replaces a skip.
    INLINE void cancel(Cancelled why, u32 tag, bool on_other_rank, i64 index = 0, u64 bound = 0,
                       u32 unmet = 0) {
        if (atomicMax(&cancelled, u32(why)) > SKIPPED) return;
        report->index = index;
        report->bound = bound;
        report->unmet = unmet;
        report->tag = tag;
        report->on_other_rank = on_other_rank;
        report->cancelled = why;
    }
};

// Whether the index is in range. If not, this raises a fault.
INLINE bool check_index(i64 index, u64 bound, Signals* signals, u32 tag) {
    if (u64(index) < bound) return true;
    signals->cancel(BAD_INDEX, tag, false, index, bound);
    return false;
}

// Whether this is the last of `blocks` to get here. That one sees what the others wrote, so it can
// combine their results in a fixed order without a second launch. The whole block must call it.
// A ticket is zero between launches.
INLINE bool last_to_finish(u32* ticket, u32 blocks) {
    __threadfence();
    __syncthreads();
    bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(ticket, blocks - 1) == blocks - 1);
    __threadfence();
    return last;
}
