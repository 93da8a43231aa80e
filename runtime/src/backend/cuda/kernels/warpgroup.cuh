// A group of four warps that owns 64 rows of a product, with its operands in shared memory. On
// Hopper the tensor cores read those by themselves, while the warps go on.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

constexpr int GROUP_THREADS = 4 * WARP, GROUP_ROWS = 64;

INLINE int lane() { return threadIdx.x % WARP; }

// The shuffle shows the compiler that a warp agrees on it.
INLINE int warp_number() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// Tiles start at multiples of 1,024 bytes, so a kernel asks for that much more.
INLINE u32 first_tile_address() { return (u32(__cvta_generic_to_shared(shared_memory)) + 1023) & ~1023; }

template <class T> INLINE T& in_shared(u32 address) {
    return *(T*)((char*)shared_memory + (address - u32(__cvta_generic_to_shared(shared_memory))));
}

INLINE void end_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of the block's fetches but the LATER last batches.
template <int LATER = 0> INLINE void await_fetches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
    if constexpr (HAS_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// A thread's part of its warp's 16 rows: [n][e] is at `row_of(e / 2)` and `column_of(n, e)`.
template <int WIDTH> using Product = float[WIDTH / 8][4];

INLINE int row_of(int half) { return half * 8 + lane() / 4; }

INLINE int column_of(int n, int e) { return n * 8 + lane() % 4 * 2 + e % 2; }

// The first `count` elements of 16 bytes, and zeros for the rest. If ALIGNED, it is all or none.
template <bool ALIGNED, class T> INLINE Pack<T, PACK<T>> load_piece(const T* from, int count) {
    if constexpr (ALIGNED) {
        return count > 0 ? Pack<T, PACK<T>>::load(from) : Pack<T, PACK<T>>{};
    } else {
        return Pack<T, PACK<T>>::load(from, count, false);
    }
}

// Rows are cut into panels of 128 bytes, and the 16-byte pieces of each are shuffled by its number,
// so that eight rows never meet in a bank.
template <class T, int ROWS, int COLUMNS> struct SwizzledTile {
    static constexpr int PIECES = COLUMNS / PACK<T>, PANELS = (PIECES + 7) / 8;
    static constexpr int PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;
    u32 address;

    INLINE u32 piece(int row, int number) const {
        return address + number / 8 * PANEL_BYTES + row * 128 + ((number ^ row) & 7) * 16;
    }

    // One group starts copying a matrix of so many rows and columns, with zeros around it.
    template <bool ALIGNED> INLINE void fetch(const T* from, i64 stride, int rows, int columns) const {
        int row = threadIdx.x % GROUP_THREADS / 8, number = threadIdx.x % 8;
        u32 first = piece(row, number);
        from += row * stride + number * PACK<T>;
        UNROLL for (int pass = 0; pass < ROWS / 16; pass++, from += 16 * stride) {
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                if (panel * 8 + number >= PIECES) continue;
                int count = row + pass * 16 < rows ? columns - (panel * 8 + number) * PACK<T> : 0;
                u32 to = first + panel * PANEL_BYTES + pass * 16 * 128;
                const T* own = from + panel * 8 * PACK<T>;
                if constexpr (ALIGNED) {
                    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(own), "r"(count > 0 ? 16 : 0) : "memory");
                } else {
                    in_shared<uint4>(to) = bit_cast<uint4>(load_piece<false>(own, count));
                }
            }
        }
    }

    // Writes a group's sums to such a matrix. They pass through the tile, so that a lane stores 16
    // bytes at a time.
    template <bool ALIGNED, int EIGHTS>
    INLINE void store(const float (&sums)[EIGHTS][4], float factor, T* to, i64 stride, int rows, int columns) const {
        int first_row = threadIdx.x % GROUP_THREADS / WARP * 16;
        UNROLL for (int n = 0; n < EIGHTS; n++) {
            UNROLL for (int half = 0; half < 2; half++) {
                float pair[] = {sums[n][2 * half] * factor, sums[n][2 * half + 1] * factor};
                int column = column_of(n, 0);
                u32 at = piece(first_row + row_of(half), column / PACK<T>) + column % PACK<T> * sizeof(T);
                Pack<T, 2>::of(pair).store(&in_shared<T>(at));
            }
        }
        __syncwarp();
        constexpr int WRITTEN = EIGHTS * 8 / PACK<T>;
        _Pragma("unroll 4") for (int i = lane(); i < 16 * WRITTEN; i += WARP) {
            int row = first_row + i / WRITTEN, column = i % WRITTEN * PACK<T>;
            auto pack = Pack<T, PACK<T>>::load(&in_shared<T>(piece(row, i % WRITTEN)));
            if (row >= rows || column >= columns) continue;
            if constexpr (ALIGNED) {
                pack.store(to + row * stride + column);
            } else {
                pack.store(to + row * stride + column, columns - column, false);
            }
        }
    }

    // How `wgmma` is told of the part that starts at this row, a multiple of 8, and this piece.
    INLINE u64 descriptor(int row, int number) const {
        constexpr u64 SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024;
        u32 start = address + number / 8 * PANEL_BYTES + row * 128 + number % 8 * 16;
        return SWIZZLED | EIGHT_ROWS / 16 << 32 | u32(PANEL_BYTES / 16 << 16) + (start >> 4);
    }
};

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_256 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 1)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 2)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 4)
#define SUMS_128(n) SUMS_64(n), SUMS_64(n + 8)
#define SUMS_256(n) SUMS_128(n), SUMS_128(n + 16)
#define WGMMA_OF(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##N "}, "

// Starts a product of 64 rows by WIDTH columns over 16 bf16 terms, which replaces the sums from FIRST
// on unless it ADDS to them. `a` is a descriptor or a warp's fragment. A tile's rows are its lines,
// or its terms if it is TURNED.
template <int WIDTH, int FIRST, bool ADDS, bool A_TURNED, bool B_TURNED, class A, int EIGHTS>
INLINE void wgmma(float (&sums)[EIGHTS][4], const A& a, u64 b) {
#define WGMMA(N, P0, P1, P2, P3, P4, P5, P6)                                                       \
    if constexpr (WIDTH == N && same<A, u64>) {                                                    \
        asm volatile(WGMMA_OF(N) P0 ", " P1 ", " P2 ", 1, 1, " P3 ", " P4 ";"                      \
                     : SUMS_##N(FIRST / 8)                                                         \
                     : "l"(a), "l"(b), "n"(int(ADDS)), "n"(int(A_TURNED)), "n"(int(B_TURNED)));    \
    } else if constexpr (WIDTH == N) {                                                             \
        asm volatile(WGMMA_OF(N) "{" P0 ", " P1 ", " P2 ", " P3 "}, " P4 ", " P5 ", 1, 1, " P6 ";" \
                     : SUMS_##N(FIRST / 8)                                                         \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADDS)),         \
                       "n"(int(B_TURNED)));                                                        \
    }
    WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
    WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
    WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
    WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
    WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
#undef WGMMA
}

// Keeps the compiler from moving work on these sums past this point.
template <int EIGHTS> INLINE void pin(float (&sums)[EIGHTS][4]) {
    UNROLL for (int n = 0; n < EIGHTS; n++) asm volatile("" : SUMS_8(n)::"memory");
}

// A batch of `wgmma`s lies between these two.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of the group's batches but the LATER last.
template <int LATER> INLINE void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
}
