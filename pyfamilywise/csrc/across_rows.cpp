// The familywise loss with one row to a lane. It serves rows too short to fill vectors, and
// layouts such as (N, K, H, W), in which neighbours in memory belong to different rows.
#include "kernels.h"
#include "search.h"

namespace {

constexpr int kMostTileRows = 128, kMostShort = 255;

// Runs of rows that share their outer index.
struct Tiling {
  int64_t inner, width, per_outer, tiles, per_task, tasks;

  explicit Tiling(const Problem& p) : inner(p.logits.inner) {
    width = std::clamp<int64_t>((1 << 16) / p.classes / 16 * 16, 16, kMostTileRows);
    per_outer = ceil_div(inner, width);
    tiles = p.rows / inner * per_outer;
    per_task = ceil_div(1 << 14, std::min(width, inner) * (p.classes + 16));
    tasks = ceil_div(tiles, per_task);
  }
  // Calls body(first row, number of rows) for each tile of a task.
  template <class Body>
  INLINE void for_tiles(int64_t task, Body body) const {
    for (int64_t tile = task * per_task; tile < std::min(tiles, (task + 1) * per_task); ++tile) {
      const int64_t within = tile % per_outer * width;
      body(tile / per_outer * inner + within, int(std::min(width, inner - within)));
    }
  }
};

// Whether a tile's rows follow one another in memory, so that it can be read as one line.
bool packed(const Tensor& tensor, int64_t classes) {
  return tensor.class_stride == 1 && tensor.inner_stride == classes && classes <= kMostShort;
}

template <class T>
class TileForward {
 public:
  TileForward(const Problem& problem, int64_t width, T* losses)
      : p_(problem),
        losses_(losses),
        pitch_(ceil_div(problem.classes, L) * L),
        tile_(allocate<Vec<T>>(pitch_ * width / L)),
        scratch_(
            allocate<T>(packed(problem.logits, problem.classes) ? L * problem.classes : width)) {
    for (int64_t k = 0; p_.smoothing != 0 && k < p_.classes; ++k)
      smoothed_ += p_.class_weight<T>(k) * p_.smoothing / p_.classes;
  }

  void run(int64_t first, int n, Totals& totals) {
    if (packed(p_.logits, p_.classes)) {
      for (int i = 0; i < n; i += L) {
        load_rows(first + i, std::min(L, n - i));
        solve(tile_.get(), first + i, std::min(L, n - i), totals);
      }
      return;
    }
    Line column = p_.logits.column(first, 0);
    for (int64_t k = 0; k < p_.classes; ++k, column.offset += p_.logits.class_stride) {
      const T* z = column.read(0, n, scratch_.get());
      for_vectors<T>(
          n, [&](int i, int m) INLINE_LAMBDA { tile_[i / L * pitch_ + k] = load(z + i, m); });
    }
    for (int i = 0; i < n; i += L)
      solve(&tile_[i / L * pitch_], first + i, std::min(L, n - i), totals);
  }

 private:
  static constexpr int L = kLanes<T>;
  const Problem p_;
  T* const losses_;
  const int64_t pitch_;
  std::unique_ptr<Vec<T>[]> tile_;  // For each L rows, a vector for each class.
  std::unique_ptr<T[]> scratch_;
  double smoothed_ = 0;  // The share that smoothing spreads over the classes.

