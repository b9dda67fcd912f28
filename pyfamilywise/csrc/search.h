// The threshold search: the root tau of sum_j max(z_j - tau, 0) = mass.
//
// For every subset S of a row, (sum(S) - mass) / |S| <= tau. So a stream needs to keep only the
// candidates above its best such bound, and repeating the formula on the logits above the bound
// (Newton's method) rises to tau. Each step at least quarters the product of the residual and the
// count, so the number of steps is bounded by the bits of a float, and the worst case is linear.
#pragma once

#include "tensor.h"

// The largest of n numbers, or NaN if one is NaN.
template <class T>
INLINE T peak_of(const T* z, int n) {
  const Vec<T> infinity = splat(kInf<T>);
  Vec<T> top = -infinity, other = top;
  unsigned nan = 0;
  for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
    const Vec<T> x = load(z + i, m, -kInf<T>), next = vmax(other, x);
    other = top, top = next;  // Two chains, to hide the latency of max.
    nan |= above(x, infinity);
  });
  return nan ? kNaN<T> : lane_max(vmax(top, other));
}

template <class T>
INLINE T max_or_nan(T a, T b) {
  return a != a || a > b ? a : b;
}

// The largest T that is at most peak + offset: then `z > cut` says `z - peak > offset` exactly,
// however large the peak.
template <class T>
INLINE T cut_at(T peak, double offset) {
  using Bits = std::conditional_t<kIsFloat<T>, uint32_t, uint64_t>;
  const T cut = peak + offset;
  const Bits down = std::signbit(cut) ? 1 : -1;  // Rounding up never gives +0, which has no such neighbour.
  return bit_cast<T>(Bits(bit_cast<Bits>(cut) + (double(cut) - peak > offset ? down : 0)));
}

// Sums over the logits above a cut, taken relative to the row's peak.
struct Tally {
  double count = 0, sum = 0, squares = 0, least = kInf<double>;

  void merge(const Tally& other) {
    count += other.count, sum += other.sum, squares += other.squares;
    least = std::min(least, other.least);
  }
  void add(double x, double times) { merge({times, times * x, times * x * x, x}); }

  template <class T>
  INLINE static Tally of(const T* z, int n, T peak, T cut) {
    Vec<double> sums[2] = {}, squares[2] = {};
    Vec<T> least = splat(peak);
    int count = 0;
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(z + i, m, -kInf<T>), kept = x > cut ? x : splat(peak);
      count += count_bits(above(x, splat(cut)));
      least = vmin(least, kept);
      widen(kept, [&](int part, Vec<double> wide) INLINE_LAMBDA {
        wide -= double(peak);
        sums[part] += wide, squares[part] += wide * wide;
      });
    });
    return {double(count), lane_sum(sums[0] + sums[1]), lane_sum(squares[0] + squares[1]), double(lane_min(least)) - peak};
  }
};

// Streams logits and keeps those that may lie in the support, in bounded memory.
template <class T>
class Search {
 public:
  T peak;     // The largest logit so far, or NaN. Up to date after settle().
  T lower;    // At most tau.
  T slack;    // Logits this far below `lower` are kept as well.
  T spilled;  // Candidates up to this value were too many to keep.
  int size;
  std::unique_ptr<T[]> values;
  std::unique_ptr<uint32_t[]> indices;

  explicit Search(int64_t logits)
      : values(allocate<T>(room(logits))), indices(allocate<uint32_t>(room(logits))) {}

  void reset(T mass) {
    peak = lower = spilled = -kInf<T>;
    slack = 0, size = 0, limit_ = kFew, mass_ = mass;
  }

  // Continues a search whose candidates have been put back into `values` and `indices`.
  void resume(int candidates, T bound, T margin) {
    reset(1);
    size = candidates, lower = bound, slack = margin, limit_ = std::max(2 * size, kFew);
  }

