// The logits of some rows, a panel of classes and a block of rows at a time. Nothing is kept
// between calls, since an optimizer may change the weight unseen.
#pragma once

#include <optional>

#include "amx.h"
#include "entries.h"
#include "rounding.h"

namespace linear {

constexpr int kMostPanel = 1024, kMostTall = kAmxTall;
// A block's logits. The rows are padded, so that a column does not fall into one set of the cache.
template <class T>
using Logits = T[kMostPanel + kLanes<T>];

// The rows that go through the classes together: enough to pay for preparing each panel.
inline int64_t group_size(int64_t rows) { return rows ? ceil_div(rows, ceil_div(rows, 4096)) : 1; }

template <class T>
class Products {
 public:
  const int64_t width;  // Of a panel, so that its weights stay in a core's own cache.

  Products(const Layer& layer, const int64_t* rows, int64_t count)
      : width(std::min(round_up(layer.classes, 64),
                       std::clamp<int64_t>(3072 / layer.features * 64, 128, kMostPanel))),
        layer_(layer),
        rows_(rows),
        count_(count),
        padded_(round_up(layer.features, 64)),
        panel_(width * padded_),
        bias_(width),
        scale_(width),
        along_(width),
        measures_(width) {}

  // The narrowest precision that could pay for rounding the operands.
  Precision narrowest_worthwhile() const {
    const bool pays = kIsFloat<T> && count_ >= 4 * kTall && layer_.features >= 16 &&
                      layer_.features <= kMostRoundedFeatures && layer_.classes > 2 * width;
    return pays ? narrowest() : kExact;
  }

  bool has_amx() const { return kHasAmx && layer_.amx; }

  // Makes n classes from `first` the panel. Returns the precision, which is finer than the one
  // wanted if an operand is not finite, or an estimate's typical error would exceed `tolerance`.
  Precision load_panel(int64_t first, int n, Precision wanted, float tolerance = kInf<float>) {
    size_ = n, precision_ = wanted;
    bool finite = true;
    for (int j = 0; j < width; ++j) {
      bias_[j] = j < n ? layer_.bias_of<T>(first + j) : -kInf<T>;
      finite &= bias_[j] < kInf<T>;
    }
    if constexpr (kIsFloat<T>)
      if (wanted != kExact && finite && round_panel(first, tolerance)) return wanted;
    if (wanted == kBfloat16) return load_panel(first, n, kInt16, tolerance);
    precision_ = kExact;
    if (count_ <= kFewRows) return score_panel(first), kExact;
    pack(layer_.features, [&](int j, T* scratch, T*) INLINE_LAMBDA {
      return layer_.weight.row(first + j).read(0, layer_.features, scratch);
    });
    return kExact;
  }

  // The rows of a block, which depend on the panel's precision.
  int tall() const { return on_amx() ? kAmxTall : kTall; }
  int64_t blocks() const { return ceil_div(count_, tall()); }
  int height(int64_t block) const { return std::min<int64_t>(tall(), count_ - block * tall()); }

  // Calls body(block, scratch) for each block, on all threads. Each has its own range, whose rows
  // stay in its cache, and then helps its neighbour, since cores do not all run at one speed.
  template <class Body>
  void for_blocks(Body body) const {
    const int64_t per_part = ceil_div(1 << 18, tall() * size_ * (layer_.features + 32));
    const int64_t parts = std::min<int64_t>(ceil_div(blocks(), per_part), layer_.threads);
    struct alignas(64) Range {
      std::atomic<int64_t> next;
      int64_t end;
    };
    std::vector<Range> ranges(parts);
    for (int64_t part = 0; part < parts; ++part)
      ranges[part].next = blocks() * part / parts, ranges[part].end = blocks() * (part + 1) / parts;
    run_tasks(parts, layer_.threads, [&] {
      return [&, scratch = GrowingEntries<T>()](int64_t part) mutable {
        for (int64_t turn = part; turn < part + 2; ++turn) {
          Range& range = ranges[turn % parts];
          for (int64_t block; (block = range.next++) < range.end;) body(block, scratch);
        }
      };
    });
  }

