// Vector exp, log and Wright omega, for the logistic losses.
#pragma once

#include "simd.h"

template <class T>
struct Format {
  using Bits = Vec<std::conditional_t<kIsFloat<T>, uint32_t, uint64_t>>;
  static constexpr int mantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int bias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds a small number to an integer, which then lies in the low bits.
  static constexpr T rounder = T(1.5) * T(uint64_t{1} << mantissa);
  // ln 2 in two parts, the first so short that its product with an exponent is exact.
  static constexpr T ln2_high = 0.693359375, ln2_low = -2.121944400546905827679e-4;
};

// For x <= 1 or so. Results too small to be normal numbers are 0.
template <class V>
INLINE V vexp(V x) {
  using T = Element<V>;
  using F = Format<T>;
  constexpr int degree = kIsFloat<T> ? 7 : 13;
  constexpr auto taylor = [] {
    std::array<T, degree + 1> inverse_factorial{1};
    for (int i = 1; i <= degree; ++i) inverse_factorial[i] = inverse_factorial[i - 1] / i;
    return inverse_factorial;
  }();
  const V least = splat<T>(kIsFloat<T> ? -86.5 : -707.0);
  const V clamped = vmax(least, x);
  const V rounded = clamped * T(M_LOG2E) + F::rounder, n = rounded - F::rounder;
  const V r = clamped - n * F::ln2_high - n * F::ln2_low;
  V series = splat(taylor[degree]);
#pragma GCC unroll 16
  for (int i = degree - 1; i >= 0; --i) series = series * r + taylor[i];
  const V power = (V)(((typename F::Bits)rounded + F::bias) << F::mantissa);
  return x < least ? V{} : series * power;
}

// For finite x. Anything below the least normal number is taken as that number.
template <class V>
INLINE V vlog(V x) {
  using T = Element<V>;
  using F = Format<T>;
  using Bits = typename F::Bits;
  // x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const Bits bits = (Bits)vmax(x, splat(std::numeric_limits<T>::min()));
  const Bits exponent = (bits + ((Bits)splat<T>(1) - (Bits)splat<T>(M_SQRT1_2))) >> F::mantissa;
  const V m = (V)(bits - ((exponent - F::bias) << F::mantissa));
  const V n = (V)((Bits)splat(F::rounder) + exponent) - (F::rounder + F::bias);
  const V s = (m - 1) / (m + 1), square = s * s;
  V series{};
#pragma GCC unroll 16
  for (int i = kIsFloat<T> ? 9 : 21; i > 0; i -= 2) series = series * square + T(2) / i;
  return n * F::ln2_high + (n * F::ln2_low + s * series);
}

// One of Fritsch's fourth-order steps toward the root of w + log w = x.
template <class V>
INLINE V omega_step(V w, V x) {
  const V residual = x - w - vlog(w), e = residual / (1 + w),
          a = 1 + w + residual * Element<V>(2.0 / 3);
  return w + w * e * ((a - e / 2) / (a - e));
}

// W(exp(x)) to 1e-13 or the type's precision, where exp(x) is a normal number or larger.
template <class V>
INLINE V omega(V x) {
  using T = Element<V>;
  const V one = splat<T>(1), small = vexp(vmin(x, one));
  const V guess = x > one ? x - vlog(x) * (x / (x + 1)) : small / (1 + small * T(0.7));
  return omega_step(kIsFloat<T> ? guess : omega_step(guess, x), x);
}