  // Takes up to kBlock logits, of which the first has class `first`.
  INLINE void feed(const T* z, int n, uint32_t first) {
    if (size > limit_) prune();
    if (lower == -kInf<T> && n >= 2 * kStride) seed(z, n);
    const Vec<T> bound = splat(std::max(kept_above(), spilled));
    T* const to = values.get();
    uint32_t* const to_index = indices.get();
    int i = 0, kept = size;
    for (; i + kStride <= n; i += kStride) {
      Vec<T> x[4];
      unsigned bits[4];
      for (int v = 0; v < 4; ++v) bits[v] = above(x[v] = load(z + i + v * L), bound);
      if (!(bits[0] | bits[1] | bits[2] | bits[3])) continue;
      for (int v = 0; v < 4; ++v) kept += pack(to + kept, to_index + kept, x[v], indices_from<T>(first + i + v * L), bits[v]);
    }
    for_vectors<T>(n - i, [&](int j, int m) INLINE_LAMBDA {
      const Vec<T> x = load(z + i + j, m, -kInf<T>);
      kept += pack(to + kept, to_index + kept, x, indices_from<T>(first + i + j), above(x, bound));
    });
    size = kept;
  }

  INLINE void settle() {
    if (size > kFew) prune();
    else peak = max_or_nan(peak, peak_of(values.get(), size));
  }

  // Raises the bound, and drops the candidates below it.
  void prune() {
    peak = max_or_nan(peak, peak_of(values.get(), size));
    if (!std::isfinite(peak)) {
      size = 0;
      return;
    }
    lower = std::max(lower, cut_at(peak, -mass_));
    for (int before = kMost * 4, count = step(); count < before - before / 4; count = step()) before = count;
    if (size > kMost / 2) spilled = peak, size = 0;
    limit_ = std::max(2 * size, kFew);
  }

 private:
  static constexpr int L = kLanes<T>, kStride = 4 * L, kFew = 64, kMost = 1 << 14;
  // Sums in T of numbers of one sign are off by less than this factor, so a bound stays a bound.
  static constexpr T kSafety = 1 + kMost / L * std::numeric_limits<T>::epsilon();
  int limit_;
  T mass_;

  static int64_t room(int64_t logits) { return std::min<int64_t>(logits, kMost + kBlock) + L; }
  T kept_above() const { return lower - slack; }

  // A first bound, from the maxima of kStride interleaved groups. It is close to tau wherever the
  // support is smaller than that, and takes no branch that depends on the data.
  INLINE void seed(const T* z, int n) {
    Vec<T> top[4];
    for (int v = 0; v < 4; ++v) top[v] = load(z + v * L);
    for (int i = kStride; i + kStride <= n; i += kStride)
      for (int v = 0; v < 4; ++v) top[v] = vmax(top[v], load(z + i + v * L));
    const T best = lane_max(vmax(vmax(top[0], top[1]), vmax(top[2], top[3])));
    if (!std::isfinite(best)) return;
    T offset = -mass_;
    for (int round = 0; round < 2; ++round) {
      Vec<T> sum{};
      int count = 0;
      for (const Vec<T>& group : top) {
        const Vec<T> x = group - best;
        sum += x > offset ? x : Vec<T>{};
        count += count_bits(above(x, splat(offset)));
      }
      offset = (lane_sum(sum) - mass_) / count;
    }
    lower = cut_at(best, offset * kSafety);
  }

  // One Newton step, which also drops candidates. Returns how many were above the old bound.
  INLINE int step() {
    const Vec<T> bound = splat(lower), keep = splat(kept_above()), top = splat(peak);
    T* const value = values.get();
    uint32_t* const index = indices.get();
    Vec<T> sum{};
    int kept = 0, count = 0;
    for_vectors<T>(size, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(value + i, m, -kInf<T>);
      Indices<T> classes;
      std::memcpy(&classes, index + i, sizeof classes);
      sum += x > bound ? x - top : Vec<T>{};
      count += count_bits(above(x, bound));
      kept += pack(value + kept, index + kept, x, classes, above(x, keep));
    });
    size = kept;
    if (count) lower = std::max(lower, cut_at(peak, (lane_sum(sum) - mass_) / count * kSafety));
    return count;
  }
};
