// The vector type that every kernel is written over. Its width follows the instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
template <class T>
using Indices = typename VectorOf<uint32_t, kLanes<T>>::type;
template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float>;
template <class T>
constexpr T kInf = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Loads `count` elements, and puts `fill` in the remaining lanes.
template <class T>
INLINE Vec<T> load(const T* from, int count = kLanes<T>, T fill = 0) {
  Vec<T> x = splat(fill);
  if (count == kLanes<T>) {
    std::memcpy(&x, from, sizeof x);
    return x;
  }
#if defined(__AVX512F__)
  if constexpr (kIsFloat<T>)
    return _mm512_mask_loadu_ps(x, (1u << count) - 1, from);
  else
    return _mm512_mask_loadu_pd(x, (1u << count) - 1, from);
#else
  for (int i = 0; i < kLanes<T>; ++i)
    if (i < count) x[i] = from[i];
  return x;
#endif
}

template <class T>
INLINE void store(T* to, Vec<T> x, int count = kLanes<T>) {
  if (count == kLanes<T>) {
    std::memcpy(to, &x, sizeof x);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (kIsFloat<T>)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, x);
#else
  for (int i = 0; i < kLanes<T>; ++i)
    if (i < count) to[i] = x[i];
#endif
}

// Calls body(offset, count) for each vector of n elements. Only the last can be partial.
template <class T, class Body>
INLINE void for_vectors(int n, Body body) {
  int i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) body(i, kLanes<T>);
  if (i < n) body(i, n - i);
}

template <class V>
INLINE V vmax(V a, V b) {
  return a > b ? a : b;
}
template <class V>
INLINE V vmin(V a, V b) {
  return a < b ? a : b;
}

template <class V, class Op>
INLINE Element<V> fold(V x, Op op) {
  constexpr int lanes = sizeof(V) / sizeof(Element<V>);
  if constexpr (lanes == 2) {
    return op(x[0], x[1]);
  } else {
    auto halves = bit_cast<std::array<typename VectorOf<Element<V>, lanes / 2>::type, 2>>(x);
    return fold(op(halves[0], halves[1]), op);
  }
}
template <class V>
INLINE Element<V> lane_sum(V x) {
  return fold(x, [](auto a, auto b) INLINE_LAMBDA { return a + b; });
}
template <class V>
INLINE Element<V> lane_max(V x) {
  return fold(x, [](auto a, auto b) INLINE_LAMBDA { return vmax(a, b); });
}
template <class V>
INLINE Element<V> lane_min(V x) {
  return fold(x, [](auto a, auto b) INLINE_LAMBDA { return vmin(a, b); });
}

// A bit for each lane that is above `bound` or NaN, so that no NaN slips through a filter.
template <class V>
INLINE unsigned above(V x, V bound) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat<Element<V>>)
    return _mm512_cmp_ps_mask(x, bound, _CMP_NLE_UQ);
  else
    return _mm512_cmp_pd_mask(x, bound, _CMP_NLE_UQ);
#elif defined(__AVX2__)
  if constexpr (kIsFloat<Element<V>>)
    return _mm256_movemask_ps(_mm256_cmp_ps(x, bound, _CMP_NLE_UQ));
  else
    return _mm256_movemask_pd(_mm256_cmp_pd(x, bound, _CMP_NLE_UQ));
#else
  const auto within = x <= bound;
  std::remove_const_t<decltype(within)> bit{};
  for (int i = 0; i < kLanes<Element<V>>; ++i) bit[i] = 1 << i;
  return fold(~within & bit, [](auto a, auto b) INLINE_LAMBDA { return a | b; });
#endif
}

INLINE int count_bits(unsigned bits) {
  if constexpr (kVectorBytes > 16) return __builtin_popcount(bits);
  return 0x4332322132212110 >> 4 * bits &
         7;  // Four lanes at most, and maybe no popcount instruction.
}

template <class T>
INLINE Indices<T> indices_from(uint32_t first) {
  Indices<T> lane{};
  for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  return lane + first;
}

// For each mask of eight lanes, the numbers of its set lanes, a byte each.
inline constexpr auto kPackOrder = [] {
  std::array<uint64_t, 256> order{};
  for (int bits = 0; bits < 256; ++bits)
    for (int lane = 7; lane >= 0; --lane)
      if (bits >> lane & 1) order[bits] = order[bits] << 8 | lane;
  return order;
}();

// Stores the lanes named by `bits` side by side and returns how many. May write a whole vector.
template <class T>
INLINE int pack(T* values, uint32_t* indices, Vec<T> x, Indices<T> index, unsigned bits) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat<T>) {
    x = _mm512_maskz_compress_ps(bits, x);
    index = (Indices<T>)_mm512_maskz_compress_epi32(bits, (__m512i)index);
  } else {
    x = _mm512_maskz_compress_pd(bits, x);
    index = (Indices<T>)_mm256_maskz_compress_epi32(bits, (__m256i)index);
  }
  constexpr bool packed = true;
#elif defined(__AVX2__)
  constexpr bool packed = kIsFloat<T>;
  if constexpr (packed) {
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kPackOrder[bits]));
    x = _mm256_permutevar8x32_ps(x, order);
    index = (Indices<T>)_mm256_permutevar8x32_epi32((__m256i)index, order);
  }
#else
  constexpr bool packed = false;
#endif
  if constexpr (packed) {
    store(values, x);
    std::memcpy(indices, &index, sizeof index);
  } else {
    for (int lane = 0, to = 0; lane < kLanes<T>; to += bits >> lane++ & 1) {
      values[to] = x[lane];
      indices[to] = index[lane];
    }
  }
  return count_bits(bits);
}

// Lanes First, First + 1, ... of a and b in turn.
template <int First, class V, int... I>
INLINE V interleave(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * int(sizeof...(I)))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + I / 2 + I % 2 * int(sizeof...(I)))...});
#endif
}

template <class T>
INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  constexpr int L = kLanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, L>{};
#pragma GCC unroll 4
  for (int stage = 1; stage < L; stage *= 2) {
    Vec<T> next[L];
#pragma GCC unroll 16
    for (int i = 0; i < L / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + L / 2], lanes);
      next[2 * i + 1] = interleave<L / 2>(square[i], square[i + L / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < L; ++i) square[i] = next[i];
  }
}

// Calls body(part, doubles) on each vector of doubles that x widens to.
template <class V, class Body>
INLINE void widen(V x, Body body) {
  if constexpr (kIsFloat<Element<V>>) {
    auto halves = bit_cast<std::array<typename VectorOf<Element<V>, kLanes<double>>::type, 2>>(x);
    for (int part = 0; part < 2; ++part) {
#if defined(__AVX512F__)
      body(part, Vec<double>(_mm512_maskz_cvtps_pd(0xff, halves[part])));
#elif defined(__AVX2__)
      body(part, Vec<double>(_mm256_cvtps_pd(halves[part])));
#else
      body(part, __builtin_convertvector(halves[part], Vec<double>));
#endif
    }
  } else {
    body(0, x);
  }
}
