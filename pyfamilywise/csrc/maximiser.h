// The maximiser y* in the Fitzpatrick logistic loss, on the classes that have a share y.
//
// There y*_i = y_i / omega_i, where omega_i = W(y_i exp(lambda - z_i)). Lambda is relative to the
// row's peak, and makes y* sum to 1.
#pragma once

#include "positives.h"
#include "tensor.h"

struct Solution {
  double lambda, loss;
};

// Its arithmetic is in R.
template <class R>
class MaximiserIn {
 public:
  template <class T>
  void take(const Positives<T>& positives, double peak) {
    size_ = positives.size();
    if (int64_t(gap_.size()) < size_)
      gap_.resize(size_), share_.resize(size_), omega_.resize(size_);
    const T *const z = positives.logit.data(), *const y = positives.share.data();
    std::transform(z, z + size_, gap_.begin(), [top = R(peak)](R logit) { return top - logit; });
    std::transform(y, y + size_, share_.begin(), [](R own) { return std::max(own, kLeastShare); });
  }

  void start(double lambda) {
    for_each([&](int64_t i, int m, Vec<R> y) INLINE_LAMBDA {
      const Vec<R> base = vlog(y) + load(&gap_[i], m);
      store(&gap_[i], base, m), store(&omega_[i], omega(base + R(lambda)), m);
    });
  }
  // After `start`, calls use(i, y*_i - y_i).
  template <class Use>
  INLINE void excesses(Use use) const {
    for_each([&](int64_t i, int m, Vec<R> y) INLINE_LAMBDA {
      const Vec<R> excess = y / load(&omega_[i], m, R(1)) - y;
      for (int l = 0; l < m; ++l) use(i + l, excess[l]);
    });
  }

  // `rest` is the sum of exp(z - peak) over the other classes. log sum y* is convex and decreasing
  // in lambda and the root is at least logsumexp(z), so Newton's method rises from there without
  // overshooting.
  Solution solve(double rest) {
    double lambda = std::log(rest + total([&](int64_t i, int m, Vec<R>) INLINE_LAMBDA {
                               return vexp(-load(&gap_[i], m, kInf<R>));
                             }));
    start(lambda);
    for (int round = 0; round < 50; ++round) {
      Vec<R> slope{};
      const double others = rest * std::exp(-lambda);
      const double sum = others + total([&](int64_t i, int m, Vec<R> y) INLINE_LAMBDA {
                           const Vec<R> w = load(&omega_[i], m, kInf<R>), best = y / w;
                           slope += best / (1 + w);
                           return best;
                         });
      const double step = std::log(sum) * sum / (others + lane_sum(slope));
      lambda += step;
      for_each([&](int64_t i, int m, Vec<R>) INLINE_LAMBDA {
        const Vec<R> w = load(&omega_[i], m, R(1)), x = load(&gap_[i], m) + R(lambda);
        store(&omega_[i], omega_step(w + R(step) * (w / (1 + w)), x), m);
      });
      // Convergence is quadratic, so the next step would be lost in rounding.
      if (step * step < std::numeric_limits<R>::epsilon()) break;
    }
    // The loss is sum (y - y*)^2 / y*, in which no term is negative.
    const double own = total([&](int64_t i, int m, Vec<R> y) INLINE_LAMBDA {
      const Vec<R> w = load(&omega_[i], m, R(1));
      return y * (w - 1) * ((w - 1) / w);
    });
    return {lambda, rest * std::exp(-lambda) + own};
  }

 private:
  static constexpr R kLeastShare = kIsFloat<R> ? 1e-25 : 1e-290;  // Keeps omega a normal number.
  int64_t size_ = 0;
  std::vector<R> gap_;  // peak - z, to which `start` adds log y.
  std::vector<R> share_, omega_;

  template <class Body>
  INLINE void for_each(Body body) const {
    for (int64_t i = 0; i < size_; i += kLanes<R>) {
      const int m = std::min<int64_t>(kLanes<R>, size_ - i);
      body(i, m, load(&share_[i], m, R(1)));
    }
  }
  template <class Term>
  INLINE double total(Term term) const {
    double sum = 0;
    for_blocks(0, size_, [&](int64_t first, int n) INLINE_LAMBDA {
      Vec<R> part{};
      for_vectors<R>(n, [&](int i, int m) INLINE_LAMBDA {
        part += term(first + i, m, load(&share_[first + i], m, R(1)));
      });
      sum += lane_sum(part);
    });
    return sum;
  }
};

// A few shares are solved in double, since a confident row's loss is a small difference. Among
// many, no one share's rounding matters, and T will do.
template <class T>
class Maximiser {
 public:
  template <class Body>
  INLINE auto with(const Positives<T>& positives, double peak, Body body) {
    if constexpr (kIsFloat<T>)
      if (positives.size() >= 64 && all_near(positives, peak))
        return quick_.take(positives, peak), body(quick_);
    return exact_.take(positives, peak), body(exact_);
  }

 private:
  MaximiserIn<T> quick_;
  MaximiserIn<double> exact_;

  // A wider gap could overflow, or make much of a share that was raised to the least one.
  static bool all_near(const Positives<T>& positives, double peak) {
    const T *const z = positives.logit.data(), top = T(peak);
    int far = 0;
    for (int64_t i = 0, n = positives.size(); i < n; ++i) far |= top - z[i] > T(1e12);
    return !far;
  }
};
