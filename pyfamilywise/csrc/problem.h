// What the loss kernels are given. Python has checked every size and stride.
#pragma once

#include <vector>

#include "parallel.h"

// This mirrors _spec.py.
enum Field { kPeak, kTau, kCut, kCount, kShare };

constexpr uint32_t kUnlisted = ~0u;

struct Problem {
  bool exponential, uniform, target_aware;  // The loss's traits, which _spec.py defines.
  double mass;  // The threshold's: the temperature times the loss's own.
  int64_t rows, classes;
  Tensor logits;
  const int64_t*
      labels;  // Targets are labels or proportions. With neither, only the threshold is found.
  Tensor proportions;
  const void* weight;
  int64_t ignore_index;
  double smoothing;
  bool wide;          // Whether the compute type is double.
  void* state;        // (fields, rows), of the compute type.
  uint32_t* support;  // (rows, 1 + capacity): a count or kUnlisted, then the classes above the cut.
  int64_t capacity;
  int threads;

  bool spread_target() const { return proportions || smoothing != 0; }
  bool ignored(int64_t row) const { return labels && labels[row] == ignore_index; }
  bool out_of_range(int64_t row) const {
    return labels && uint64_t(labels[row]) >= uint64_t(classes);
  }
  uint32_t* listed(int64_t row) const { return support + row * (1 + capacity); }

  template <class T>
  T& at(Field field, int64_t row) const {
    return static_cast<T*>(state)[field * rows + row];
  }
  template <class T>
  T class_weight(int64_t k) const {
    return weight ? static_cast<const T*>(weight)[k] : 1;
  }

  // A block of each class's share of the target, after smoothing and class weights, but without a
  // label's own share. `y` is the block of proportions, if any, and may lie in `scratch`.
  template <class T>
  INLINE const T* shares(const T* y, int64_t begin, int n, T* scratch) const {
    if (!weight && smoothing == 0) return y;
    const T kept = 1 - smoothing, even = smoothing / classes;
    const T* w = weight ? static_cast<const T*>(weight) + begin : nullptr;
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> share = y ? load(y + i, m) * kept + even : splat(even);
      store(scratch + i, w ? share * load(w + i, m) : share, m);
    });
    return scratch;
  }
};

struct Totals {
  double loss = 0, weight = 0;
  int64_t invalid_row = -1;  // The first whose target is out of range.

  void reject(int64_t row) {
    if (invalid_row < 0) invalid_row = row;
  }
  static Totals of(const std::vector<Totals>& parts) {
    Totals all;
    for (const Totals& part : parts) {
      all.loss += part.loss;
      all.weight += part.weight;
      all.reject(part.invalid_row);
    }
    return all;
  }
};

// The gradient that reaches each row's loss: one number for all rows (step 0), or one for each.
struct Upstream {
  const void* values;
  int64_t step;
  double divisor;

  template <class T>
  double at(int64_t row) const {
    return static_cast<const T*>(values)[row * step] / divisor;
  }
};
