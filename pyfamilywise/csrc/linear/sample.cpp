// Cross entropy retrieves each row's likely classes, and a sample of the others.
//
// A weight is exp(logit - base), where the base is a logit near the row's top. Each panel is
// thinned against the sum so far, which only grows, so a class that ends up likely is never drawn.
// Those classes are then scored exactly. The others' weights come from products of 16-bit numbers.
// No draw enters the loss.
#include "../search.h"
#include "labelled.h"
#include "products.h"
#include "thinning.h"

namespace linear {
namespace {

// The typical error that an estimated logit may have: bfloat16's spacing between 8 and 16.
constexpr float kTolerance = 0.0625;
// A class is likely from this share of 1 / samples, which leaves room for four such errors.
constexpr float kMargin = 0.75;

// Within 3e-6 of exp(x) for x up to 60, and huge above that.
template <class V>
INLINE V quick_exp(V x) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat<Element<V>>) {
    const V t = x * float(M_LOG2E), f = _mm512_maskz_reduce_ps(0xffff, t, _MM_FROUND_TO_NEG_INF);
    const V power =
        (((0.0135341679f * f + 0.0520114657f) * f + 0.24144275f) * f + 0.693003837f) * f +
        1.00000259f;
    return _mm512_maskz_scalef_ps(above(t, splat(-120.f)), power, t);
  }
#endif
  return vexp(vmin(splat<Element<V>>(60), x));
}

template <class T>
class Sampler {
 public:
  Sampler(int64_t samples, uint64_t seed, int64_t row) : samples_(samples), offsets_(seed, row) {}

  // Takes a panel's capped logits.
  void take(const T* z, int n, uint32_t first, GrowingEntries<T>& scratch) {
    if (!(base_ < kInf<T>)) return;
    alignas(64) T weights[kMostPanel];
    Vec<T> lanes{};
    T top = base_ > -kInf<T> ? weigh(z, n, weights, lanes) : kInf<T>;
    if (!(top < 64)) {
      rebase(max_or_nan(base_, peak_of(z, n)));
      if (!std::isfinite(base_)) return;
      top = weigh(z, n, weights, lanes);
    }
    total_ += lane_sum(lanes);
    if (whole_) {
      int64_t size = kept_.size;
      for_vectors<T>(n, [&](int i, int) INLINE_LAMBDA {
        size += count_bits(above(load(weights + i), Vec<T>{}));
      });
      whole_ = size <= samples_;
    }

    const T least = least_likely();
    auto classes_at = [first](int i) INLINE_LAMBDA { return indices_from<T>(first + i); };
    scratch.size = 0, scratch.reserve(n);
    if (top < least)
      thin<false>(weights, n, classes_at, lanes, least, step(), offsets_, scratch);
    else
      thin<true>(weights, n, classes_at, light_sums(weights, n, least), least, step(), offsets_,
                 scratch);
    kept_.append(scratch);
    if (kept_.size > 3 * samples_) thin_kept(least, step(), scratch);
  }

  // Returns the number of classes that it scored exactly.
  int finish(const Layer& layer, const Labels& labels, int64_t row, const Retrieved& out,
             GrowingEntries<T>& scratch) {
    if (!std::isfinite(base_)) return store_not_finite<T>(layer, labels, row, out), 0;
    const T least = least_likely();
    const Entries<T> kept = kept_;
    auto is_likely = [&](int i) { return (kept.classes[i] < kDrawn) & (kept.values[i] >= least); };
    GrowingEntries<T>& likely = scratch;
    likely.size = 0, likely.reserve(kept.size);
    double tail = total_;
    int scored = 0;
    for (int i = 0; i < kept.size; ++i)
      if (is_likely(i)) likely.classes[scored++] = kept.classes[i], tail -= kept.values[i];
    likely.size = scored;
    score(layer, row, likely.classes, scored, likely.values), cap(layer, likely.values, scored);

    // The others' share is a difference, so a trace of it may be rounding alone.
    if (whole_ || tail < total_ * std::numeric_limits<T>::epsilon()) tail = 0;
    const T peak = scored ? peak_of(likely.values, scored) : base_;
    const double shift =
        std::exp(std::min(double(base_) - peak, 30.0));  // Huge logits round coarsely.
    double total = tail * shift;
    for_vectors<T>(scored, [&](int i, int m) INLINE_LAMBDA {
      total += lane_sum(vexp(load(likely.values + i, m, -kInf<T>) - peak));
    });
    store_losses(layer, labels, row, peak, std::log(total), likely, out);
    if (!out.lists.shares) return scored;

    for_vectors<T>(scored, [&](int i, int m) INLINE_LAMBDA {
      store(likely.values + i, vexp(load(likely.values + i, m, peak) - peak) / T(total), m);
    });
    const T factor = shift / total;
    for (int i = 0, j = 0; i < kept.size; ++i)
      kept.values[i] = is_likely(i) ? likely.values[j++] : kept.values[i] * factor;
    const T even = T(1) / samples_;
    thin_kept(kept.size > samples_ ? even : 0, even, scratch);
    const int size = out.lists.sizes[row] = std::min<int64_t>(kept_.size, out.lists.width);
    std::copy_n(kept_.values, size, static_cast<T*>(out.lists.shares) + row * out.lists.width);
    for (int i = 0; i < size; ++i) out.lists.of(row)[i] = kept_.classes[i] & ~kDrawn;
    return scored;
  }

