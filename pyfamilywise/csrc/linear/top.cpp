// Prediction retrieves each row's k largest logits.
#include "labelled.h"
#include "sift.h"

namespace linear {
namespace {

template <class T>
class TopSieve {
 public:
  static constexpr bool open = true;
  T bound = kNaN<T>;

  TopSieve(const Labels& excluded, int64_t row, int64_t k)
      : next_(excluded.of(row)), end_(excluded.of(row + 1)), k_(k) {}

  void admit(Entries<T>& passed) {
    if (next_ != end_) drop_excluded(passed);
    if (passed.size > 4 * k_) thin_out(passed);
    for (int i = 0; i < passed.size; ++i) kept_.push_back({passed.values[i], passed.classes[i]});
    if (int64_t(kept_.size()) <= k_ + k_ / 2) return;
    std::nth_element(kept_.begin(), kept_.begin() + k_ - 1, kept_.end());
    kept_.resize(k_);
    const T least = kept_.back().logit;
    bound = least != least ? kInf<T> : least;  // A tie goes to the earlier class.
  }

  void finish(T* values, int64_t* indices) {
    kept_.resize(std::max<int64_t>(kept_.size(), k_));
    std::sort(kept_.begin(), kept_.end());
    for (int64_t i = 0; i < k_; ++i) values[i] = kept_[i].logit, indices[i] = kept_[i].index;
  }

 private:
  struct Candidate {
    T logit;
    uint32_t index;

    // Whether this ranks higher. NaN ranks highest, as in torch.topk.
    bool operator<(const Candidate& other) const {
      if (logit > other.logit || logit < other.logit) return logit > other.logit;
      const bool nan = logit != logit, other_nan = other.logit != other.logit;
      return nan != other_nan ? nan : index < other.index;
    }
  };
  const int64_t *next_, *end_;
  int64_t k_;
  std::vector<Candidate> kept_;

  void drop_excluded(Entries<T>& passed) {
    int kept = 0;
    for (int i = 0; i < passed.size; ++i) {
      while (next_ != end_ && *next_ < passed.classes[i]) ++next_;
      passed.values[kept] = passed.values[i], passed.classes[kept] = passed.classes[i];
      kept += next_ == end_ || *next_ != passed.classes[i];
    }
    passed.size = kept;
  }

  // Cuts a crowd down with vectors. Among k or more groups, the least maximum is at most the k-th.
  void thin_out(Entries<T>& passed) const {
    const int stride = round_up(k_, kLanes<T>);
    if (passed.size < 2 * stride) return;
    Vec<T> least = splat(kInf<T>);
    for (int first = 0; first < stride; first += kLanes<T>) {
      Vec<T> top = splat(-kInf<T>);
      for (int i = first; i + kLanes<T> <= passed.size; i += stride)
        top = vmax(load(passed.values + i), top);
      least = vmin(least, top);
    }
    const T safe = lane_min(least);
    if (safe > -kInf<T>) passed.keep_above(std::nextafter(safe, -kInf<T>));
  }
};

template <class T>
Work tops(const Layer& layer, const Labels& excluded, int64_t k, T* values, int64_t* indices) {
  const int64_t group = group_size(layer.rows);
  Work work;
  for (int64_t first = 0; first < layer.rows; first += group) {
    std::vector<int64_t> rows;
    std::vector<TopSieve<T>> sieves;
    for (int64_t row = first; row < std::min(layer.rows, first + group); ++row)
      rows.push_back(row), sieves.emplace_back(excluded, row, k);
    sift<T>(layer, rows.data(), rows.size(), sieves.data(), work);
    for_rows<T>(layer, rows.size(), 16 * k, [&](int64_t i, auto&) {
      sieves[i].finish(values + rows[i] * k, indices + rows[i] * k);
    });
  }
  return work;
}

}  // namespace

Work retrieve_top(const Layer& layer, const Labels& excluded, int64_t k, void* values,
                  int64_t* indices) {
  return layer.wide ? tops(layer, excluded, k, static_cast<double*>(values), indices)
                    : tops(layer, excluded, k, static_cast<float*>(values), indices);
}

}  // namespace linear
