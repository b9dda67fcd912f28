// Each row's loss, in one read of its logits.
#include "kernels.h"
#include "maximiser.h"
#include "search.h"

namespace {

// Sums over a row that are kept relative to its running peak, so that an offset costs no accuracy.
struct Sums {
  double peak = -kInf<double>;
  double share = 0;    // sum s_j, where s is the target after smoothing and weights
  double gap = 0;      // sum s_j (peak - z_j)
  double penalty = 0;  // sum y_j^2 for the sparsemax losses, sum y_j log y_j for the logistic one
  double rest = 0;     // sum exp(z_j - peak) over the classes that are not among the positives
  bool negative = false;

  void raise(double top) {
    if (top > peak && peak > -kInf<double>) {
      if (share != 0) gap += share * (top - peak);
      if (rest != 0) rest *= std::exp(peak - top);
    }
    peak = max_or_nan(peak, top);
  }
  void merge(Sums other) {
    raise(other.peak), other.raise(peak);
    share += other.share, gap += other.gap, penalty += other.penalty, rest += other.rest;
    negative |= other.negative;
  }
};

// One pass over a range of a row's classes.
template <class T>
class Scan {
 public:
  Search<T> search;
  Sums sums;
  Positives<T> positives;
  Tally tally;

  Scan(const Problem& problem, int64_t begin, int64_t end)
      : search(problem.exponential ? 0 : end - begin), p_(problem), begin_(begin), end_(end) {}

  INLINE void run(int64_t row) {
    alignas(64) T scratch[kBlock];
    logits_ = p_.logits.row(row);
    search.reset(p_.mass, end_ - begin_), sums = {}, positives.clear();
    for_blocks(begin_, end_, [&](int64_t first, int n) INLINE_LAMBDA {
      const T* z = logits_.read(first, n, scratch);
      if (!p_.exponential) search.feed(z, n, first);
      if (p_.exponential || p_.spread_target()) add_sums(row, z, first, n);
    });
    search.settle();
  }

  INLINE void take_tally(T peak, T cut) {
    if (cut >= search.spilled) {
      tally = Tally::of(search.values.get(), search.size, peak, cut);
      return;
    }
    alignas(64) T scratch[kBlock];
    tally = {};
    for_blocks(begin_, end_, [&](int64_t first, int n) {
      tally.merge(Tally::of(logits_.read(first, n, scratch), n, peak, cut));
    });
  }

 private:
  const Problem& p_;
  const int64_t begin_, end_;
  Line logits_;

  void add_sums(int64_t row, const T* z, int64_t first, int n) {
    alignas(64) T scratch[kBlock];
    sums.raise(peak_of(z, n));
    const T peak = std::isfinite(sums.peak) ? sums.peak : 0;
    const T* y = p_.proportions ? p_.proportions.row(row).read(first, n, scratch) : nullptr;
    if (p_.spread_target()) add_shares(z, p_.shares(y, first, n, scratch), n, peak);
    // A class that its share does not lift to the search's bound stays outside the support.
    if (y && p_.target_aware) positives.add(z, y, n, search.lower);
    if (!p_.exponential) return;
    if (y) return add_exponentials(z, p_.target_aware ? y : nullptr, n, peak);
    const int label = std::clamp<int64_t>(p_.labels[row] - first, -1, n);
    if (label > 0) add_exponentials(z, nullptr, label, peak);
    if (label + 1 < n) add_exponentials(z + label + 1, nullptr, n - label - 1, peak);
  }

  void add_shares(const T* z, const T* shares, int n, T peak) {
    Vec<T> share{}, gap{}, penalty{}, least{};
    const bool entropy = p_.exponential && !p_.target_aware;
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> s = load(shares + i, m);
      share += s, least = vmin(least, s);
      gap += s * (s != 0 ? peak - load(z + i, m) : Vec<T>{});
      if (!entropy)
        penalty += s * s;
      else if (above(s, Vec<T>{}))
        penalty += s * vlog(s);
    });
    sums.share += lane_sum(share), sums.gap += lane_sum(gap), sums.penalty += lane_sum(penalty);
    sums.negative |= lane_min(least) < 0;
  }

  void add_exponentials(const T* z, const T* skip, int n, T peak) {
    Vec<T> sum{};
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = vexp(load(z + i, m, -kInf<T>) - peak);
      sum += skip ? (load(skip + i, m) > 0 ? Vec<T>{} : x) : x;
    });
    sums.rest += lane_sum(sum);
  }
};

// Turns the scans of a row's segments into its state and loss.
template <class T>
class RowForward {
 public:
  RowForward(const Problem& problem, const Plan& plan, T* losses, double tolerance)
      : p_(problem), losses_(losses), tolerance_(tolerance) {
    scans_.reserve(plan.segments);
    for (int64_t part = 0; part < plan.segments; ++part)
      scans_.emplace_back(problem, plan.first_class(part), plan.first_class(part + 1));
  }

  void run(int64_t row, Totals& totals) {
    // This state stands for rows that are ignored or not finite.
    for (Field field : {kPeak, kTau, kCut, kCount, kShare}) p_.at<T>(field, row) = kNaN<T>;
    if (p_.capacity) *p_.listed(row) = kUnlisted;
    double loss = 0;
    if (!p_.ignored(row)) {
      if (p_.out_of_range(row)) return totals.reject(row);
      totals.weight += p_.labels ? p_.class_weight<T>(p_.labels[row]) : 1;
      loss = row_loss(row, totals);
    }
    totals.loss += loss;
    if (losses_) losses_[row] = loss;
  }

 private:
  const Problem& p_;
  T* const losses_;
  const double tolerance_;
  std::vector<Scan<T>> scans_;
  Maximiser<T> maximiser_;