 private:
  int64_t samples_;
  Offsets offsets_;
  T base_ = -kInf<T>;  // NaN or +inf once the row is known not to be finite.
  double total_ = 0;
  bool whole_ = true;  // A list no longer than `samples` is not thinned.
  GrowingEntries<T> kept_;

  T step() const { return total_ / samples_; }
  T least_likely() const { return whole_ ? 0 : kMargin * step(); }

  // Fills `weights`, and `lanes` with each lane's sum of them. Returns the largest, or NaN.
  INLINE T weigh(const T* z, int n, T* weights, Vec<T>& lanes) const {
    const T base = base_;
    Vec<T> sum{}, top{};
    for_vectors<T>(n, [&](int i, int) INLINE_LAMBDA {
      const Vec<T> weight = quick_exp(load(z + i) - base);
      store(weights + i, weight), sum += weight, top = vmax(top, weight);
    });
    lanes = sum;
    return above(sum, splat(kInf<T>)) ? kNaN<T> : lane_max(top);
  }

  void rebase(T base) {
    const T factor = total_ ? vexp(splat(base_ - base))[0] : 0;
    for (int i = 0; i < kept_.size; ++i) kept_.values[i] *= factor;
    total_ *= factor, base_ = base;
  }

  void thin_kept(T least, T step, GrowingEntries<T>& scratch) {
    scratch.size = 0, scratch.reserve(kept_.size);
    const Entries<T> from = kept_;
    auto classes_at = [from](int i) INLINE_LAMBDA { return from.classes_at(i); };
    thin<true>(from.values, from.size, classes_at, light_sums(from.values, from.size, least), least,
               step, offsets_, scratch);
    kept_.size = 0, kept_.append(scratch);
  }
};

template <class T>
void sample_rows(const Layer& layer, const Labels& labels, const int64_t* rows, int64_t count,
                 int64_t samples, uint64_t seed, const Retrieved& out, Work& work) {
  std::vector<Sampler<T>> samplers;
  for (int64_t i = 0; i < count; ++i) samplers.emplace_back(samples, seed, rows[i]);
  Products<T> products(layer, rows, count);
  // Not bytes: a row's rounding error is shared by its classes, and would move the loss by as much
  // as bfloat16 does.
  const bool rounds = samples < layer.classes && products.narrowest_worthwhile() != kExact;
  Precision wanted = !rounds ? kExact : products.has_amx() ? kBfloat16 : kInt16;

  for (int64_t first = 0; first < layer.classes; first += products.width) {
    const int n = std::min(products.width, layer.classes - first);
    const Precision used = products.load_panel(first, n, wanted, kTolerance);
    work.products[used] += count * n;
    if (used == kInt16) wanted = used;
    products.for_blocks([&](int64_t block, GrowingEntries<T>& scratch) {
      alignas(64) Logits<T> logits[kMostTall];
      products.logits(block, logits);
      for (int r = 0; r < products.height(block); ++r) {
        cap(layer, logits[r], n);
        samplers[block * products.tall() + r].take(logits[r], n, first, scratch);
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