  // A block's logits, or their estimates, before the cap. A last vector is filled up with -inf.
  void logits(int64_t block, Logits<T>* out) const {
    auto keep = [out](int r, int j, Vec<T> z) INLINE_LAMBDA { store(out[r] + j, z); };
    if constexpr (kIsFloat<T>)
      if (precision_ != kExact) return estimate(block, false, keep);
    if (count_ <= kFewRows) {
      for (int r = 0; r < count_; ++r) std::copy_n(&panel_[r * width], round_up(size_, L), out[r]);
      return;
    }
    Operands<T> x{{}, 1, nullptr, kStrip<T>, layer_.features};
    for (int r = 0; r < kTall; ++r) x.a[r] = layer_.row<T>(rows_[member(block, r)]);
    const T* const bias = bias_.get();
    for (int strip = 0; strip < size_; strip += kStrip<T>) {
      x.b = panel_.get() + strip * x.depth;
      multiply<Floats<T>, T>(x, nullptr, [&](int r, int v, Vec<T> product) INLINE_LAMBDA {
        keep(r, strip + v * L, product + load(bias + strip + v * L));
      });
    }
  }

  // Sets the bit of each class whose logit may exceed its row's bound. The estimates are compared
  // as they leave the registers. Not for kExact.
  void screen(int64_t block, const T* bounds, uint64_t (*bits)[kMostPanel / 64]) const {
    if constexpr (kIsFloat<T>) {
      T safe[kMostTall];  // An estimate's last three sums are rounded.
      for (int r = 0; r < tall(); ++r) {
        safe[r] = bounds[r] - T(0x1p-21) * std::fabs(bounds[r]);
        bits[r][(size_ - 1) / 64] = 0;
      }
      estimate(block, true, [&safe, bits](int r, int j, Vec<T> z) INLINE_LAMBDA {
        const std::conditional_t<L == 16, uint16_t, uint8_t> hits = above(z, splat(safe[r]));
        std::memcpy(reinterpret_cast<char*>(bits[r]) + unsigned(j) / 8, &hits, sizeof hits);
      });
    }
  }

 private:
  static constexpr int L = kLanes<T>, kFewRows = 4;

  struct Inputs {
    Aligned<int32_t> words;
    std::vector<Rounded> measures;
    std::vector<float> along, offset;  // c and h.n
    float coarsest = 0;                // The largest scale, or NaN.
  };

  const Layer& layer_;
  const int64_t* const rows_;
  const int64_t count_, padded_;
  int size_;
  Precision precision_;
  Aligned<T> panel_;  // For each strip of classes and each word, kWide vectors, or one for AMX.
  Aligned<T> bias_, scale_, along_;
  std::vector<Rounded> measures_;
  Rounded worst_;  // Of the panel's classes.
  std::optional<Frame> frame_;
  std::optional<Inputs> inputs_[4];

  // The last block is filled up with copies of the last row.
  int64_t member(int64_t block, int r) const { return std::min(block * tall() + r, count_ - 1); }
  bool on_amx() const { return has_amx() && precision_ >= kInt8; }
  int per_word() const { return precision_ == kInt8 ? 4 : 2; }
  int64_t depth() const { return ceil_div(on_amx() ? padded_ : layer_.features, per_word()); }
  int lift() const { return precision_ == kInt8 ? 128 : 0; }
  Rounded round(const float* x, int lift, void* words) const {
    if (kHasAmx && precision_ == kBfloat16) return round_to<uint16_t, true>(x, padded_, 0, words);
    return (precision_ == kInt8 ? round_to<uint8_t> : round_to<uint16_t>)(x, padded_, lift, words);
  }

