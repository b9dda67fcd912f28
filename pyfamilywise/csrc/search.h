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
  const Bits down =
      std::signbit(cut) ? 1 : -1;  // Rounding up never gives +0, which has no such neighbour.
  return bit_cast<T>(Bits(bit_cast<Bits>(cut) + (double(cut) - peak > offset ? down : 0)));
}

// The least T that is at least `mass`. More mass lowers the threshold, so a bound stays a bound.
template <class T>
INLINE T mass_for_bounds(double mass) {
  return T(mass) < mass ? std::nextafter(T(mass), kInf<T>) : T(mass);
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
    return {double(count), lane_sum(sums[0] + sums[1]), lane_sum(squares[0] + squares[1]),
            double(lane_min(least)) - peak};
  }
};

// The sum of `z - peak` over the logits above a bound, and their count: fast, in T's own precision.
template <class T>
struct Rough {
  T sum, count;

  INLINE Rough(const T* z, int n, T peak, T bound) {
    Vec<T> sums[2] = {}, counts[2] = {};
    auto add = [&](int chain, Vec<T> x) INLINE_LAMBDA {
      sums[chain] = x > bound ? sums[chain] + (x - peak) : sums[chain];
      counts[chain] = x > bound ? counts[chain] + 1 : counts[chain];
    };
    int i = 0;
    for (; i + 2 * kLanes<T> <= n; i += 2 * kLanes<T>)
      add(0, load(z + i)), add(1, load(z + i + kLanes<T>));
    for_vectors<T>(n - i,
                   [&](int j, int m) INLINE_LAMBDA { add(0, load(z + i + j, m, -kInf<T>)); });
    sum = lane_sum(sums[0] + sums[1]), count = lane_sum(counts[0] + counts[1]);
    safety_ = 1 + (n / kLanes<T> + 8) * std::numeric_limits<T>::epsilon();
  }
  // The next bound, relative to the peak. The terms have one sign, so `safety_` covers their
  // rounding.
  T bound(T mass) const { return (sum - mass) / count * safety_; }

 private:
  T safety_;
};

// Streams logits and keeps those that may lie in the support, in bounded memory.
template <class T>
class Search {
 public:
  T peak;     // The largest logit so far, or NaN. Up to date after settle().
  T lower;    // At most tau.
  T spilled;  // Logits up to this value are not kept. If tau turns out lower, the row is read
              // again.
  int size;
  std::unique_ptr<T[]> values;
  std::unique_ptr<uint32_t[]> indices;

  explicit Search(int64_t logits)
      : values(allocate<T>(room(logits))), indices(allocate<uint32_t>(room(logits))) {}

  // `expected` is the number of logits to come, or 0 to rule out guessing from the first of them.
  void reset(double mass, int64_t expected) {
    peak = lower = spilled = -kInf<T>;
    size = 0, limit_ = kFew, mass_ = mass_for_bounds<T>(mass), expected_ = expected,
    crowded_ = false;
  }

  // Takes up to kBlock logits, of which the first has class `first`.
  INLINE void feed(const T* z, int n, uint32_t first) {
    if (size > limit_) prune();
    if ((lower == -kInf<T> || crowded_) && n >= 2 * kStride) seed(z, n);
    const Vec<T> bound = splat(std::max(lower, spilled));
    T* const to = values.get();
    uint32_t* const to_index = indices.get();
    int i = 0, kept = size;
    for (; i + kStride <= n; i += kStride) {
      Vec<T> x[4];
      unsigned bits[4];
      // The hardware stops fetching ahead at each page's end, and whenever the branch below
      // surprises it.
      for (int line = 0; line < 4 * kVectorBytes; line += 64)
        __builtin_prefetch((const void*)(uintptr_t(z + i) + line + 4096));
      for (int v = 0; v < 4; ++v) bits[v] = above(x[v] = load(z + i + v * L), bound);
      if (!(bits[0] | bits[1] | bits[2] | bits[3])) continue;
      for (int v = 0; v < 4; ++v)
        kept += pack(to + kept, to_index + kept, x[v], indices_from<T>(first + i + v * L), bits[v]);
    }
    for_vectors<T>(n - i, [&](int j, int m) INLINE_LAMBDA {
      const Vec<T> x = load(z + i + j, m, -kInf<T>);
      kept += pack(to + kept, to_index + kept, x, indices_from<T>(first + i + j), above(x, bound));
    });
    crowded_ = kept - size > n - n / 8;  // As in a rising row, where each block outdoes the last.
    size = kept;
  }

