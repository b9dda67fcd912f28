// The fused output layer's kernels. torch does the matrix products between them.
#include "kernels.h"
#include "search.h"

namespace {

template <class T>
void sift_row(const Shortlist& list, int64_t row, Search<T>& search, const Line& tile,
              int64_t width, int64_t first_class, const T* bias, T error, T rounding) {
  T* const values = static_cast<T*>(list.values) + row * list.capacity;
  T* const bounds = static_cast<T*>(list.bounds) + 2 * row;
  int32_t* const classes = list.classes + row * list.capacity;
  const int before = list.sizes[row];
  search.resume(before, bounds[0], bounds[1]);
  std::copy_n(values, before, search.values.get());
  std::copy_n(classes, before, search.indices.get());

  alignas(64) T block[kBlock];
  for_blocks(0, width, [&](int64_t first, int n) INLINE_LAMBDA {
    const T* z = tile.read(first, n, block);
    if (bias) {
      Vec<T> high{}, low{};
      for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
        const Vec<T> product = load(z + i, m);
        high = vmax(high, product), low = vmin(low, product);
        store(block + i, product + load(bias + first + i, m), m);
      });
      z = block;
      // Both a logit and the bound that it is compared with can be off, hence the 2.
      if (rounding != 0)
        search.slack =
            max_or_nan(search.slack, 2 * (error + rounding * lane_max(vmax(high, -low))));
    }
    search.feed(z, n, first_class + first);
  });
  if (search.size != before || width > kBlock) search.prune();

  const bool finite = search.peak < kInf<T> && std::isfinite(search.slack);
  const bool fits = search.size <= list.capacity && search.spilled == -kInf<T>;
  list.sizes[row] = finite && fits ? search.size : -1;
  if (list.sizes[row] < 0) return;
  bounds[0] = search.lower, bounds[1] = search.slack;
  std::copy_n(search.values.get(), search.size, values);
  std::copy_n(search.indices.get(), search.size, classes);
}

}  // namespace

// Adds a tile of logits, tile + bias, to each row's candidates. With screening, each of the tile's
// numbers x is within error[row] + rounding * |x| of the truth.
void sift(const Shortlist& list, const Tensor& tile, int64_t first_class, const void* bias,
          const float* error, double rounding) {
  const int64_t width = tile.classes;
  const Plan plan(list.rows, width);
  with_compute_type(list.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(plan.tasks, list.threads, [&] {
      return [&, search = Search<T>(list.capacity + width)](int64_t task) mutable {
        for (int64_t row = plan.first_row(task); row < plan.first_row(task + 1); ++row)
          if (list.sizes[row] >= 0)
            sift_row<T>(list, row, search, tile.row(row), width, first_class,
                        static_cast<const T*>(bias), error ? error[row] : 0, rounding);
      };
    });
  });
}

// Replaces each candidate's value by the float32 product of its input row and its weight row.
void rescore(const Shortlist& list, const Tensor& input, const Tensor& weight) {
  const int64_t features = input.classes;
  run_tasks(list.rows, list.threads, [&] {
    return [&, scratch = allocate<float>(2 * features)](int64_t row) {
      const float* h = input.row(row).read(0, features, &scratch[0]);
      for (int64_t at = row * list.capacity; at < row * list.capacity + list.sizes[row]; ++at) {
        const float* w = weight.row(list.classes[at]).read(0, features, &scratch[features]);
        Vec<float> sum{};
        for_vectors<float>(
            features, [&](int i, int m) INLINE_LAMBDA { sum += load(h + i, m) * load(w + i, m); });
        static_cast<float*>(list.values)[at] = lane_sum(sum);
      }
    };
  });
}

// Rounds each row, less `centre`, to bfloat16. `measures` (3, rows) gets the centred row's norm,
// the norm of its rounding error, and its product with `probe`.
void round_centred(const Tensor& matrix, const float* centre, const float* probe, Bfloat16* rounded,
                   float* measures, int threads) {
  const int64_t rows = matrix.inner, features = matrix.classes;
  const Plan plan(rows, features);
  run_tasks(plan.tasks, threads, [&] {
    return [&, scratch = allocate<float>(features)](int64_t task) {
      for (int64_t row = plan.first_row(task); row < plan.first_row(task + 1); ++row) {
        const float* x = matrix.row(row).read(0, features, scratch.get());
        Vec<float> norm{}, error{}, product{};
        for_vectors<float>(features, [&](int i, int m) INLINE_LAMBDA {
          const Vec<float> centred = load(x + i, m) - load(centre + i, m);
          const Vec<uint32_t> high = ((Vec<uint32_t>)centred + 0x8000) >> 16;
          const auto narrow =
              __builtin_convertvector(high, VectorOf<uint16_t, kLanes<float>>::type);
          std::memcpy(static_cast<void*>(rounded + row * features + i), &narrow, 2 * m);
          const Vec<float> lost = centred - (Vec<float>)(high << 16);
          norm += centred * centred, error += lost * lost, product += centred * load(probe + i, m);
        });
        measures[row] = std::sqrt(lane_sum(norm));
        measures[rows + row] = std::sqrt(lane_sum(error));
        measures[2 * rows + row] = lane_sum(product);
      }
    };
  });
}
