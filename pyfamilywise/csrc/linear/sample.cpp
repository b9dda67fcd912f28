// Cross entropy retrieves each row's likely classes, and a sample of the others.
//
// A weight is exp(logit - peak). Each panel is thinned against the sum so far, which only grows, so
// a class that ends with a probability of 1 / samples or more is never drawn. Those classes are
// then scored exactly. The others' sum comes from 16-bit products, and no draw enters the loss.
#include "../search.h"
#include "labelled.h"
#include "products.h"
#include "thinning.h"

namespace linear {
namespace {

// Past this typical error in a logit, the products are exact instead.
constexpr float kTolerance = 0.125;

template <class T>
class Sampler {
 public:
  Sampler(int64_t samples, uint64_t seed, int64_t row) : samples_(samples), offsets_(seed, row) {}

  // Takes a panel's capped logits, and overwrites them.
  void take(T* z, int n, uint32_t first, GrowingEntries<T>& scratch) {
    const T peak = max_or_nan(peak_, peak_of(z, n));
    if (peak > peak_ && kept_.size) {
      const T factor = vexp(splat(peak_ - peak))[0];
      for (int i = 0; i < kept_.size; ++i) kept_.values[i] *= factor;
      total_ *= factor;
    }
    if (!std::isfinite(peak_ = peak)) return;
    Vec<T> sum{};
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> weight = vexp(load(z + i, m, -kInf<T>) - peak);
      store(z + i, weight), sum += weight;
    });
    total_ += lane_sum(sum);

    if (whole_) {
      int64_t size = kept_.size;
      for_vectors<T>(
          n, [&](int i, int) INLINE_LAMBDA { size += count_bits(above(load(z + i), Vec<T>{})); });
      whole_ = size <= samples_;
    }
    scratch.size = 0, scratch.reserve(n);
    auto classes_at = [first](int i) INLINE_LAMBDA { return indices_from<T>(first + i); };
    thin(z, n, classes_at, whole_ ? 0 : cut(), offsets_, scratch);
    kept_.append(scratch);
    if (kept_.size > 2 * samples_) thin_kept(cut(), scratch);
  }

  // Returns the number of classes that it scored exactly.
  int finish(const Layer& layer, const Labels& labels, int64_t row, const Retrieved& out,
             GrowingEntries<T>& scratch) {
    if (!std::isfinite(peak_)) return store_not_finite<T>(layer, labels, row, out), 0;
    GrowingEntries<T>& likely = scratch;
    likely.size = 0, likely.reserve(kept_.size);
    const T least = cut();
    auto is_likely = [&](int i) {
      return (kept_.classes[i] < kDrawn) & (kept_.values[i] >= least);
    };
    double tail = total_, listed_tail = 0;
    for (int i = 0; i < kept_.size; ++i) {
      if (is_likely(i))
        likely.classes[likely.size++] = kept_.classes[i], tail -= kept_.values[i];
      else
        listed_tail += kept_.values[i];
    }
    const int scored = likely.size;
    score(layer, row, likely.classes, scored, likely.values), cap(layer, likely.values, scored);
    // Less than this is the rounding of the total.
    if (tail < total_ * std::numeric_limits<T>::epsilon()) tail = 0;
    const T peak = scored ? peak_of(likely.values, scored) : peak_;
    const double shift = std::exp(double(peak_) - peak);
    double total = tail ? tail * shift : 0;
    for (int i = 0; i < scored; ++i) total += std::exp(double(likely.values[i]) - peak);
    store_losses(layer, labels, row, peak, std::log(total), likely, out);
    if (!out.lists.shares) return scored;

    const T light = listed_tail > 0 && tail ? tail * shift / listed_tail / total : 0;
    for (int i = 0, j = 0; i < kept_.size; ++i)
      kept_.values[i] = is_likely(i) ? std::exp(double(likely.values[j++]) - peak) / total
                                     : kept_.values[i] * light;
    thin_kept(kept_.size > samples_ ? T(1) / samples_ : 0, scratch);
    const int size = out.lists.sizes[row] = std::min<int64_t>(kept_.size, out.lists.width);
    std::copy_n(kept_.values, size, static_cast<T*>(out.lists.shares) + row * out.lists.width);
    for (int i = 0; i < size; ++i) out.lists.of(row)[i] = kept_.classes[i] & ~kDrawn;
    return scored;
  }

 private:
  int64_t samples_;
  Offsets offsets_;
  T peak_ = -kInf<T>;
  double total_ = 0;
  bool whole_ = true;  // A list no longer than `samples` is not thinned.
  GrowingEntries<T> kept_;

  T cut() const { return total_ / samples_; }

  void thin_kept(T cut, GrowingEntries<T>& scratch) {
    scratch.size = 0, scratch.reserve(kept_.size);
    const Entries<T> from = kept_;
    auto classes_at = [from](int i) INLINE_LAMBDA { return from.classes_at(i); };
    thin(from.values, from.size, classes_at, cut, offsets_, scratch);
    kept_.size = 0, kept_.append(scratch);
  }
};

template <class T>
void sample_rows(const Layer& layer, const Labels& labels, const int64_t* rows, int64_t count,
                 int64_t samples, uint64_t seed, const Retrieved& out, Work& work) {
  std::vector<Sampler<T>> samplers;
  for (int64_t i = 0; i < count; ++i) samplers.emplace_back(samples, seed, rows[i]);
  Products<T> products(layer, rows, count);
  const Precision wanted =
      samples < layer.classes ? std::min(products.narrowest_worthwhile(), kInt16) : kExact;

  for (int64_t first = 0; first < layer.classes; first += products.width) {
    const int n = std::min(products.width, layer.classes - first);
    work.products[products.load_panel(first, n, wanted, kTolerance)] += count * n;
    products.for_blocks([&](int64_t block, GrowingEntries<T>& scratch) {
      alignas(64) T logits[kTall][kMostPanel];
      products.logits(block, logits);
      for (int r = 0; r < products.height(block); ++r) {
        cap(layer, logits[r], n);
        samplers[block * kTall + r].take(logits[r], n, first, scratch);
      }
    });
  }
  std::vector<int> scored(count);
  for_rows<T>(layer, count, samples + layer.features, [&](int64_t i, GrowingEntries<T>& scratch) {
    scored[i] = samplers[i].finish(layer, labels, rows[i], out, scratch);
  });
  for (int n : scored) work.rescored += n;
}

template <class T>
Work samples_of(const Layer& layer, const Labels& labels, int64_t samples, uint64_t seed,
                const Retrieved& out) {
  Work work;
  const std::vector<int64_t> rows = labelled_rows<T>(layer, labels, out);
  const int64_t count = rows.size(), group = group_size(count);
  for (int64_t first = 0; first < count; first += group)
    sample_rows<T>(layer, labels, &rows[first], std::min(group, count - first), samples, seed, out,
                   work);
  return work;
}

}  // namespace

Work retrieve_sample(const Layer& layer, const Labels& labels, int64_t samples, uint64_t seed,
                     const Retrieved& out) {
  return layer.wide ? samples_of<double>(layer, labels, samples, seed, out)
                    : samples_of<float>(layer, labels, samples, seed, out);
}

}  // namespace linear