  // A few rows would not repay packing, so the panel gets their logits instead of the weights.
  void score_panel(int64_t first) {
    const int parts = size_ * padded_ < 1 << 15 ? 1 : layer_.threads;
    run_tasks(parts, parts, [&] {
      return [&](int64_t part) {
        const int64_t d = layer_.features, stride = layer_.weight.inner_stride;
        const int begin = size_ * part / parts, end = size_ * (part + 1) / parts;
        const T* const bias = bias_.get();
        layer_.with_weight<T>([&](auto* weight) INLINE_LAMBDA {
          for (int r = 0; r < count_; ++r) {
            const T* const h = layer_.row<T>(rows_[r]);
            T* const out = &panel_[r * width];
            for (int j = begin; j < end; ++j)
              out[j] = dot(h, weight + (first + j) * stride, d) + bias[j];
          }
        });
      };
    });
    for (int r = 0; r < count_; ++r)
      std::fill(&panel_[r * width + size_], &panel_[(r + 1) * width], -kInf<T>);
  }

  // Fills the panel. words_of(j, room, scratch) gives class j's `depth` words.
  template <class WordsOf>
  void pack(int64_t depth, WordsOf words_of) {
    const int64_t groups = round_up(size_, kStrip<T>) / L;
    const int wide = on_amx() ? 1 : kWide;
    run_tasks(groups, size_ * padded_ < 1 << 15 ? 1 : layer_.threads, [&] {
      return [&, room = Aligned<T>((L + 1) * padded_)](int64_t group) {
        const T* words[L];
        for (int i = 0; i < L; ++i) {
          const int j = group * L + i;
          words[i] = j < size_ ? words_of(j, &room[i * padded_], &room[L * padded_]) : nullptr;
        }
        T* const to = &panel_[(group / wide * wide * depth + group % wide) * L];
        for_vectors<T>(depth, [&](int d, int m) INLINE_LAMBDA {
          Vec<T> square[L];
#pragma GCC unroll 16
          for (int i = 0; i < L; ++i) square[i] = words[i] ? load(words[i] + d, m) : Vec<T>{};
          transpose<T>(square);
#pragma GCC unroll 16
          for (int i = 0; i < L; ++i)
            if (i < m) store(to + int64_t(d + i) * wide * L, square[i]);
        });
      };
    });
  }

  void round_inputs() {
    if (!frame_) frame_.emplace(layer_, rows_, count_);
    const int64_t d = layer_.features, pitch = padded_ / per_word();
    Inputs& in = inputs_[precision_].emplace();
    in.words = Aligned<int32_t>(round_up(count_, tall()) * pitch);
    std::fill(&in.words[count_ * pitch], &in.words[round_up(count_, tall()) * pitch], 0);
    in.measures.resize(count_), in.along.resize(count_), in.offset.resize(count_);
    run_tasks(count_, layer_.threads, [&] {
      return [&, a = std::vector<float>(padded_)](int64_t i) mutable {
        const float* h = layer_.row<float>(rows_[i]);
        const float c = in.along[i] = frame_->along(h);
        in.offset[i] = dot(h, frame_->n.data(), d);
        for (int64_t f = 0; f < d; ++f) a[f] = (h[f] - c * frame_->m[f]) * frame_->stretch[f];
        in.measures[i] = round(a.data(), 0, &in.words[i * pitch]);
        in.measures[i].scale += in.offset[i] - in.offset[i];
      };
    });
    for (const Rounded& row : in.measures)
      in.coarsest = std::max(in.coarsest, row.scale) + (row.scale - row.scale);
  }