  INLINE void load_rows(int64_t first, int m) {
    const int classes = p_.classes;
    const T* z = p_.logits.row(first).read(0, m * classes, scratch_.get());
    for_vectors<T>(classes, [&](int k, int count) INLINE_LAMBDA {
      Vec<T> square[L];
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) square[i] = load(z + std::min(i, m - 1) * classes + k, count);
      transpose<T>(square);
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) tile_[k + i] = square[i];
    });
  }

  // The iteration of search.h in T's own precision, until no lane's count changes.
  INLINE Vec<T> rough_bound(const Vec<T>* z, Vec<T> peak) const {
    const int64_t classes = p_.classes;
    const T safety = 1 + (classes + 8) * std::numeric_limits<T>::epsilon();
    const T mass = mass_for_bounds<T>(p_.mass);
    Vec<T> bound = splat(-mass), before = splat(kInf<T>);
    for (;;) {
      Vec<T> sums[2] = {}, counts[2] = {};
      auto add = [&](int chain, Vec<T> x) INLINE_LAMBDA {
        sums[chain] = x > bound ? sums[chain] + x : sums[chain];
        counts[chain] = x > bound ? counts[chain] + 1 : counts[chain];
      };
      for (int64_t k = 1; k < classes; k += 2) add(0, z[k - 1] - peak), add(1, z[k] - peak);
      if (classes % 2) add(0, z[classes - 1] - peak);
      const Vec<T> count = counts[0] + counts[1];
      bound = vmax((sums[0] + sums[1] - mass) / count * safety, bound);
      if (!above(before, count)) return bound;
      before = count;
    }
  }

  INLINE void solve(const Vec<T>* z, int64_t first, int m, Totals& totals) {
    const int64_t classes = p_.classes;
    Vec<T> top = splat(-kInf<T>), other = top, nan{};
    for (int64_t k = 0; k < classes; ++k) {
      const Vec<T> next = vmax(z[k], other);
      other = top, top = next, nan = z[k] != z[k] ? z[k] : nan;
    }
    top = vmax(top, other);
    const Vec<T> peaks = top + nan + (top - top);  // NaN unless the row is finite.

    T peak[L], bound[L], cut[L], count[L], least[L];
    double sum[L], tau[L], gap[L] = {};
    store(peak, peaks), store(bound, rough_bound(z, peaks));
    for (int i = 0; i < L; ++i) tau[i] = bound[i];
    // Exact steps, until no lane has a logit between its cut and tau. One is usually enough.
    for (int unsettled = 1, round = 0; unsettled; ++round) {
      for (int i = 0; i < L; ++i)
        cut[i] = round ? std::max(cut[i], cut_at(peak[i], tau[i])) : cut_at(peak[i], tau[i]);
      const Vec<T> cuts = load(cut);
      Vec<T> counts{}, lowest = peaks;
      Vec<double> sums[2] = {}, offsets[2] = {};
      widen(peaks, [&](int part, Vec<double> x) INLINE_LAMBDA { offsets[part] = x; });
      for (int64_t k = 0; k < classes; ++k) {
        const Vec<T> kept = z[k] > cuts ? z[k] : peaks;
        counts = z[k] > cuts ? counts + 1 : counts, lowest = vmin(lowest, kept);
        widen(kept,
              [&](int part, Vec<double> x) INLINE_LAMBDA { sums[part] += x - offsets[part]; });
      }
      std::memcpy(sum, sums, sizeof sum), store(count, counts + (peaks - peaks)),
          store(least, lowest);
      unsettled = 0;
      for (int i = 0; i < L; ++i) {
        tau[i] = (sum[i] - p_.mass) / count[i];
        unsettled |= cut_at(peak[i], tau[i]) >= least[i];
      }
    }

    if (p_.smoothing != 0) {
      Vec<double> gaps[2] = {};
      for (int64_t k = 0; k < classes; ++k)
        if (const double share = p_.class_weight<T>(k) * p_.smoothing / classes; share != 0)
          widen(peaks - z[k],
                [&](int part, Vec<double> x) INLINE_LAMBDA { gaps[part] += share * x; });
      std::memcpy(gap, gaps, sizeof gap);
    }

    T share[L] = {}, loss[L] = {};
    double total = 0, divisor = 0;
    for (int i = 0; i < m; ++i) {
      if (p_.ignored(first + i)) continue;
      if (p_.out_of_range(first + i)) return totals.reject(first + i);
      const int64_t label = p_.labels[first + i];
      const double weight = p_.class_weight<T>(label), own = (1 - p_.smoothing) * weight;
      const double value = (own + smoothed_) * (p_.mass + tau[i]) + gap[i] +
                           (own != 0 ? own * (double(peak[i]) - z[label][i]) : 0);
      share[i] = own + smoothed_, loss[i] = value, total += value, divisor += weight;
    }
    totals.loss += total, totals.weight += divisor;
    std::copy_n(tau, L, bound);
    const std::pair<Field, const T*> fields[] = {
        {kPeak, peak}, {kTau, bound}, {kCut, cut}, {kCount, count}, {kShare, share}};
    for (const auto& [field, values] : fields) store(&p_.at<T>(field, first), load(values), m);
    if (losses_) store(losses_ + first, load(loss), m);
    for (int i = 0; p_.capacity && i < m; ++i) *p_.listed(first + i) = kUnlisted;
  }
};

