// The gradient of each loss is its prediction minus its target. Where the forward pass listed the
// support, the logits are not read again.
#include "kernels.h"
#include "maximiser.h"

namespace {

template <class T>
class RowBackward {
 public:
  RowBackward(const Problem& problem, const Tensor& gradient, bool zeroed)
      : p_(problem), gradient_(gradient), zeroed_(zeroed), per_mass_(1 / problem.mass) {}

  void loss(int64_t row, double scale, int64_t begin, int64_t end) {
    if (p_.ignored(row)) return fill(row, 0, begin, end);
    if (!enter(row)) return fill(row, kNaN<T>, begin, end);
    scale_ = scale;
    level_ = scale * p_.at<T>(kShare, row) / p_.at<T>(kCount, row);
    const int64_t label = p_.labels ? p_.labels[row] : -1;
    const bool has_label = begin <= label && label < end;

    if (!p_.spread_target() && listed(row)) {
      fill(row, 0, begin, end);
      for_listed(row, begin, end, [&](int64_t k) {
        out_.set(k, p_.uniform ? level_ : sparse_prediction<T>(logits_.get(k), 0));
      });
    } else {
      for_blocks(begin, end, [&](int64_t first, int n) { dense_block(row, first, n); });
    }
    if (has_label) out_.set(label, at_label(label));
  }

  // Sparsemax's Jacobian centres the upstream gradient on the support, and divides by the mass.
  void sparsemax(int64_t row, const Line& upstream) {
    if (!enter(row)) return fill(row, kNaN<T>, 0, p_.classes);
    double sum = 0;
    if (listed(row)) {
      fill(row, 0, 0, p_.classes);
      for_listed(row, 0, p_.classes, [&](int64_t k) { sum += upstream.get(k); });
      const double mean = sum / p_.at<T>(kCount, row);
      return for_listed(row, 0, p_.classes,
                        [&](int64_t k) { out_.set(k, T((upstream.get(k) - mean) / p_.mass)); });
    }
    alignas(64) T scratch[3][kBlock];
    auto on_support = [&](int64_t first, int n, T mean, auto body) INLINE_LAMBDA {
      const T *z = logits_.read(first, n, scratch[0]), *g = upstream.read(first, n, scratch[1]);
      for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
        body(i, m, load(z + i, m, -kInf<T>) > cut_ ? load(g + i, m) - mean : Vec<T>{});
      });
    };
    for_blocks(0, p_.classes, [&](int64_t first, int n) {
      Vec<T> part{};
      on_support(first, n, 0, [&](int, int, Vec<T> g) INLINE_LAMBDA { part += g; });
      sum += lane_sum(part);
    });
    for_blocks(0, p_.classes, [&](int64_t first, int n) {
      T* out = out_.place(first, scratch[2]);
      on_support(first, n, sum / p_.at<T>(kCount, row),
                 [&](int i, int m, Vec<T> g) INLINE_LAMBDA { store(out + i, g * per_mass_, m); });
      out_.write(first, n, out);
    });
  }

 private:
  const Problem& p_;
  const Tensor& gradient_;
  const bool zeroed_;
  const T per_mass_;
  Line logits_, out_;
  T peak_, tau_, cut_, scale_, level_;
  Positives<T> positives_;
  Maximiser<T> maximiser_;

  INLINE bool enter(int64_t row) {
    logits_ = p_.logits.row(row), out_ = gradient_.row(row);
    peak_ = p_.at<T>(kPeak, row), tau_ = p_.at<T>(kTau, row), cut_ = p_.at<T>(kCut, row);
    return peak_ == peak_;
  }
  bool listed(int64_t row) const { return p_.capacity && *p_.listed(row) != kUnlisted; }

  template <class Body>
  INLINE void for_listed(int64_t row, int64_t begin, int64_t end, Body body) const {
    const uint32_t* list = p_.listed(row);
    for (uint32_t i = 1; i <= list[0]; ++i)
      if (begin <= list[i] && list[i] < end) body(list[i]);
  }

  void fill(int64_t row, T value, int64_t begin, int64_t end) const {
    if (value == 0 && zeroed_) return;
    const Line out = gradient_.row(row);
    if (value == 0 && out.stride == 1) return out.zero(begin, end);
    for (int64_t k = begin; k < end; ++k) out.set(k, value);
  }

  // The scaled prediction of the sparsemax losses, for a number or a vector.
  template <class X>
  INLINE X sparse_prediction(X z, X y) const {
    if (p_.target_aware) return scale_ * (vmax(z - peak_ + y - tau_, X{}) * per_mass_);
    return z > cut_ ? scale_ * (vmax(z - peak_ - tau_, X{}) * per_mass_) : X{};
  }

  T at_label(int64_t label) {
    const T z = logits_.get(label);
    if (p_.uniform)
      return (z > cut_ ? level_ : 0) - T(scale_ * (p_.class_weight<T>(label) *
                                                   (1 - p_.smoothing + p_.smoothing / p_.classes)));
    if (!p_.exponential) return sparse_prediction<T>(z, 1) - scale_;
    if (!p_.target_aware || z == -kInf<T>) return scale_ * std::expm1(double(z) - peak_ - tau_);
    T gradient = 0;
    positives_.clear(), positives_.add(z, 1);
    on_positives([&](int64_t, T value) { gradient = value; });
    return gradient;
  }

  // Calls use(i, gradient) for each of the positives, under the Fitzpatrick logistic loss.
  template <class Use>
  void on_positives(Use use) {
    maximiser_.with(positives_, peak_, [&, scale = scale_](auto& own) {
      own.start(tau_);
      own.excesses([&](int64_t i, auto excess) INLINE_LAMBDA { use(i, scale * excess); });
    });
  }

  void dense_block(int64_t row, int64_t first, int n) {
    alignas(64) T scratch[3][kBlock];
    const T* z = logits_.read(first, n, scratch[0]);
    const T* y = p_.proportions ? p_.proportions.row(row).read(first, n, scratch[1]) : nullptr;
    const T* shares = p_.shares(y, first, n, scratch[1]);
    T* out = out_.place(first, scratch[2]);
    const T scale = scale_, level = level_, cut = cut_, peak = peak_, tau = tau_;
    auto write = [&](auto prediction) INLINE_LAMBDA {
      for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
        const Vec<T> s = shares ? load(shares + i, m) : Vec<T>{};
        store(out + i, prediction(load(z + i, m, peak), s) - scale * s, m);
      });
    };
    if (p_.uniform)
      write([&](Vec<T> x, Vec<T>) INLINE_LAMBDA { return x > cut ? splat(level) : Vec<T>{}; });
    else if (!p_.exponential)
      write([&](Vec<T> x, Vec<T> s) INLINE_LAMBDA { return sparse_prediction(x, s); });
    else
      write([&](Vec<T> x, Vec<T>) INLINE_LAMBDA { return scale * vexp(x - peak - tau); });

    if (y && p_.exponential && p_.target_aware) {
      positives_.clear(), positives_.add(z, y, n);
      const uint32_t* const places = positives_.place.data();
      on_positives([&](int64_t i, T value) INLINE_LAMBDA { out[places[i]] = value; });
    }
    out_.write(first, n, out);
  }
};

}  // namespace

