// What the fused output layer's kernels are given. Python has checked every size and stride.
// Each T is the compute type, float or double.
#pragma once

#include <vector>

#include "../parallel.h"

namespace linear {

struct Layer {
  int64_t rows, features, classes;
  const void* input;  // (rows, features) of T.
  Tensor weight;      // A row for each class, with its features side by side.
  const void* bias;   // (classes) of T, or null.
  double softcap;     // 0 for none.
  bool wide;          // Whether T is double. The weight is then double too.
  int threads;
  bool amx;  // Whether the processor has matrix registers, and this process may use them.

  template <class T>
  const T* row(int64_t i) const {
    return static_cast<const T*>(input) + i * features;
  }
  template <class T>
  T bias_of(int64_t k) const {
    return bias ? static_cast<const T*>(bias)[k] : 0;
  }
  // Calls body(address of the weight), with the address in the weight's own type.
  template <class T, class Body>
  INLINE void with_weight(Body body) const {
    if constexpr (!kIsFloat<T>)
      body(static_cast<const double*>(weight.base));
    else if (weight.dtype == Dtype::kBfloat16)
      body(static_cast<const Bfloat16*>(weight.base));
    else if (weight.dtype == Dtype::kFloat16)
      body(static_cast<const Float16*>(weight.base));
    else
      body(static_cast<const float*>(weight.base));
  }
};

// (rows, width) classes. Those equal to `padding` stand for none.
struct Labels {
  const int64_t* classes;
  int64_t width, padding;

  const int64_t* of(int64_t row) const { return classes + row * width; }
  bool any(int64_t row) const {
    return std::any_of(of(row), of(row + 1), [&](int64_t k) { return k != padding; });
  }
};

// Each row's retrieved classes, as `Lists` in _linear/records.py describes them.
struct Lists {
  int32_t* sizes;
  uint32_t* classes;  // (rows, width)
  void* shares;       // (rows, width) of T, or null for equal shares.
  int64_t width;

  uint32_t* of(int64_t row) const { return classes + row * width; }
  bool as_bits(int64_t row) const { return sizes[row] > width; }
};

// What a loss's retrieval fills in. A row's normaliser stands where logsumexp does in cross
// entropy.
struct Retrieved {
  void* losses;      // (rows, labels) of T: the normaliser less each label's logit.
  void* normaliser;  // (rows, 2) of T: a logit near the top, and what to add to that.
  Lists lists;
};

// bfloat16 is used only with matrix registers, and only where no bound on the error is needed.
enum Precision { kExact, kInt16, kInt8, kBfloat16 };

// What a retrieval cost.
struct Work {
  int64_t products[4] = {};  // The logits formed at each precision.
  int64_t rescored = 0;      // The estimates that were replaced by exact logits.
  int64_t repeated = 0;      // The rows whose list outgrew the first pass.
};

// support.cpp, sample.cpp and top.cpp: the engine's three clients.
Work retrieve_support(const Layer& layer, const Labels& labels, double mass, const Retrieved& out);
// Without `out.lists.shares` nothing is drawn.
Work retrieve_sample(const Layer& layer, const Labels& labels, int64_t samples, uint64_t seed,
                     const Retrieved& out);
// Each row of `excluded` is sorted.
Work retrieve_top(const Layer& layer, const Labels& excluded, int64_t k, void* values,
                  int64_t* indices);

// The gradient G of the logits: each row's list times its `scale`, less `label_scale` on its
// labels.
struct LogitGradient {
  Lists lists;
  const void* scale;  // (rows) of T.
  Labels labels;
  const void* label_scale;  // (rows, labels) of T.
};

struct Gradients {
  void* input;            // (rows, features) of T, or null.
  Tensor weight;          // In the weight's type, or null.
  const int64_t* places;  // Each class's row in `weight`, which then has only the touched ones.
  bool zeroed;            // Whether `weight` already holds zeros.
  void* bias;             // (classes) of T, or null.
  // Unless null, (classes) and (features) of T, whose outer product is added to `weight`.
  const void *per_class, *per_feature;
};

// gradient.cpp. `touched` starts as zeros.
void mark_touched(const Layer& layer, const LogitGradient& g, uint8_t* touched);
void gradients(const Layer& layer, const LogitGradient& g, const Gradients& out);

}  // namespace linear