template <class T>
void tile_backward(const Problem p, const Upstream upstream, const Tensor& gradient, int64_t first,
                   int n) {
  // The gradient is `inside` on the support and `outside` off it, less the target's shares.
  alignas(64) T inside[kMostTileRows], outside[kMostTileRows], scale[kMostTileRows],
      own[kMostTileRows], label[kMostTileRows];
  alignas(64) T scratch[2][kLanes<T> * kMostShort];
  const T *cut = &p.at<T>(kCut, first), *count = &p.at<T>(kCount, first),
          *share = &p.at<T>(kShare, first);
  for (int i = 0; i < n; ++i) {
    const bool kept = !p.ignored(first + i);
    // The labels may have been overwritten since the forward pass checked them.
    const int64_t y = p.out_of_range(first + i) ? 0 : p.labels[first + i];
    const double up = upstream.at<T>(first + i);
    scale[i] = kept ? up : 0, label[i] = y;
    own[i] = scale[i] * ((1 - p.smoothing) * p.class_weight<T>(y));
    inside[i] = kept ? up * share[i] / count[i] : 0;
    outside[i] = kept ? count[i] - count[i] : 0;
  }
  const int classes = p.classes;
  const T even = p.smoothing / classes;
  auto formula = [&](auto of_row, Vec<T> z, Vec<T> k, Vec<T> weight) INLINE_LAMBDA {
    Vec<T> g = z > of_row(cut) ? of_row(inside) : of_row(outside);
    g = k == of_row(label) ? g - of_row(own) : g;
    return even != 0 ? g - of_row(scale) * (even * weight) : g;
  };

  if (packed(p.logits, classes) && packed(gradient, classes)) {
    const Line logits = p.logits.row(first), line = gradient.row(first);
    const Vec<T> lanes = __builtin_convertvector(indices_from<T>(0), Vec<T>);
    const T* weight = static_cast<const T*>(p.weight);
    for_vectors<T>(n, [&](int begin, int rows) {
      const T* z = logits.read(begin * classes, rows * classes, scratch[0]);
      T* out = line.place(begin * classes, scratch[1]);
      for (int i = 0; i < rows; ++i) {
        auto of_row = [&](const T* per_row) INLINE_LAMBDA { return splat(per_row[begin + i]); };
        for_vectors<T>(classes, [&](int k, int m) INLINE_LAMBDA {
          const Vec<T> w = weight ? load(weight + k, m) : splat<T>(1);
          store(out + i * classes + k,
                formula(of_row, load(z + i * classes + k, m), lanes + T(k), w), m);
        });
      }
      line.write(begin * classes, rows * classes, out);
    });
    return;
  }
  Line logits = p.logits.column(first, 0), line = gradient.column(first, 0);
  for (int k = 0; k < classes;
       ++k, logits.offset += p.logits.class_stride, line.offset += gradient.class_stride) {
    const T* z = logits.read(0, n, scratch[0]);
    T* out = line.place(0, scratch[1]);
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      auto of_row = [&](const T* per_row) INLINE_LAMBDA { return load(per_row + i, m); };
      store(out + i, formula(of_row, load(z + i, m), splat<T>(k), splat(p.class_weight<T>(k))), m);
    });
    line.write(0, n, out);
  }
}

}  // namespace

bool suits_across_rows(const Problem& p) {
  const bool layout = p.classes <= 32 || packed(p.logits, p.classes) ||
                      (p.logits.inner_stride == 1 && p.classes <= 1 << 17);
  return p.uniform && p.labels && p.logits.inner >= 8 && layout;
}

Totals forward_across_rows(const Problem& problem, void* losses) {
  const Tiling tiling(problem);
  std::vector<Totals> totals(tiling.tasks);
  with_compute_type(problem.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(tiling.tasks, problem.threads, [&] {
      return [&, tiles = TileForward<T>(problem, tiling.width, static_cast<T*>(losses))](
                 int64_t task) mutable {
        Totals part;
        tiling.for_tiles(task, [&](int64_t first, int n) { tiles.run(first, n, part); });
        totals[task] = part;
      };
    });
  });
  return Totals::of(totals);
}

void backward_across_rows(const Problem& problem, const Upstream& upstream,
                          const Tensor& gradient) {
  const Tiling tiling(problem);
  with_compute_type(problem.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(tiling.tasks, problem.threads, [&] {
      return [&](int64_t task) {
        tiling.for_tiles(task, [&](int64_t first, int n) {
          tile_backward<T>(problem, upstream, gradient, first, n);
        });
      };
    });
  });
}