  // Brings the peak up to date, and the bound close to tau unless there are `few` candidates.
  INLINE void settle(int few = kFew) {
    peak = max_or_nan(peak, peak_of(values.get(), size));
    if (!std::isfinite(peak)) size = 0;
    if (size > few || (size && spilled > lower)) raise(values.get(), size, peak, mass_);
  }

  // Settles, and drops the candidates below the bound.
  void prune() {
    settle(0);
    const Vec<T> bound = splat(lower);
    T* const value = values.get();
    uint32_t* const index = indices.get();
    int kept = 0;
    for_vectors<T>(size, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(value + i, m, -kInf<T>);
      Indices<T> classes;
      std::memcpy(&classes, index + i, sizeof classes);
      kept += pack(value + kept, index + kept, x, classes, above(x, bound));
    });
    size = kept;
    if (size > kMost / 2) spilled = peak, size = 0;
    limit_ = std::max(2 * size, kFew);
  }

 private:
  static constexpr int L = kLanes<T>, kStride = 4 * L, kFew = 64, kMost = 1 << 14,
                       kLeastSample = 48;
  int limit_;
  T mass_;
  int64_t expected_;
  bool crowded_;

  static int64_t room(int64_t logits) { return std::min<int64_t>(logits, kMost + kBlock) + L; }

  // Newton's method on some of the row, toward their threshold at `mass`, until it has all but
  // converged. Raises `lower`. Returns the highest point that it saw kLeastSample logits above.
  T raise(const T* z, int n, T top, T mass) {
    T at = lower = std::max(lower, cut_at(top, -mass_)), supported = -kInf<T>;
    for (T before = kInf<T>;;) {
      const Rough<T> rough(z, n, top, at);
      if (rough.count == 0) break;
      lower = std::max(lower, cut_at(top, rough.bound(mass_)));
      if (rough.count >= kLeastSample) supported = at;
      if (rough.count >= before * T(0.875) || (mass < mass_ && rough.count < kLeastSample)) break;
      at = std::max(at, cut_at(top, rough.bound(mass))), before = rough.count;
    }
    return supported;
  }

  // A bound from the maxima of kStride interleaved groups. It is close to tau wherever the
  // support is smaller than that.
  INLINE void seed(const T* z, int n) {
    Vec<T> top[4];
    for (int v = 0; v < 4; ++v) top[v] = load(z + v * L);
    for (int i = kStride; i + kStride <= n; i += kStride)
      for (int v = 0; v < 4; ++v) top[v] = vmax(top[v], load(z + i + v * L));
    const T best = lane_max(vmax(vmax(top[0], top[1]), vmax(top[2], top[3])));
    if (!std::isfinite(best)) return;
    T offset = -mass_;
    int count = 0;
    for (int round = 0; round < 2; ++round) {
      Vec<T> sum{};
      count = 0;
      for (const Vec<T>& group : top) {
        const Vec<T> x = group - best;
        sum += x > offset ? x : Vec<T>{};
        count += count_bits(above(x, splat(offset)));
      }
      offset = (lane_sum(sum) - mass_) / count;
    }
    const bool first = lower == -kInf<T>;
    lower = std::max(lower, cut_at(best, offset * (1 + 16 * std::numeric_limits<T>::epsilon())));
    if (count < kStride - kStride / 8) return;

    // The block is flat. If it is a fair sample, it holds its part of the row's mass, so the
    // threshold at twice that part is a safe guess at what need not be kept.
    const bool guess = first && expected_ > 2 * n;
    const T block_peak = peak_of(z, n);
    if (!std::isfinite(block_peak)) return;
    const T supported = raise(z, n, block_peak, guess ? mass_ * 2 * n / expected_ : mass_);
    if (guess && supported > lower) spilled = supported;
  }
};
