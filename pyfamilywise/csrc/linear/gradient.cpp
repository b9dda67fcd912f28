// The layer's gradients from the rows' lists. With G the gradient of the logits, they are G W for
// the input, G' h for the weight and G's column sums for the bias.
//
// Both products go through the classes a tile at a time, so that the rows they pick stay in the
// cache. The first is split over rows and the second over tiles, so no two threads share a sum.
#include "tiles.h"

namespace linear {
namespace {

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

template <class T>
void input_gradient(const Layer& layer, const Reader<T>& reader, int threads, T* out) {
  const int64_t d = layer.features;
  const int64_t tile = std::max(reader.tile_for(8), round_up((1 << 17) / d + 1, 64));
  share_rows(layer, tile, threads, out, [&](int64_t first, int64_t last) {
    return [&, first, last, entries = GrowingEntries<T>(),
            cursors = std::vector<int>(last - first)](int64_t begin, int64_t end) mutable {
      for (int64_t row = first; row < last; ++row) {
        entries.size = 0, reader.read(row, begin, end, cursors[row - first], entries);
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
      : layer_(layer),
        reader_(reader),
        out_(out),
        cursors_(layer.rows),
        row_ends_(layer.rows),
        sum_(layer.features) {}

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
  std::vector<int> cursors_, row_ends_, ends_;
  Aligned<T> sum_;

  void transpose(int64_t begin, int64_t end) {
    by_row_.size = 0;
    for (int64_t row = 0; row < layer_.rows; ++row)
      reader_.read(row, begin, end, cursors_[row], by_row_), row_ends_[row] = by_row_.size;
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
    write_class(layer_, out_, k, n > 0, sum_.get(), [&](T* sum) INLINE_LAMBDA {
      add_rows(layer_.row<T>(0), layer_.features, layer_.features, rows, values, n, sum);
    });
  }
};

template <class T>
void all_gradients(const Layer& layer, const LogitGradient& g, const Gradients& out) {
  const Reader<T> reader(layer, g);
  const bool small = (reader.entries + layer.classes) * (layer.features + 64) < 1 << 19;
  const int threads = small ? 1 : layer.threads;
  // A picked row costs about three times as much as a row of a dense product.
  if (3 * reader.entries > layer.rows * layer.classes && layer.rows >= 2 * kTall)
    return dense_gradients(layer, reader, threads, out);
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
    int cursor = entries.size = 0;
    reader.read(row, 0, layer.classes, cursor, entries, false);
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