  bool round_panel(int64_t first, float tolerance) {
    if (!inputs_[precision_]) round_inputs();
    const float coarsest = inputs_[precision_]->coarsest;
    if (coarsest != coarsest) return false;
    const int64_t d = layer_.features;
    const float *m = frame_->m.data(), *n = frame_->n.data(), *shrink = frame_->shrink.data();
    pack(depth(), [&](int j, float* words, float* b) INLINE_LAMBDA {
      Vec<float> along{};
      if (d < padded_) std::fill(b + d, b + padded_, 0);
      layer_.with_weight<float>([&](auto* weight) INLINE_LAMBDA {
        const auto* w = weight + (first + j) * layer_.weight.inner_stride;
        for_vectors<float>(d, [&](int f, int lanes) INLINE_LAMBDA {
          __builtin_prefetch((const void*)(uintptr_t(w + f) + 4096));
          const Vec<float> centred = load_as<float>(w + f, lanes) - load(n + f, lanes);
          along += centred * load(m + f, lanes);
          store(b + f, centred * load(shrink + f, lanes));
        });
      });
      along_[j] = lane_sum(along);
      measures_[j] = round(b, lift(), words);
      scale_[j] = measures_[j].scale + (along_[j] - along_[j]);
      return words;
    });
    std::fill(&scale_[size_], &scale_[width], 0), std::fill(&along_[size_], &along_[width], 0);
    worst_ = {};
    bool finite = true;
    for (int j = 0; j < size_; ++j) {
      finite &= std::isfinite(scale_[j]);
      worst_ = {std::max(worst_.scale, scale_[j]), std::max(worst_.norm, measures_[j].norm),
                std::max(worst_.error, measures_[j].error), 0};
    }
    // Both operands' errors are about this long, and point in no particular direction.
    const float typical = worst_.norm * worst_.error * std::sqrt(2.f / d);
    return finite && coarsest * worst_.scale * typical < tolerance;
  }

  // Calls use(r, j, estimates) for each row and each vector of classes: upper bounds, if `upper`.
  template <class Use>
  INLINE void estimate(int64_t block, bool upper, Use use) const {
    const Inputs& in = *inputs_[precision_];
    Operands<int32_t> x{{}, 1, nullptr, kStrip<float>, depth()};
    int32_t start[kMostTall];
    float scale[kMostTall], along[kMostTall], offset[kMostTall];
    for (int r = 0; r < tall(); ++r) {
      const int64_t i = member(block, r);
      const Rounded& a = in.measures[i];
      const float slack = upper ? a.error * worst_.norm + a.norm * worst_.error + 1 : 0;
      if (r < kTall) x.a[r] = &in.words[i * (padded_ / per_word())];
      start[r] = int32_t(slack) - lift() * a.sum;
      scale[r] = a.scale, along[r] = in.along[i], offset[r] = in.offset[i];
    }
    const float *const scales = scale_.get(), *const alongs = along_.get(),
                       *const bias = bias_.get();
    const int32_t* const panel = reinterpret_cast<const int32_t*>(panel_.get());
    const int size = size_;
    auto finish = [&](int r, int j, Vec<float> product) INLINE_LAMBDA {
      const Vec<float> centred = product * load(scales + j) * scale[r];
      use(r, j, centred + (along[r] * load(alongs + j) + offset[r]) + load(bias + j));
    };
    auto finish_block = [&](int j, auto* sums) INLINE_LAMBDA {
      for (int r = 0; r < kAmxTall; ++r)
        for (int v = 0; v < 2; ++v) {
          auto sum = sums[r][v];
          if constexpr (std::is_same_v<decltype(sum), Vec<int32_t>>) sum += start[r];
          finish(r, j + v * L, __builtin_convertvector(sum, Vec<float>));
        }
    };
    if (on_amx() && precision_ == kInt8)
      return amx_multiply<int32_t>(x.a[0], panel, x.depth, size, finish_block);
    if (on_amx()) return amx_multiply<float>(x.a[0], panel, x.depth, size, finish_block);
    with_integers(precision_, [&](auto format) INLINE_LAMBDA {
      for (int strip = 0; strip < size; strip += kStrip<float>) {
        x.b = panel + strip * x.depth;
        multiply<decltype(format)>(x, start, [&](int r, int v, Vec<int32_t> sum) INLINE_LAMBDA {
          finish(r, strip + v * L, __builtin_convertvector(sum, Vec<float>));
        });
      }
    });
  }
};

}  // namespace linear
