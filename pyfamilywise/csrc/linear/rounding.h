// Inputs and weights as short integers, with a bound on what that does to a logit.
//
// Take any vectors m and n. Write an input as h = c m + a and a class's weights as w = n + b. Then
//
//     h.w = a.b + c (m.b) + h.n,
//
// and only a.b needs a matrix product. With m and n near the means and c m the part of h along m,
// a and b are much shorter than h and w in trained models. Scaling each feature up in a and down in
// b evens out the few large features that such models have. Then a = s (A + dA) and b = t (B + dB)
// for integers A and B, whose product is exact. By Cauchy-Schwarz, a.b / (s t) differs from A.B by
// at most |dA| |B| + |A + dA| |dB|, and all four norms are measured.
#pragma once

#include "logits.h"
#include "multiply.h"

namespace linear {

// The vectors m and n and the features' scales. Any finite ones are right, so samples will do.
struct Frame {
  std::vector<float> m, n, stretch, shrink;
  float m_squared;

  Frame(const Layer& layer, const int64_t* rows, int64_t count) {
    const int64_t d = layer.features;
    std::vector<float> inputs, weights(std::min(layer.classes, kSample) * d);
    for (int64_t i = 0, taken = std::min(count, kSample); i < taken; ++i) {
      const float* h = layer.row<float>(rows[i * count / taken]);
      inputs.insert(inputs.end(), h, h + d);
    }
    for (int64_t i = 0, taken = weights.size() / d; i < taken; ++i)
      layer.weight.row(i * layer.classes / taken).copy(0, d, &weights[i * d]);
    m = column_means(inputs, d, 1), n = column_means(weights, d, 1);
    m_squared = dot(m.data(), m.data(), d);

    // A few huge rows can drag the mean away from all the others.
    int64_t worse = 0;
    const float n_squared = dot(n.data(), n.data(), d);
    for (size_t at = 0; at < weights.size(); at += d)
      worse += !(n_squared <= 4 * dot(&weights[at], &weights[at], d));
    if (4 * worse * d > int64_t(weights.size())) n.assign(d, 0);
    for (size_t at = 0; at < weights.size(); at += d)
      for (int64_t i = 0; i < d; ++i) weights[at + i] -= n[i];
    for (size_t at = 0; at < inputs.size(); at += d) {
      const float c = along(&inputs[at]);
      for (int64_t i = 0; i < d; ++i) inputs[at + i] -= c * m[i];
    }

    const std::vector<float> a = evened(column_means(inputs, d, 2)),
                             b = evened(column_means(weights, d, 2));
    for (int64_t i = 0; i < d; ++i) {
      stretch.push_back(std::sqrt(std::sqrt(b[i] / a[i])));
      shrink.push_back(1 / stretch.back());
    }
  }

  float along(const float* h) const {
    return m_squared > 1e-30f ? dot(h, m.data(), m.size()) / m_squared : 0;
  }

 private:
  static constexpr int64_t kSample = 64;

  static std::vector<float> column_means(const std::vector<float>& rows, int64_t d, int power) {
    std::vector<float> means(d);
    const float share = float(d) / rows.size();
    for (size_t at = 0; at < rows.size(); at += d)
      for (int64_t i = 0; i < d; ++i)
        means[i] += share * rows[at + i] * (power == 2 ? rows[at + i] : 1);
    return means;
  }
  // Variances relative to their mean, and kept away from 0, which a sample may show by chance.
  static std::vector<float> evened(std::vector<float> variances) {
    double mean = 0;
    for (float variance : variances) mean += double(variance) / variances.size();
    for (float& variance : variances) variance = std::isnormal(mean) ? variance / mean + 0.1 : 1;
    return variances;
  }
};

struct Rounded {
  float scale;        // s or t. It is not finite if the vector is not, or is too long to measure.
  float norm, error;  // At least |A| and |A + dA|, and |dA|.
  int32_t sum;        // Of A.
};

// Vectors of 16-bit integers get this norm, so that no element and no sum of products overflows.
constexpr float kPairNorm = 32000;
// Bytes could overflow a 32-bit sum over more features than this.
constexpr int64_t kMostRoundedFeatures = 1 << 15;

// Rounds x, which is padded with zeros to whole vectors. `lift` is added to each integer. With
// `Brain`, the results are bfloat16 numbers instead.
template <class Int, bool Brain = false>
Rounded round_to(const float* x, int64_t padded, int lift, void* words) {
  constexpr int L = kLanes<float>;
  Vec<float> squares{}, top{}, errors{};
  for (int64_t i = 0; i < padded; i += L) {
    const Vec<float> v = load(x + i);
    squares += v * v, top = vmax(top, vmax(v, -v));
  }
  // Shorter vectors may have lost their squares to underflow.
  const float norm = std::sqrt(lane_sum(squares)) + 1e-15f;
  const float scale =
      sizeof(Int) == 2 ? norm / kPairNorm : (lane_max(top) + 1e-15f) / 127 + (norm - norm);
  if (!std::isfinite(scale)) return {kNaN<float>, 0, 0, 0};
  const float inverse = 1 / scale, rounder = Format<float>::rounder;
  Vec<int32_t> sum{};
  for (int64_t i = 0; i < padded; i += L) {
    const Vec<float> v = load(x + i) * inverse, shifted = v + rounder;
    const Vec<int32_t> whole = Brain ? ((Vec<int32_t>)v + 0x8000) >> 16
                                     : (Vec<int32_t>)shifted - bit_cast<int32_t>(rounder);
    const Vec<float> lost = v - (Brain ? (Vec<float>)(whole * 0x10000) : shifted - rounder);
    errors += lost * lost, sum += whole;
    const auto narrow = __builtin_convertvector(whole + lift, typename VectorOf<Int, L>::type);
    std::memcpy(static_cast<char*>(words) + i * sizeof(Int), &narrow, sizeof narrow);
  }
  // The margins cover the rounding of the float arithmetic above.
  const float error = 1.01f * std::sqrt(lane_sum(errors)) + 0x1p-20f * norm * inverse;
  return {scale, 1.01f * norm * inverse + error, error, lane_sum(sum)};
}

}  // namespace linear
