// The familywise loss with one row to a lane. It serves rows too short to fill vectors, and
// layouts such as (N, K, H, W), in which neighbours in memory belong to different rows.
#include "kernels.h"
#include "search.h"

namespace {

constexpr int kMostTileRows = 128;

// Runs of rows that share their outer index.
struct Tiling {
  int64_t inner, width, per_outer, tiles, per_task, tasks;

  explicit Tiling(const Problem& p) : inner(p.logits.inner) {
    width = std::clamp<int64_t>((1 << 16) / p.classes / 16 * 16, 16, kMostTileRows);
    per_outer = ceil_div(inner, width);
    tiles = p.rows / inner * per_outer;
    per_task = ceil_div(1 << 13, std::min(width, inner) * (p.classes + 16));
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

template <class T>
double smoothed_weight(const Problem& p) {
  double sum = 0;
  for (int64_t k = 0; p.smoothing != 0 && k < p.classes; ++k) sum += p.class_weight<T>(k);
  return sum * p.smoothing / p.classes;
}

template <class T>
class TileForward {
 public:
  TileForward(const Problem& problem, int64_t width, T* losses)
      : p_(problem), width_(width), losses_(losses), smoothed_(smoothed_weight<T>(problem)),
        tile_(allocate<T>(problem.classes * width)), live_(allocate<Vec<double>>(problem.classes)) {}

  void run(int64_t first, int n, Totals& totals) {
    for (int64_t k = 0; k < p_.classes; ++k) p_.logits.column(first, k).copy(0, n, &tile_[k * width_]);
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      Vec<T> top = splat(-kInf<T>), nan{};
      for (int64_t k = 0; k < p_.classes; ++k) {
        const Vec<T> x = load(&tile_[k * width_ + i], m);
        top = vmax(x, top), nan = x != x ? x : nan;
      }
      store(peak_ + i, top + nan + (top - top));  // NaN unless the row is finite.
    });
    for (int i = 0; i < n; i += kLanes<double>) solve(i, std::min(kLanes<double>, n - i));

    for (int i = 0; i < n; ++i) {
      const int64_t row = first + i, label = p_.labels[row];
      double loss = 0, share = 0;
      if (!p_.ignored(row)) {
        if (p_.out_of_range(row)) return totals.reject(row);
        const double weight = p_.class_weight<T>(label), own = (1 - p_.smoothing) * weight;
        loss = (own + smoothed_) * (1 + tau_[i]) + gap_[i];
        if (own != 0) loss += own * (double(peak_[i]) - tile_[label * width_ + i]);
        totals.weight += weight;
        share = own + smoothed_;
      }
      p_.at<T>(kShare, row) = share;
      totals.loss += loss;
      if (losses_) losses_[row] = loss;
    }
    std::copy_n(peak_, n, &p_.at<T>(kPeak, first));
    std::copy_n(tau_, n, &p_.at<T>(kTau, first));
    std::copy_n(count_, n, &p_.at<T>(kCount, first));
    std::transform(peak_, peak_ + n, bound_, &p_.at<T>(kCut, first), cut_at<T>);
    for (int i = 0; p_.capacity && i < n; ++i) *p_.listed(first + i) = kUnlisted;
  }

 private:
  using Wide = Vec<double>;
  const Problem& p_;
  const int64_t width_;
  T* const losses_;
  const double smoothed_;
  std::unique_ptr<T[]> tile_;
  std::unique_ptr<Wide[]> live_;  // The classes that some lane still has above its bound.
  T peak_[kMostTileRows];
  double tau_[kMostTileRows], bound_[kMostTileRows], count_[kMostTileRows], gap_[kMostTileRows];

  INLINE static Wide load_wide(const T* from, int m) {
    Wide wide;
    widen(load(from, m), [&](int part, Wide x) INLINE_LAMBDA { wide = part == 0 ? x : wide; });
    return wide;
  }

