// The layer's gradients from the rows' lists. With G the gradient of the logits, they are G W for
// the input, G' h for the weight and G's column sums for the bias.
//
// Both products go through the classes a tile at a time, so that the rows they pick stay in the
// cache. The first is split over rows and the second over tiles, so no two threads share a sum.
#include "entries.h"
#include "multiply.h"

namespace linear {
namespace {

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

  // Appends a row's entries in the classes [begin, end).
  void read(int64_t row, int64_t begin, int64_t end, GrowingEntries<T>& out,
            bool slopes = true) const {
    const int from = out.size;
    read_list(row, begin, end, out);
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

  // The first of n rising classes that is at least k. It has no branch to mispredict.
  static INLINE const uint32_t* first_from(const uint32_t* classes, int n, int64_t k) {
    for (; n > 1; n -= n / 2) classes += classes[n / 2 - 1] < k ? n / 2 : 0;
    return classes + (*classes < k);
  }

  INLINE void read_list(int64_t row, int64_t begin, int64_t end, GrowingEntries<T>& out) const {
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
      const uint32_t* first = first_from(lists.of(row), size, begin);
      n = first_from(lists.of(row), size, end) - first;
      out.reserve(int64_t(from) + n);
      std::copy_n(first, n, out.classes + from);
      if (lists.shares) shares = static_cast<const T*>(lists.shares) + (first - lists.classes);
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

// Adds the sum of weights[i] * table[picks[i]] to `Count` vectors of `out`, the last of m lanes.
template <int Count, class T, class E>
INLINE void add_columns(const E* table, int64_t stride, const uint32_t* picks, const T* weights,
                        int n, int m, T* out) {
  Vec<T> sums[Count] = {};
  for (int i = 0; i < n; ++i) {
    const E* const row = table + picks[i] * stride;
#pragma GCC unroll 16
    for (int v = 0; v < Count; ++v) sums[v] += weights[i] * load_as<T>(row + v * kLanes<T>, m);
  }
#pragma GCC unroll 16
  for (int v = 0; v < Count; ++v)
    store(out + v * kLanes<T>, load(out + v * kLanes<T>, m) + sums[v], m);
}

template <class T, class E>
void add_rows(const E* table, int64_t stride, int64_t features, const uint32_t* picks,
              const T* weights, int n, T* out) {
  constexpr int L = kLanes<T>, kMost = kVectorBytes == 64 ? 16 : 8;
  int64_t f = 0;
  for (; f + kMost * L <= features; f += kMost * L)
    add_columns<kMost>(table + f, stride, picks, weights, n, L, out + f);
  for (; f + 4 * L <= features; f += 4 * L)
    add_columns<4>(table + f, stride, picks, weights, n, L, out + f);
  for_vectors<T>(features - f, [&](int i, int m) INLINE_LAMBDA {
    add_columns<1>(table + f + i, stride, picks, weights, n, m, out + f + i);
  });
}

// Calls make_worker() on each thread, then worker(task). A free thread takes the next task, since
// frequent classes, which are often neighbours, make some tiles far fuller than others.
template <class MakeWorker>
void share_tasks(int64_t tasks, int threads, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  run_tasks(std::min<int64_t>(tasks, threads), threads, [&] {
    return [&, worker = make_worker()](int64_t) mutable {
      for (int64_t task; (task = next++) < tasks;) worker(task);
    };
  });
}

template <class T>
void input_gradient(const Layer& layer, const Reader<T>& reader, int threads, T* out) {
  const int64_t d = layer.features;
  const int64_t tile = std::max(reader.tile_for(8), round_up((1 << 17) / d + 1, 64));
  run_tasks(threads, threads, [&] {
    return [&, entries = GrowingEntries<T>()](int64_t part) mutable {
      const int64_t first = layer.rows * part / threads, last = layer.rows * (part + 1) / threads;
      std::fill(out + first * d, out + last * d, 0);
      for (int64_t begin = 0; begin < layer.classes; begin += tile)
        for (int64_t row = first; row < last; ++row) {
          entries.size = 0;
          reader.read(row, begin, std::min(begin + tile, layer.classes), entries);
          if (!entries.size) continue;
          layer.with_weight<T>([&](auto* weight) {
            add_rows(weight, layer.weight.inner_stride, d, entries.classes, entries.values,
                     entries.size, out + row * d);
          });
        }
    };
  });
}

// A tile of G', as a list of rows for each class.
template <class T>
class TileGradient {
 public:
  TileGradient(const Layer& layer, const Reader<T>& reader, const Gradients& out)
      : layer_(layer), reader_(reader), out_(out), row_ends_(layer.rows), sum_(layer.features) {}

  void run(int64_t begin, int64_t end) {
    transpose(begin, end);
    for (int64_t k = begin, at = 0; k < end; at = ends_[k++ - begin])
      write(k, by_class_.classes + at, by_class_.values + at, ends_[k - begin] - at);
  }

 private:
  const Layer& layer_;
  const Reader<T>& reader_;
  const Gradients& out_;
  GrowingEntries<T> by_row_, by_class_;
  std::vector<int> row_ends_, ends_;
  Aligned<T> sum_;

  void transpose(int64_t begin, int64_t end) {
    by_row_.size = 0;
    for (int64_t row = 0; row < layer_.rows; ++row)
      reader_.read(row, begin, end, by_row_), row_ends_[row] = by_row_.size;
    const Entries<T> from = by_row_;
    ends_.assign(end - begin + 1, 0);
    int* const ends = ends_.data();
    for (int i = 0; i < from.size; ++i) ends[from.classes[i] - begin + 1] += from.values[i] != 0;
    for (int64_t j = 0; j < end - begin; ++j) ends[j + 1] += ends[j];
    by_class_.reserve(from.size);
    const Entries<T> to = by_class_;
    for (int64_t row = 0, i = 0; row < layer_.rows; ++row)
      for (const int last = row_ends_[row]; i < last; ++i)
        if (from.values[i] != 0) {
          const int place = ends[from.classes[i] - begin]++;
          to.classes[place] = row, to.values[place] = from.values[i];
        }
  }

  INLINE void write(int64_t k, const uint32_t* rows, const T* values, int n) {
    if (out_.bias) {
      Vec<T> sum{};
      for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA { sum += load(values + i, m); });
      static_cast<T*>(out_.bias)[k] = lane_sum(sum);
    }
    if (!out_.weight) return;
    if (out_.places ? out_.places[k] < 0 : !n && out_.zeroed && !out_.per_class) return;
    const int64_t d = layer_.features;
    const Line line = out_.weight.row(out_.places ? out_.places[k] : k);
    T* const sum = line.place(0, sum_.get());
    const T* const common = static_cast<const T*>(out_.per_feature);
    const T factor = common ? static_cast<const T*>(out_.per_class)[k] : 0;
    for_vectors<T>(d, [&](int f, int m) INLINE_LAMBDA {
      store(sum + f, common ? factor * load(common + f, m) : Vec<T>{}, m);
    });
    if (n) add_rows(layer_.row<T>(0), d, d, rows, values, n, sum);
    if (sum == sum_.get()) line.write(0, d, sum);
  }
};

template <class T>
void all_gradients(const Layer& layer, const LogitGradient& g, const Gradients& out) {
  const Reader<T> reader(layer, g);
  const bool small = (reader.entries + layer.classes) * (layer.features + 64) < 1 << 19;
  const int threads = small ? 1 : layer.threads;
  if (out.input) input_gradient(layer, reader, threads, static_cast<T*>(out.input));
  if (!out.weight && !out.bias) return;
  const int64_t tile =
      std::min(reader.tile_for(32), round_up(ceil_div(layer.classes, 4 * threads), 64));
  share_tasks(ceil_div(layer.classes, tile), threads, [&] {
    return [&, tiles = TileGradient<T>(layer, reader, out)](int64_t task) mutable {
      tiles.run(task * tile, std::min((task + 1) * tile, layer.classes));
    };
  });
}

template <class T>
void mark(const Layer& layer, const LogitGradient& g, uint8_t* touched) {
  const Reader<T> reader(layer, g);
  GrowingEntries<T> entries;
  for (int64_t row = 0; row < layer.rows; ++row) {
    entries.size = 0, reader.read(row, 0, layer.classes, entries, false);
    for (int i = 0; i < entries.size; ++i) touched[entries.classes[i]] |= entries.values[i] != 0;
  }
}

}  // namespace

void mark_touched(const Layer& layer, const LogitGradient& g, uint8_t* touched) {
  layer.wide ? mark<double>(layer, g, touched) : mark<float>(layer, g, touched);
}

void gradients(const Layer& layer, const LogitGradient& g, const Gradients& out) {
  layer.wide ? all_gradients<double>(layer, g, out) : all_gradients<float>(layer, g, out);
}

}  // namespace linear
