// The operations of generated kernels.

template <class T> constexpr bool floating = same<T, float> || same<T, double>;

// Integers are computed unsigned, where overflow wraps.
template <class T> INLINE auto wrapping(T x) {
    if constexpr (floating<T>) {
        return x;
    } else {
        return u64(x);
    }
}

template <class To, class From> INLINE Wide<To> cast(From x) {
    if constexpr (same<To, bool>) {
        return x != 0;
    } else if constexpr (same<To, bf16>) {
        return __uint_as_float(pack_bf16(0.0f, float(x)));
    } else if constexpr (floating<From> && !floating<To>) {
        return To(x != x ? 0 : same<From, float> ? __float2ll_rz(x) : __double2ll_rz(x));
    } else {
        return To(x);
    }
}

// One function for each operation of a program, under its name there.
namespace op {

template <class T> INLINE T Neg(T x) { return T(-wrapping(x)); }
template <class T> INLINE T Sign(T x) { return T(int(T(0) < x) - int(x < T(0))); }
template <class T> INLINE T Relu(T x) { return x < T(0) ? T(0) : x; }
template <class T> INLINE T Not(T x) { return !x; }
template <class T> INLINE T Exp(T x) { return exp(x); }
template <class T> INLINE T Expm1(T x) { return expm1(x); }
template <class T> INLINE T Ln(T x) { return log(x); }
template <class T> INLINE T Ln1p(T x) { return log1p(x); }
template <class T> INLINE T Sqrt(T x) { return sqrt(x); }
template <class T> INLINE T Rsqrt(T x) { return T(1) / sqrt(x); }
template <class T> INLINE T Sin(T x) { return sin(x); }
template <class T> INLINE T Cos(T x) { return cos(x); }
template <class T> INLINE T Tanh(T x) { return tanh(x); }
template <class T> INLINE T Sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
template <class T> INLINE T Erf(T x) { return erf(x); }
template <class T> INLINE T Floor(T x) { return floor(x); }
template <class T> INLINE T Ceil(T x) { return ceil(x); }
template <class T> INLINE T Round(T x) { return rint(x); }

template <class T> INLINE T Abs(T x) {
    if constexpr (floating<T>) {
        return fabs(x);
    } else {
        return x < T(0) ? Neg(x) : x;
    }
}

INLINE float quick_reciprocal(float x) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
    return reciprocal;
}

INLINE double quick_reciprocal(double x) { return 1 / x; }

template <class T> INLINE T normal_density(T x) {
    return T(0.3989422804014327) * quick_exp(T(-0.5) * x * x);
}

INLINE double normal_cdf(double x) { return fma(0.5, erf(x * 0.7071067811865476), 0.5); }

// Abramowitz and Stegun's 26.2.17, whose error of 7.5e-8 is that of rounding `1 + erf`. It takes half
// the time of `erf`, and shares its exponential with the slope.
INLINE float normal_cdf(float x) {
    float t = quick_reciprocal(fma(0.2316419f, fabs(x), 1.0f)), series = 1.330274429f;
    const float rest[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    UNROLL for (float coefficient : rest) series = fma(series, t, coefficient);
    float tail = normal_density(x) * (series * t);
    return x < 0 ? tail : 1 - tail;
}

template <class T> INLINE T Gelu(T x) { return x * normal_cdf(x); }
template <class T> INLINE T GeluSlope(T x) { return fma(x, normal_density(x), normal_cdf(x)); }

// The tanh form is x * sigmoid(x * (LINEAR + CUBIC * x^2)), which does not cancel for negative x.
constexpr double LINEAR = 1.5957691216057308, CUBIC = 0.044715 * LINEAR;

template <class T> INLINE T GeluTanh(T x) {
    return x * quick_reciprocal(T(1) + quick_exp(x * fma(T(-CUBIC), x * x, T(-LINEAR))));
}

template <class T> INLINE T GeluTanhSlope(T x) {
    T square = x * x;
    T odds = quick_exp(fabs(x) * fma(T(-CUBIC), square, T(-LINEAR)));
    T larger = quick_reciprocal(T(1) + odds), smaller = odds * larger;
    T inner_slope = fma(T(3 * CUBIC), square, T(LINEAR));
    return fma(larger * smaller * x, inner_slope, x < T(0) ? smaller : larger);
}

template <class T> INLINE T Add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> INLINE T Sub(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> INLINE T Mul(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <class T> INLINE T Div(T a, T b) { return a / b; }
template <class T> INLINE T Pow(T a, T b) { return pow(a, b); }
template <class T> INLINE T Atan2(T a, T b) { return atan2(a, b); }
template <class T> INLINE T Max(T a, T b) { return a != a || a >= b ? a : b; }
template <class T> INLINE T Min(T a, T b) { return a != a || a <= b ? a : b; }
template <class T> INLINE bool Eq(T a, T b) { return a == b; }
template <class T> INLINE bool Ne(T a, T b) { return a != b; }
template <class T> INLINE bool Lt(T a, T b) { return a < b; }
template <class T> INLINE bool Le(T a, T b) { return a <= b; }
template <class T> INLINE bool And(T a, T b) { return a && b; }
template <class T> INLINE bool Or(T a, T b) { return a || b; }

template <class T> INLINE T Remainder(T a, T b) {
    T rest;
    if constexpr (floating<T>) {
        rest = fmod(a, b);
    } else {
        rest = b == 0 || i64(b) == -1 ? T(0) : T(a % b);
    }
    return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

INLINE i64 IntDiv(i64 a, i64 b) {
    if (b == 0 || b == -1) return Mul(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE i64 IntPow(i64 base, i64 exponent) {
    i64 result = exponent >= 0 || Abs(base) == 1;
    for (u64 bits = Abs(exponent); bits != 0; bits >>= 1, base = Mul(base, base)) {
        if (bits & 1) result = Mul(result, base);
    }
    return result;
}

} // namespace op

INLINE float unit_interval(u32 word) { return float(word >> 8) * 0x1p-24f; }

INLINE uint4 four_words(u64 position, u64 key) {
    return philox({u32(position >> 2), u32(position >> 34), 0, 0}, key);
}

__device__ __noinline__ float uniform_at(u64 position, u64 key) {
    uint4 bits = four_words(position, key);
    return unit_interval(position & 2 ? position & 1 ? bits.w : bits.z : position & 1 ? bits.y : bits.x);
}