  INLINE void solve(int i, int m) {
    const Wide peak = load_wide(peak_ + i, m), zero{}, one = splat(1.0);
    Wide bound = -one, gap{}, count{}, tau{};
    Wide* const live = live_.get();
    int64_t size = 0;
    for (int64_t k = 0; k < p_.classes; ++k) {
      const Wide x = load_wide(&tile_[k * width_ + i], m) - peak;
      if (p_.smoothing != 0 && p_.class_weight<T>(k) != 0) gap -= x * double(p_.class_weight<T>(k));
      live[size] = x;
      size += above(x, bound) != 0;
    }
    // The iteration of search.h. It is done when no lane has a logit between its bound and tau.
    for (;;) {
      Wide sum{}, least = one;
      count = zero;
      for (int64_t k = 0; k < size; ++k) {
        const Wide x = live[k];
        sum += x > bound ? x : zero, count += x > bound ? one : zero;
        least = x > bound ? vmin(least, x) : least;
      }
      tau = (sum - 1) / count;
      const Wide unsettled = least <= tau ? one : zero;
      if (!above(unsettled, zero)) break;
      bound = least <= tau ? tau : bound;
    }
    const Wide nan_if_bad = peak - peak;
    store(tau_ + i, tau + nan_if_bad), store(count_ + i, count + nan_if_bad);
    store(bound_ + i, bound), store(gap_ + i, gap * (p_.smoothing / p_.classes));
  }
};

template <class T>
void tile_backward(const Problem& p, const Upstream& upstream, const Tensor& gradient, int64_t first, int n) {
  using Bits = std::conditional_t<kIsFloat<T>, int32_t, int64_t>;
  alignas(64) T level[kMostTileRows], elsewhere[kMostTileRows], scale[kMostTileRows], own[kMostTileRows];
  alignas(64) T scratch[2][kMostTileRows];
  alignas(64) Bits label[kMostTileRows];
  const T *cut = &p.at<T>(kCut, first), *count = &p.at<T>(kCount, first);
  for (int i = 0; i < n; ++i) {
    const bool kept = !p.ignored(first + i);
    label[i] = kept ? p.labels[first + i] : 0;
    const double up = upstream.at<T>(first + i), share = (1 - p.smoothing) * p.class_weight<T>(label[i]);
    scale[i] = kept ? up : 0;
    own[i] = scale[i] * share;
    level[i] = kept ? up * p.at<T>(kShare, first + i) / count[i] : 0;
    elsewhere[i] = kept ? count[i] - count[i] : 0;
  }
  for (int64_t k = 0; k < p.classes; ++k) {
    const Line column = gradient.column(first, k);
    const T* __restrict z = p.logits.column(first, k).read(0, n, scratch[0]);
    T* __restrict out = column.place(0, scratch[1]);
    const T even = p.smoothing / p.classes * p.class_weight<T>(k);
    for (int i = 0; i < n; ++i) {
      const T inside = level[i], outside = elsewhere[i], target = own[i];
      out[i] = (z[i] > cut[i] ? inside : outside) - (label[i] == Bits(k) ? target : 0) - scale[i] * even;
    }
    column.write(0, n, out);
  }
}

}  // namespace

bool suits_across_rows(const Problem& p) {
  const bool layout = p.classes <= 32 || (p.logits.inner_stride == 1 && p.classes <= 1 << 17);
  return p.kind == Kind::kFamilywise && p.labels && p.logits.inner >= 8 && layout;
}

Totals forward_across_rows(const Problem& problem, void* losses) {
  const Tiling tiling(problem);
  std::vector<Totals> totals(tiling.tasks);
  with_compute_type(problem.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(tiling.tasks, problem.threads, [&] {
      return [&, tiles = TileForward<T>(problem, tiling.width, static_cast<T*>(losses))](int64_t task) mutable {
        Totals part;
        tiling.for_tiles(task, [&](int64_t first, int n) { tiles.run(first, n, part); });
        totals[task] = part;
      };
    });
  });
  return Totals::of(totals);
}

void backward_across_rows(const Problem& problem, const Upstream& upstream, const Tensor& gradient) {
  const Tiling tiling(problem);
  with_compute_type(problem.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(tiling.tasks, problem.threads, [&] {
      return [&](int64_t task) {
        tiling.for_tiles(task, [&](int64_t first, int n) { tile_backward<T>(problem, upstream, gradient, first, n); });
      };
    });
  });
}
