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

// Keeps the weights of at least `cut`. The rest, of sum M, give way to m = ceil(M / cut) draws of
// M / m each, at even steps along their running sum. Any order of the classes will do for that sum,
// so it runs down one lane after the other, and every vector is treated alike.
// classes_at(i) gives the classes from place i on. `out` must not overlap `weights`.
template <class T, class ClassesAt>
INLINE void thin(const T* weights, int n, ClassesAt classes_at, T cut, Offsets& offsets,
                 Entries<T>& out) {
  constexpr int L = kLanes<T>;
  using Counts = typename VectorOf<int32_t, L>::type;
  auto add_light = [cut](Vec<T> sum, Vec<T> x) INLINE_LAMBDA { return x < cut ? sum + x : sum; };
  Vec<T> lanes{};
  for_vectors<T>(
      n, [&](int i, int m) INLINE_LAMBDA { lanes = add_light(lanes, load(weights + i, m)); });
  double before[L], mass = 0;
  for (int l = 0; l < L; ++l) before[l] = mass, mass += lanes[l];
  constexpr double kNegligible = std::numeric_limits<T>::epsilon() * 0x1p-20;
  const int draws = mass > cut * kNegligible ? std::ceil(mass / cut) : 0;
  const double density = draws ? draws / mass : 0;
  const T step = draws ? mass / draws : 0;

  T* const values = out.values;
  uint32_t* const classes = out.classes;
  Counts drawn;
  do {  // Once in a great while, a point falls into the rounding between two lanes.
    const double offset = offsets.next();
    Vec<T> start, sum{};
    for (int l = 0; l < L; ++l) {
      const double at = offset + before[l] * density;
      start[l] = std::min<T>(at - int(at), 1 - std::numeric_limits<T>::epsilon());
    }
    drawn = Counts{};
    int size = 0;
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(weights + i, m);
      sum = add_light(sum, x);
      const Counts reached = __builtin_convertvector(sum * T(density) + start, Counts);
      const Vec<T> kept = x < cut ? __builtin_convertvector(reached - drawn, Vec<T>) * step : x;
      const Indices<T> own = classes_at(i);
      const Indices<T> marked = __builtin_convertvector(x < cut, Counts) ? own | kDrawn : own;
      size += pack(values + size, classes + size, kept, marked, above(kept, Vec<T>{}));
      drawn = reached;
    });
    out.size = size;
  } while (lane_sum(drawn) != draws);
}

}  // namespace linear
