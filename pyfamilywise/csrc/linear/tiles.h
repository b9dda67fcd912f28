// What the sparse and the dense backward pass share.
#pragma once

#include "reader.h"

namespace linear {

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

// Calls make_worker(first, last) on each thread with its range of rows, then worker(begin, end) on
// each tile of classes in turn.
template <class T, class MakeWorker>
void share_rows(const Layer& layer, int64_t tile, int threads, T* by_input,
                MakeWorker make_worker) {
  run_tasks(threads, threads, [&] {
    return [&](int64_t part) {
      const int64_t first = layer.rows * part / threads, last = layer.rows * (part + 1) / threads;
      std::fill(by_input + first * layer.features, by_input + last * layer.features, 0);
      auto worker = make_worker(first, last);
      for (int64_t begin = 0; first < last && begin < layer.classes; begin += tile)
        worker(begin, std::min(begin + tile, layer.classes));
    };
  });
}

// Writes class k's row of the weight's gradient. If `any`, add(sum) adds G's part to it.
template <class T, class Add>
INLINE void write_class(const Layer& layer, const Gradients& out, int64_t k, bool any, T* scratch,
                        Add add) {
  if (out.places ? out.places[k] < 0 : !any && out.zeroed && !out.per_class) return;
  const Line line = out.weight.row(out.places ? out.places[k] : k);
  T* const sum = line.place(0, scratch);
  const T* const common = static_cast<const T*>(out.per_feature);
  const T factor = common ? static_cast<const T*>(out.per_class)[k] : 0;
  for_vectors<T>(layer.features, [&](int f, int m) INLINE_LAMBDA {
    store(sum + f, common ? factor * load(common + f, m) : Vec<T>{}, m);
  });
  if (any) add(sum);
  if (sum == scratch) line.write(0, layer.features, sum);
}

// dense_gradient.cpp
template <class T>
void dense_gradients(const Layer& layer, const Reader<T>& reader, int threads,
                     const Gradients& out);

}  // namespace linear