  template <class Body>
  INLINE void each_scan(Body body) {
    if (scans_.size() == 1)
      body(scans_[0]);
    else
      run_tasks(scans_.size(), p_.threads,
                [&] { return [&](int64_t part) { body(scans_[part]); }; });
  }

  INLINE double row_loss(int64_t row, Totals& totals) {
    each_scan([&](Scan<T>& scan) INLINE_LAMBDA { scan.run(row); });
    Sums& sums = scans_[0].sums;
    Positives<T>& positives = scans_[0].positives;
    for (size_t part = 1; part < scans_.size(); ++part) {
      sums.merge(scans_[part].sums);
      const Positives<T>& more = scans_[part].positives;
      for (int64_t i = 0; i < more.size(); ++i) positives.add(more.logit[i], more.share[i]);
    }
    for (const Scan<T>& scan : scans_) sums.raise(scan.search.peak);
    if (p_.proportions && !p_.uniform &&
        (sums.negative || !(std::fabs(sums.share - 1) <= tolerance_)))
      totals.reject(row);
    if (!std::isfinite(sums.peak)) return kNaN<double>;

    if (p_.labels) {
      const double z = p_.logits.row(row).get(p_.labels[row]);
      const double share = (1 - p_.smoothing) * p_.class_weight<T>(p_.labels[row]);
      if (share != 0) sums.share += share, sums.gap += share * (sums.peak - z);
      if (!p_.exponential) sums.penalty = 1;
      if ((p_.target_aware || p_.exponential) && z > -kInf<double>) positives.add(z, 1);
    }
    p_.at<T>(kPeak, row) = sums.peak;
    p_.at<T>(kShare, row) = sums.share;
    return p_.exponential ? logistic_loss(row, sums, positives)
                          : threshold_loss(row, sums, positives);
  }

  double logistic_loss(int64_t row, const Sums& sums, const Positives<T>& positives) {
    if (p_.target_aware) {
      const auto [lambda, loss] =
          maximiser_.with(positives, sums.peak, [&](auto& own) { return own.solve(sums.rest); });
      p_.at<T>(kTau, row) = lambda;
      return std::isinf(sums.gap) ? sums.gap : loss;
    }
    const double lambda =
        std::log(sums.rest + (positives.size() ? std::exp(positives.logit[0] - sums.peak) : 0));
    p_.at<T>(kTau, row) = lambda;
    return std::max(sums.share * lambda + sums.gap + sums.penalty, 0.0);
  }

  // The Fitzpatrick sparsemax loss needs the threshold of z + y at mass 2. That is no lower than
  // the threshold of z, so the search runs on z, and the positives are moved up here.
  INLINE double threshold_loss(int64_t row, const Sums& sums, const Positives<T>& positives) {
    const T peak = sums.peak;
    T cut = cut_at(peak, -p_.mass);
    for (const Scan<T>& scan : scans_) cut = std::max(cut, scan.search.lower);
    double tau = std::max<double>(double(cut) - peak, -p_.mass), above_cut;
    Tally tally;
    for (double before = kInf<double>;; before = tally.count) {
      each_scan([&](Scan<T>& scan) INLINE_LAMBDA { scan.take_tally(peak, cut); });
      tally = {};
      for (const Scan<T>& scan : scans_) tally.merge(scan.tally);
      above_cut = tally.count;
      for (int64_t i = 0; i < positives.size(); ++i) {
        const double z = double(positives.logit[i]) - peak, moved = z + positives.share[i];
        if (positives.logit[i] > cut) tally.add(z, -1);
        if (moved > tau) tally.add(moved, 1);
      }
      tau = (tally.sum - p_.mass) / tally.count;
      if (tally.least > tau || !(tally.count < before)) break;
      cut = std::max(cut, cut_at(peak, tau));
    }
    p_.at<T>(kTau, row) = tau;
    p_.at<T>(kCut, row) = cut;
    p_.at<T>(kCount, row) = tally.count;
    if (p_.capacity && above_cut <= p_.capacity) list_support(row, cut);

    if (p_.uniform) return sums.share * (p_.mass + tau) + sums.gap;
    const double squares = tally.squares - 2 * tau * tally.sum + tally.count * tau * tau;
    const double half = p_.target_aware ? squares / (p_.mass * p_.mass)
                                        : (p_.mass * sums.penalty + squares / p_.mass) / 2;
    return std::max(half + sums.gap + sums.share * tau, 0.0);
  }

  INLINE void list_support(int64_t row, T cut) {
    uint32_t* const list = p_.listed(row);
    uint32_t count = 0;
    for (const Scan<T>& scan : scans_) {
      const Search<T>& search = scan.search;
      if (cut < search.spilled) return;
      for_vectors<T>(search.size, [&](int i, int m) INLINE_LAMBDA {
        for (unsigned bits = above(load(&search.values[i], m, -kInf<T>), splat(cut)); bits;
             bits &= bits - 1)
          list[++count] = search.indices[i + __builtin_ctz(bits)];
      });
    }
    list[0] = count;
  }
};

}  // namespace

Totals forward(const Problem& problem, void* losses, double tolerance) {
  if (suits_across_rows(problem)) return forward_across_rows(problem, losses);
  const Plan plan(problem.rows, problem.classes);
  std::vector<Totals> totals(plan.tasks);
  with_compute_type(problem.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(plan.tasks, plan.segments > 1 ? 1 : problem.threads, [&] {
      return [&, rows = RowForward<T>(problem, plan, static_cast<T*>(losses), tolerance)](
                 int64_t task) mutable {
        Totals part;
        for (int64_t row = plan.first_row(task); row < plan.first_row(task + 1); ++row)
          rows.run(row, part);
        totals[task] = part;
      };
    });
  });
  return Totals::of(totals);
}
