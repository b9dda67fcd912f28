// The gradient G of the logits, read a row and a tile of classes at a time.
#pragma once

#include "entries.h"
#include "multiply.h"

namespace linear {

// G's entries, with each label merged into its row's list, so that they can cancel exactly.
template <class T>
class Reader {
 public:
  int64_t entries = 0;

  Reader(const Layer& layer, const LogitGradient& g) : layer_(layer), g_(g), starts_{0} {
    for (int64_t row = 0; row < layer.rows; ++row) {
      for (int64_t l = 0; l < g.labels.width; ++l) {
        const int64_t k = g.labels.of(row)[l];
        const T scale = static_cast<const T*>(g.label_scale)[row * g.labels.width + l];
        // The labels may have been overwritten since the forward pass checked them.
        if (k != g.labels.padding && uint64_t(k) < uint64_t(layer.classes) && scale != 0)
          labels_.push_back({k, scale});
      }
      std::sort(labels_.begin() + starts_.back(), labels_.end(),
                [](const Label& a, const Label& b) { return a.k < b.k; });
      starts_.push_back(labels_.size());
      entries += size(row) < 0 ? layer.classes : size(row);
    }
    entries += labels_.size();
  }

  // The tile in which a row has about `wanted` entries. It is a multiple of 64 classes.
  int64_t tile_for(int64_t wanted) const {
    const double classes = double(wanted) * layer_.rows * layer_.classes / (entries + 1);
    return round_up(std::min<double>(classes, layer_.classes) + 1, 64);
  }

  bool empty(int64_t row) const { return !size(row) && starts_[row] == starts_[row + 1]; }

  // Appends a row's entries in the classes [begin, end), where `begin` is a multiple of 32.
  // `cursor` is the row's place in its list: 0 at first, and for later calls on later classes.
  INLINE void read(int64_t row, int64_t begin, int64_t end, int& cursor, GrowingEntries<T>& out,
                   bool slopes = true) const {
    const int from = out.size;
    read_list(row, begin, end, cursor, out);
    const Label *label = labels_.data() + starts_[row], *last = labels_.data() + starts_[row + 1];
    if (last - label > 4)
      label = std::partition_point(label, last, [&](const Label& x) { return x.k < begin; });
    for (const int listed = out.size - from; label < last && label->k < end; ++label) {
      if (label->k < begin) continue;
      const uint32_t k = label->k;
      T scale = label->scale;
      while (label + 1 < last && label[1].k == k) scale += (++label)->scale;
      const int place = Entries<T>{nullptr, out.classes + from, listed}.find(k);
      if (place >= 0) {
        out.values[from + place] -= scale;
      } else {
        out.reserve(int64_t(out.size) + 1);
        out.classes[out.size] = k, out.values[out.size++] = -scale;
      }
    }
    if (slopes && layer_.softcap != 0) apply_slopes(row, from, out);
  }

 private:
  struct Label {
    int64_t k;
    T scale;
  };
  const Layer& layer_;
  const LogitGradient& g_;
  std::vector<int64_t> starts_;
  std::vector<Label> labels_;

  T scale(int64_t row) const { return static_cast<const T*>(g_.scale)[row]; }
  int size(int64_t row) const {
    const int size = g_.lists.sizes ? g_.lists.sizes[row] : 0;
    return size > 0 && scale(row) == 0 ? 0 : size;
  }

  static INLINE Vec<uint32_t> vector_at(const uint32_t* classes) {
    Vec<uint32_t> some;
    std::memcpy(&some, classes, sizeof some);
    return some;
  }
  // The first place from `at` on, among `size` rising classes, whose class is at least k.
  static INLINE int first_from(const uint32_t* classes, int at, int size, uint32_t k) {
    for (constexpr int L = kLanes<uint32_t>; at + L <= size; at += L)
      if (classes[at + L - 1] >= k) return at - lane_sum(vector_at(classes + at) < k);
    while (at < size && classes[at] < k) ++at;
    return at;
  }

  INLINE void read_list(int64_t row, int64_t begin, int64_t end, int& cursor,
                        GrowingEntries<T>& out) const {
    const Lists& lists = g_.lists;
    const int size = this->size(row), from = out.size;
    if (size == 0) return;
    const T* shares = nullptr;
    int n = end - begin;
    if (size < 0) {  // The row is not finite, so every class gets NaN.
      out.reserve(int64_t(from) + n);
      for (int i = 0; i < n; ++i) out.classes[from + i] = begin + i;
    } else if (lists.as_bits(row)) {
      out.reserve(int64_t(from) + n + 32);
      n = classes_of_bits(lists.of(row) + begin / 32, n, begin, out.classes + from);
    } else {
      const int first = first_from(lists.of(row), cursor, size, begin);
      n = (cursor = first_from(lists.of(row), first, size, end)) - first;
      out.reserve(int64_t(from) + n + kLanes<uint32_t>);
      // Whole vectors, where the row has room for them, since a call to memcpy costs more.
      const uint32_t* const classes = lists.of(row) + first;
      int i = 0;
      for (; i < n && first + i + kLanes<uint32_t> <= lists.width; i += kLanes<uint32_t>)
        std::memcpy(out.classes + from + i, classes + i, kVectorBytes);
      for (; i < n; ++i) out.classes[from + i] = classes[i];
      if (lists.shares) shares = static_cast<const T*>(lists.shares) + row * lists.width + first;
    }
    const T level = size < 0 ? kNaN<T> : shares ? scale(row) : scale(row) / size;
    T* const values = out.values + from;
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      store(values + i, shares ? load(shares + i, m) * level : splat(level));
    });
    out.size += n;
  }

  void apply_slopes(int64_t row, int from, Entries<T>& out) const {
    for_vectors<T>(out.size - from, [&](int i, int m) {
      T z[kLanes<T>] = {};
      score(layer_, row, out.classes + from + i, m, z);
      const Vec<T> x = load(z), rise = vtanh(x * T(1 / layer_.softcap));
      const Vec<T> slope = x - x == 0 ? (1 - rise) * (1 + rise) : splat<T>(1);
      store(out.values + from + i, load(out.values + from + i, m) * slope, m);
    });
  }
};

}  // namespace linear
