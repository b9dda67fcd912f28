// Systematic sampling, which shortens a list of weights and keeps their sum and each one's mean.
#pragma once

#include "entries.h"

namespace linear {

// Marks a class whose weight has been drawn, and is no longer its own.
constexpr uint32_t kDrawn = 1u << 31;

// Uniform numbers that depend on the seed and the row alone (SplitMix64).
class Offsets {
 public:
  Offsets(uint64_t seed, int64_t row) : state_(mix(mix(seed) + row)) {}
  double next() { return (mix(state_ += 0x9e3779b97f4a7c15) >> 11) * 0x1p-53; }

 private:
  uint64_t state_;

  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
};

template <class T>
INLINE Vec<T> add_light(Vec<T> sum, Vec<T> weights, T least_kept) {
  return weights < least_kept ? sum + weights : sum;
}

// As `pack`, where few lanes are set. Storing a whole vector would nearly always touch two cache
// lines.
template <class T>
INLINE int pack_few(T* values, uint32_t* classes, Vec<T> x, Indices<T> own, unsigned bits) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat<T>)
    if (const int count = count_bits(bits); __builtin_expect(count <= 4, true)) {
      const Vec<T> some = _mm512_maskz_compress_ps(bits, x);
      const __m512i theirs = _mm512_maskz_compress_epi32(bits, (__m512i)own);
      std::memcpy(values, &some, 16), std::memcpy(classes, &theirs, 16);
      return count;
    }
#endif
  return pack(values, classes, x, own, bits);
}

// Each lane's sum of the weights below `least_kept`.
template <class T>
INLINE Vec<T> light_sums(const T* weights, int n, T least_kept) {
  Vec<T> sum{};
  for_vectors<T>(n, [&](int i, int m)
                        INLINE_LAMBDA { sum = add_light(sum, load(weights + i, m), least_kept); });
  return sum;
}

// Keeps the weights of at least `least_kept`. The rest, of sum M, give way to m = ceil(M /
// most_step) draws of M / m each, at even steps along their running sum. Any order of the classes
// will do for that sum, so it runs down one lane after the other, and every vector is treated
// alike.
//
// `lanes` is the weights' light_sums, and classes_at(i) gives the classes from place i on. The
// result is appended to `out`, which has room for n more. `AnyKept` may be false if none is.
template <bool AnyKept, class T, class ClassesAt>
INLINE void thin(const T* weights, int n, ClassesAt classes_at, Vec<T> lanes, T least_kept,
                 T most_step, Offsets& offsets, Entries<T>& out) {
  constexpr int L = kLanes<T>;
  using Counts = typename VectorOf<int32_t, L>::type;
  Vec<T> before;
  T mass = 0;
  for (int l = 0; l < L; ++l) before[l] = mass, mass += lanes[l];
  constexpr T kNegligible = std::numeric_limits<T>::epsilon() * 0x1p-20;
  const int draws = mass > most_step * kNegligible ? std::ceil(mass / most_step) : 0;
  if (!AnyKept && !draws) return;
  const T density = draws ? draws / mass : 0, step = draws ? mass / draws : 0;

  T* const values = out.values + out.size;
  uint32_t* const classes = out.classes + out.size;
  Counts drawn;
  // Once in a great while, a point falls into the rounding between two lanes, and we draw again.
  // Among millions of draws a few always do, which costs the sum no more than rounding does.
  int size, tries = 16;
  do {
    const Vec<T> at = before * density + T(offsets.next());
    const Vec<T> start = at - __builtin_convertvector(__builtin_convertvector(at, Counts), Vec<T>);
    Vec<T> sum{};
    drawn = Counts{}, size = 0;
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(weights + i, m);
      sum = AnyKept ? add_light(sum, x, least_kept) : sum + x;
      const Counts reached = __builtin_convertvector(sum * density + start, Counts);
      Vec<T> weight = __builtin_convertvector(reached - drawn, Vec<T>) * step;
      Indices<T> marked = classes_at(i) | kDrawn;
      if constexpr (AnyKept) {
        weight = x < least_kept ? weight : x;
        marked = __builtin_convertvector(x < least_kept, Counts) ? marked : classes_at(i);
      }
      size += pack_few(values + size, classes + size, weight, marked, above(weight, Vec<T>{}));
      drawn = reached;
    });
  } while (lane_sum(drawn) != draws && --tries);
  out.size += size;
}

}  // namespace linear
