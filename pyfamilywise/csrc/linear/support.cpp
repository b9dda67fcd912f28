// The familywise loss retrieves each row's support. ../search.h explains the bound.
#include "../search.h"
#include "labelled.h"
#include "sift.h"

namespace linear {
namespace {

template <class T>
class SupportSieve {
 public:
  bool open, overflowed;
  T bound;

  void reset(const Layer& layer, double mass, int64_t capacity) {
    layer_ = &layer, mass_ = mass, safe_mass_ = mass_for_bounds<T>(mass), capacity_ = capacity;
    open = true, overflowed = false;
    bound = peak_ = lower_ = -kInf<T>;
    kept_.size = limit_ = 0;
  }

  void admit(Entries<T>& passed) {
    peak_ = max_or_nan(peak_, peak_of(passed.values, passed.size));
    if (!(open = peak_ < kInf<T>)) return;
    if (passed.size > 2 * kept_.size) prune(passed);
    kept_.append(passed);
    if (kept_.size <= limit_) return;
    prune(kept_);
    limit_ = kept_.size + int64_t(kept_.size) / 4 + 1;
    bound = before_cap(*layer_, lower_);
    if (kept_.size > capacity_) open = false, overflowed = true, kept_ = {};
  }

  void finish(const Labels& labels, int64_t row, const Retrieved& out) {
    if (!std::isfinite(peak_)) return store_not_finite<T>(*layer_, labels, row, out);
    prune(kept_);
    double tau = 0;
    for (int before = -1; kept_.size != before;) {
      const Tally tally = Tally::of(kept_.values, before = kept_.size, peak_, -kInf<T>);
      tau = (tally.sum - mass_) / tally.count;
      if (tally.least <= tau) kept_.keep_above(cut_at(peak_, tau));
    }
    store_losses(*layer_, labels, row, peak_, mass_ + tau, kept_, out);

    out.lists.sizes[row] = kept_.size;
    uint32_t* const slot = out.lists.of(row);
    if (!out.lists.as_bits(row)) return void(std::copy_n(kept_.classes, kept_.size, slot));
    std::fill_n(slot, out.lists.width, 0);
    uint32_t word = 0, at = 0;
    for (int i = 0; i < kept_.size; ++i) {
      const uint32_t k = kept_.classes[i];
      word = (word & -uint32_t(k / 32 == at)) | 1u << k % 32;
      slot[at = k / 32] = word;
    }
  }

 private:
  const Layer* layer_;
  double mass_;
  T safe_mass_, peak_, lower_;  // lower_ is at most tau.
  int64_t capacity_, limit_;
  GrowingEntries<T> kept_;

  // Raises the bound by Newton's method on some of the row, and drops what lies below it.
  void prune(Entries<T>& some) {
    lower_ = std::max(lower_, cut_at(peak_, -mass_));
    for (T before = kInf<T>;;) {
      const Rough<T> rough(some.values, some.size, peak_, lower_);
      if (rough.count == 0) break;
      lower_ = std::max(lower_, cut_at(peak_, rough.bound(safe_mass_)));
      if (rough.count >= std::min<T>(before, some.size) * T(0.875)) break;
      before = rough.count;
    }
    some.keep_above(lower_);
  }
};

// The lists of a pass hold about this many entries at most, and an eighth of all the logits.
constexpr int64_t kMostEntries = 1 << 24, kLeastEntries = 1 << 18;

template <class T>
Work supports(const Layer& layer, const Labels& labels, double mass, const Retrieved& out) {
  Work work;
  // Takes `group` rows at a time. Returns those whose list grew past `capacity`.
  auto pass = [&](const std::vector<int64_t>& rows, int64_t group, int64_t capacity) {
    std::vector<int64_t> overflowed;
    std::vector<SupportSieve<T>> sieves(std::min<int64_t>(group, rows.size()));
    for (size_t first = 0; first < rows.size(); first += group) {
      const int64_t count = std::min<int64_t>(group, rows.size() - first);
      for (SupportSieve<T>& sieve : sieves) sieve.reset(layer, mass, capacity);
      sift<T>(layer, &rows[first], count, sieves.data(), work);
      for_rows<T>(layer, count, layer.classes / 16 + layer.features, [&](int64_t i, auto&) {
        if (!sieves[i].overflowed) sieves[i].finish(labels, rows[first + i], out);
      });
      for (int64_t i = 0; i < count; ++i)
        if (sieves[i].overflowed) overflowed.push_back(rows[first + i]);
    }
    return overflowed;
  };

  const std::vector<int64_t> rows = labelled_rows<T>(layer, labels, out);
  const int64_t group = group_size(rows.size());
  const int64_t entries = std::clamp(group * layer.classes / 8, kLeastEntries, kMostEntries);
  const std::vector<int64_t> long_rows = pass(rows, group, entries / group);
  work.repeated = long_rows.size();
  pass(long_rows, round_up(entries / layer.classes + 1, 2 * kTall), layer.classes);
  return work;
}

}  // namespace

Work retrieve_support(const Layer& layer, const Labels& labels, double mass, const Retrieved& out) {
  return layer.wide ? supports<double>(layer, labels, mass, out)
                    : supports<float>(layer, labels, mass, out);
}

}  // namespace linear