void backward(const Problem& problem, const Upstream& upstream, const Tensor& gradient,
              bool zeroed) {
  if (suits_across_rows(problem)) return backward_across_rows(problem, upstream, gradient);
  const Plan plan(problem.rows, problem.classes);
  with_compute_type(problem.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(plan.tasks * plan.segments, problem.threads, [&] {
      return [&, rows = RowBackward<T>(problem, gradient, zeroed)](int64_t task) mutable {
        const int64_t group = task / plan.segments, part = task % plan.segments;
        for (int64_t row = plan.first_row(group); row < plan.first_row(group + 1); ++row)
          rows.loss(row, upstream.at<T>(row), plan.first_class(part), plan.first_class(part + 1));
      };
    });
  });
}

void sparsemax_backward(const Problem& problem, const Tensor& upstream, const Tensor& gradient,
                        bool zeroed) {
  const Plan plan(problem.rows, problem.classes);
  with_compute_type(problem.wide, [&](auto zero) {
    run_tasks(plan.tasks, problem.threads, [&] {
      return
          [&, rows = RowBackward<decltype(zero)>(problem, gradient, zeroed)](int64_t task) mutable {
            for (int64_t row = plan.first_row(task); row < plan.first_row(task + 1); ++row)
              rows.sparsemax(row, upstream.row(row));
          };
    });
  });
}
