// The classes that have a share of a row's target. The Fitzpatrick losses treat them apart.
#pragma once

#include <vector>

#include "elementary.h"

class Positives {
 public:
  std::vector<double> logit, share;

  int64_t size() const { return logit.size(); }
  void clear() { logit.clear(), share.clear(); }
  void add(double z, double y) { logit.push_back(z), share.push_back(y); }

  // Calls body(i) for each i < n whose y is positive and whose z is not masked.
  template <class T, class Body>
  INLINE static void find(const T* z, const T* y, int n, Body body) {
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      for (unsigned bits = above(load(y + i, m), Vec<T>{}); bits; bits &= bits - 1)
        if (const int at = i + __builtin_ctz(bits); z[at] > -kInf<T>) body(at);
    });
  }

  // Sets omega_i = W(y_i exp(lambda - z_i)), with lambda relative to `peak`. The maximiser in the
  // Fitzpatrick logistic loss is then y*_i = y_i / omega_i.
  void start(double peak, double lambda) {
    base_.resize(size()), omega_.resize(size());
    for_each([&](int64_t i, int m, Vec<double> y) INLINE_LAMBDA {
      const Vec<double> base = vlog(y) + (peak - load(&logit[i], m, peak));
      store(&base_[i], base, m);
      store(&omega_[i], omega(base + lambda), m);
    });
  }
  double maximiser(int64_t i) const { return std::max(share[i], kLeastShare) / omega_[i]; }

  struct Solution {
    double lambda, loss;
  };

  // Finds the lambda at which y* sums to 1. `rest` is the sum of exp(z - peak) over the other
  // classes. log sum y* is convex and decreasing in lambda and the root is at least logsumexp(z),
  // so Newton's method rises from there without overshooting.
  Solution solve(double peak, double rest) {
    Vec<double> own{};
    for_each([&](int64_t i, int m, Vec<double>)
                 INLINE_LAMBDA { own += vexp(load(&logit[i], m, -kInf<double>) - peak); });
    double lambda = std::log(rest + lane_sum(own));
    start(peak, lambda);
    for (int round = 0; round < 50; ++round) {
      Vec<double> sum{}, slope{};
      for_each([&](int64_t i, int m, Vec<double> y) INLINE_LAMBDA {
        const Vec<double> w = load(&omega_[i], m, kInf<double>), best = y / w;
        sum += best, slope += best / (1 + w);
      });
      const double others = rest * std::exp(-lambda), total = others + lane_sum(sum);
      const double step = std::log(total) * total / (others + lane_sum(slope));
      lambda += step;
      for_each([&](int64_t i, int m, Vec<double>) INLINE_LAMBDA {
        const Vec<double> w = load(&omega_[i], m, 1.0), x = load(&base_[i], m) + lambda;
        store(&omega_[i], omega_step(w + step * (w / (1 + w)), x), m);
      });
      if (std::fabs(step) < 1e-8) break;  // Convergence is quadratic: the next step would be 1e-16.
    }
    // The loss is sum (y - y*)^2 / y*, in which no term is negative.
    double loss = rest * std::exp(-lambda);
    for (int64_t i = 0; i < size(); ++i) loss += maximiser(i) * (omega_[i] - 1) * (omega_[i] - 1);
    return {lambda, loss};
  }

 private:
  static constexpr double kLeastShare = 1e-290;  // Keeps omega a normal number.
  std::vector<double> base_, omega_;

  template <class Body>
  INLINE void for_each(Body body) const {
    for (int64_t i = 0; i < size(); i += kLanes<double>) {
      const int m = std::min<int64_t>(kLanes<double>, size() - i);
      body(i, m, vmax(load(&share[i], m, 1.0), splat(kLeastShare)));
    }
  }
};
