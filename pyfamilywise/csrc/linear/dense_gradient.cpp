// The layer's gradients where the lists hold much of G: each tile is spread out, and multiplied
// whole.
#include "tiles.h"

namespace linear {
namespace {

constexpr int kTile = 128;  // Classes.
template <class T>
constexpr int kPitch =
    kTile + kLanes<T>;  // So that a column does not fall into a few sets of the cache.

// Rows of features as the right side of a product: for each strip of features, a line for each row.
template <class T>
class Strips {
 public:
  Strips(int64_t rows, int64_t features)
      : rows_(rows), features_(features), strips_(rows * round_up(features, kStrip<T>)) {}

  // A null row is taken as zeros.
  template <class E>
  void set(int64_t i, const E* row) {
    for (int64_t f = 0; f < round_up(features_, kStrip<T>); f += kLanes<T>) {
      const int m = row ? std::clamp<int64_t>(features_ - f, 0, kLanes<T>) : 0;
      store(&strips_[(f / kStrip<T> * rows_ + i) * kStrip<T> + f % kStrip<T>],
            m ? load_as<T>(row + f, m) : Vec<T>{});
    }
  }

  // Adds to the first `height` rows of `out` the product of x's left side with x.depth rows of
  // these.
  void add_product(Operands<T> x, int height, T* out) const {
    x.b_step = kStrip<T>;
    for (int64_t strip = 0; strip < features_; strip += kStrip<T>) {
      x.b = &strips_[strip * rows_];
      Vec<T> block[kTall][kWide];
      multiply<Floats<T>, T>(x, nullptr,
                             [&](int r, int v, Vec<T> sum) INLINE_LAMBDA { block[r][v] = sum; });
      for (int r = 0; r < height; ++r)
        for_vectors<T>(std::min<int64_t>(kStrip<T>, features_ - strip),
                       [&](int f, int m) INLINE_LAMBDA {
                         T* const to = out + r * features_ + strip + f;
                         store(to, load(to, m) + block[r][f / kLanes<T>], m);
                       });
    }
  }

 private:
  int64_t rows_, features_;
  Aligned<T> strips_;
};

template <class T>
class Spreader {
 public:
  Spreader(const Layer& layer, const Reader<T>& reader) : reader_(reader), cursors_(layer.rows) {}

  // Writes a row of G on the classes [begin, end) as kTile numbers.
  void operator()(int64_t row, int64_t begin, int64_t end, T* out) {
    entries_.size = 0, reader_.read(row, begin, end, cursors_[row], entries_);
    const Entries<T> from = entries_;
    std::fill_n(out, kTile, 0);
    for (int i = 0; i < from.size; ++i) out[from.classes[i] - begin] = from.values[i];
  }

 private:
  const Reader<T>& reader_;
  std::vector<int> cursors_;
  GrowingEntries<T> entries_;
};

template <class T>
void dense_by_input(const Layer& layer, const Reader<T>& reader, int threads, T* out) {
  share_rows(layer, kTile, threads, out, [&](int64_t first, int64_t last) {
    return [&, first, last, spread = Spreader<T>(layer, reader),
            table = Strips<T>(kTile, layer.features)](int64_t begin, int64_t end) mutable {
      layer.with_weight<T>([&](auto* weight) {
        for (int64_t k = begin; k < end; ++k)
          table.set(k - begin, weight + k * layer.weight.inner_stride);
      });
      for (int64_t row = first; row < last; row += kTall) {
        const int height = std::min<int64_t>(kTall, last - row);
        alignas(64) T g[kTall][kTile];
        Operands<T> x{{}, 1, nullptr, 0, end - begin};
        for (int r = 0; r < kTall; ++r) {
          if (r < height) spread(row + r, begin, end, g[r]);
          x.a[r] = g[r < height ? r : 0];
        }
        table.add_product(x, height, out + row * layer.features);
      }
    };
  });
}

template <class T>
void dense_by_class(const Layer& layer, const Reader<T>& reader, int threads,
                    const Gradients& out) {
  constexpr int64_t kSlab = 128;  // Rows whose part of the tile is held at once.
  const int64_t d = layer.features;
  std::vector<Strips<T>> slabs;
  for (int64_t row = 0; out.weight && row < layer.rows; ++row) {
    if (row % kSlab == 0) slabs.emplace_back(kSlab, d);
    slabs.back().set(row % kSlab, reader.empty(row) ? nullptr : layer.row<T>(row));
  }
  share_tasks(ceil_div(layer.classes, kTile), threads, [&] {
    return [&, spread = Spreader<T>(layer, reader), g = Aligned<T>(kSlab * kPitch<T>),
            sums = Aligned<T>((kTile + 1) * d)](int64_t task) mutable {
      const int64_t begin = task * kTile, width = std::min<int64_t>(kTile, layer.classes - begin);
      T by_bias[kTile] = {};
      std::fill_n(sums.get(), width * d, 0);
      for (int64_t first = 0; first < layer.rows; first += kSlab) {
        Operands<T> x{{}, kPitch<T>, nullptr, 0, std::min(kSlab, layer.rows - first)};
        for (int i = 0; i < x.depth; ++i) {
          spread(first + i, begin, begin + width, &g[i * kPitch<T>]);
          for (int j = 0; out.bias && j < kTile; ++j) by_bias[j] += g[i * kPitch<T> + j];
        }
        for (int j = 0; out.weight && j < width; j += kTall) {
          for (int r = 0; r < kTall; ++r) x.a[r] = &g[std::min(j + r, kTile - 1)];
          slabs[first / kSlab].add_product(x, std::min<int64_t>(kTall, width - j), &sums[j * d]);
        }
      }
      if (out.bias) std::copy_n(by_bias, width, static_cast<T*>(out.bias) + begin);
      for (int j = 0; out.weight && j < width; ++j)
        write_class(layer, out, begin + j, true, &sums[kTile * d], [&](T* sum) {
          for (int64_t f = 0; f < d; ++f) sum[f] += sums[j * d + f];
        });
    };
  });
}

}  // namespace

template <class T>
void dense_gradients(const Layer& layer, const Reader<T>& reader, int threads,
                     const Gradients& out) {
  if (out.input) dense_by_input(layer, reader, threads, static_cast<T*>(out.input));
  if (out.weight || out.bias) dense_by_class(layer, reader, threads, out);
}
template void dense_gradients(const Layer&, const Reader<float>&, int, const Gradients&);
template void dense_gradients(const Layer&, const Reader<double>&, int, const Gradients&);

}  // namespace linear
