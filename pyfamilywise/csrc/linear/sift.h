// Passes each row the exact logits that exceed its bound, which rises as the classes go by.
//
// Where few do, integer products screen them, and only the classes that may pass are scored
// exactly, at once, while their weights are in the cache. Each panel takes the precision that was
// cheapest for the panels before, so the cost rises smoothly with the share that passes.
#pragma once

#include "entries.h"
#include "products.h"

namespace linear {

// Costs are in cycles for each logit, as measured with AVX-512. Only their ratios matter.
class PrecisionChoice {
 public:
  PrecisionChoice(int64_t features, Precision narrowest, bool amx)
      : narrowest_(narrowest),
        saving_(features / 64.0),
        bytes_(saving_ / (amx ? 12 : 2)),
        rescoring_((features / 8.0 + 24) * kLanes<float> / 16) {}

  Precision next() const { return next_; }

  // `passed` and `rescored` are shares of the last panel's logits.
  void record(Precision used, double passed, double rescored) {
    ++panels_;
    if (used == kInt8) {
      excess_ = (rescored + 1e-4) / (passed + 1e-4);
      measured_ = panels_;
    }
    // Bytes let through `excess_` times too many. That is measured again now and then.
    if (panels_ >= 2 * measured_) excess_ = std::min(excess_, 2.0);
    const double costs[] = {2 * saving_, saving_ + passed * rescoring_,
                            bytes_ + passed * excess_ * rescoring_};
    next_ = Precision(std::min_element(costs, costs + narrowest_ + 1) - costs);
  }

 private:
  const Precision narrowest_;
  const double saving_, bytes_, rescoring_;
  Precision next_ = kExact;
  double excess_ = 2;
  int64_t panels_ = 0, measured_ = 0;
};

// A Sieve has `open`, which turns false once it wants no more; `bound`, for logits before the cap,
// with NaN to let all pass; and admit(entries), which gets the capped logits that passed.
template <class T, class Sieve>
void sift(const Layer& layer, const int64_t* rows, int64_t count, Sieve* sieves, Work& work) {
  Products<T> products(layer, rows, count);
  PrecisionChoice choice(layer.features, products.narrowest_worthwhile(), products.has_amx());
  struct Counts {
    int open, passed, rescored;
  };
  std::vector<Counts> counts;

  for (int64_t first = 0; first < layer.classes; first += products.width) {
    const int n = std::min(products.width, layer.classes - first);
    const Precision precision = products.load_panel(first, n, choice.next());
    counts.resize(products.blocks());
    products.for_blocks([&](int64_t block, GrowingEntries<T>& passed) {
      const int tall = products.tall(), height = products.height(block);
      Sieve* const own = sieves + block * tall;
      Counts seen{};
      T bounds[kMostTall];
      for (int r = 0; r < tall; ++r) {
        const bool open = r < height && own[r].open;
        bounds[r] = open ? own[r].bound : 0, seen.open += open;
      }
      passed.size = 0, passed.reserve(n + 32);
      T* const values = passed.values;
      uint32_t* const classes = passed.classes;
      alignas(64) Logits<T> logits[kTall];
      uint64_t bits[kMostTall][kMostPanel / 64];
      if (seen.open)
        precision == kExact ? products.logits(block, logits) : products.screen(block, bounds, bits);

      for (int r = 0; r < height; ++r) {
        if (!own[r].open) continue;
        if (precision == kExact) {
          int size = 0;
          for_vectors<T>(n, [&](int j, int m) INLINE_LAMBDA {
            const Vec<T> z = load(logits[r] + j);
            size += pack(values + size, classes + size, z, indices_from<T>(first + j),
                         above(z, splat(bounds[r])) & ((1u << m) - 1));
          });
          passed.size = size;
        } else if ((passed.size = classes_of_bits(bits[r], n, first, classes))) {
          seen.rescored += passed.size;
          score(layer, rows[block * tall + r], classes, passed.size, values);
          passed.keep_above(bounds[r]);
        }
        if (!passed.size) continue;
        cap(layer, values, passed.size);
        own[r].admit(passed);
        seen.passed += passed.size;
      }
      counts[block] = seen;
    });

    double logits = 0, passed = 0, rescored = 0;
    for (const Counts& seen : counts)
      logits += double(seen.open) * n, passed += seen.passed, rescored += seen.rescored;
    if (logits == 0) return;
    work.products[precision] += logits, work.rescored += rescored;
    choice.record(precision, passed / logits, rescored / logits);
  }
}

}  // namespace linear
