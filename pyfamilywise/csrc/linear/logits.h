// Single logits in full precision, and the softcap.
#pragma once

#include "../elementary.h"
#include "layer.h"

namespace linear {

// Loads `count` weights as T, and zeros after them.
template <class T, class E>
INLINE Vec<T> load_as(const E* from, int count = kLanes<T>) {
  if constexpr (std::is_same_v<T, E>) {
    return load(from, count);
  } else {
    if (count == kLanes<T>) {
      [[maybe_unused]] constexpr bool brain = std::is_same_v<E, Bfloat16>;
#if defined(__AVX512F__)
      const __m256i x = _mm256_loadu_si256((const __m256i*)from);
      return brain ? (Vec<T>)((Vec<uint32_t>)_mm512_maskz_cvtepu16_epi32(0xffff, x) << 16)
                   : (Vec<T>)_mm512_maskz_cvtph_ps(0xffff, x);
#elif defined(__AVX2__)
      const __m128i x = _mm_loadu_si128((const __m128i*)from);
      return brain ? (Vec<T>)((Vec<uint32_t>)_mm256_cvtepu16_epi32(x) << 16)
                   : (Vec<T>)_mm256_cvtph_ps(x);
#endif
    }
    T wide[kLanes<T>] = {};
    for (int i = 0; i < count; ++i) wide[i] = from[i];
    return load(wide);
  }
}

template <class T, class E>
INLINE T dot(const T* a, const E* b, int64_t n) {
  constexpr int L = kLanes<T>;
  Vec<T> sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * L <= n; i += 4 * L)
    for (int v = 0; v < 4; ++v) sums[v] += load(a + i + v * L) * load_as<T>(b + i + v * L);
  for_vectors<T>(n - i, [&](int j, int m) INLINE_LAMBDA {
    sums[0] += load(a + i + j, m) * load_as<T>(b + i + j, m);
  });
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A row's logits of n classes, before the cap.
template <class T>
void score(const Layer& layer, int64_t row, const uint32_t* classes, int64_t n, T* logits) {
  const T* h = layer.row<T>(row);
  const int64_t features = layer.features, stride = layer.weight.inner_stride;
  layer.with_weight<T>([&](auto* weight) INLINE_LAMBDA {
    for (int64_t i = 0; i < n; ++i)
      logits[i] = dot(h, weight + classes[i] * stride, features) + layer.bias_of<T>(classes[i]);
  });
}

// Near 0, where 1 - exp(-2x) would cancel, this is sinh's series over cosh's.
template <class V>
INLINE V vtanh(V x) {
  using T = Element<V>;
  const V size = vmax(x, -x), decay = vexp(-2 * size), square = x * x;
  V odd = splat<T>(1), even = odd;
#pragma GCC unroll 8
  for (int n = kIsFloat<T> ? 8 : 16; n > 0; n -= 2) {
    odd = 1 + odd * (square * (T(1) / (n * (n + 1))));
    even = 1 + even * (square * (T(1) / (n * (n - 1))));
  }
  const V signed_rise = x < 0 ? decay - 1 : 1 - decay;
  return (size < T(0.5) ? x * odd : signed_rise) / (size < T(0.5) ? even : 1 + decay);
}

// Caps n logits in place. Those that are not finite stay as they are.
template <class T>
void cap(const Layer& layer, T* logits, int64_t n) {
  if (layer.softcap == 0) return;
  const T limit = layer.softcap, inverse = 1 / layer.softcap;
  for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
    const Vec<T> z = load(logits + i, m);
    store(logits + i, z - z == 0 ? limit * vtanh(z * inverse) : z, m);
  });
}

// A logit at or below the result is, once capped, at or below `bound`.
template <class T>
T before_cap(const Layer& layer, T bound) {
  if (layer.softcap == 0) return bound;
  const double ratio = bound / layer.softcap;
  const double safe = ratio - 16 * std::numeric_limits<T>::epsilon() * std::fabs(ratio);
  return safe > -1 ? layer.softcap * std::atanh(safe) : -kInf<T>;
}

}  // namespace linear
