// Work is cut into tasks by the input's shape alone, never by the number of threads, and partial
// results are added in task order. So any number of threads gives the same bits.
#pragma once

#include <atomic>
#include <new>

#include "tensor.h"

#ifdef CALL_GOMP
// What GCC makes of `#pragma omp parallel`. Clang's pragma cannot use GNU's runtime.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}
#endif

// Calls make_worker() once on each thread, then worker(task) for each of that thread's tasks. The
// threads are torch's own, since both link the one OpenMP runtime that is already loaded. Each gets
// one range of tasks, as in torch's kernels, so a row stays in the cache of the core that made it.
template <class MakeWorker>
void run_tasks(int64_t tasks, [[maybe_unused]] int threads, MakeWorker make_worker) {
  std::atomic<bool> out_of_memory{false};
  auto work = [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    try {
      auto worker = make_worker();
      for (int64_t task = begin; task < end; ++task) worker(task);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  if (tasks > 1 && threads > 1) {
#ifdef CALL_GOMP
    auto share = [&] {
      const int part = omp_get_thread_num(), parts = omp_get_num_threads();
      work(tasks * part / parts, tasks * (part + 1) / parts);
    };
    GOMP_parallel([](void* f) { (*static_cast<decltype(share)*>(f))(); }, &share, threads, 0);
#else
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
    for (int part = 0; part < threads; ++part)
      work(tasks * part / threads, tasks * (part + 1) / threads);
#endif
  } else {
    work(0, tasks);
  }
  if (out_of_memory) throw std::bad_alloc();
}

// Tasks of whole rows, or, where a few long rows could not keep the threads busy, of segments.
struct Plan {
  int64_t rows, classes, rows_per_task, tasks, segment, segments;

  Plan(int64_t rows, int64_t classes) : rows(rows), classes(classes) {
    constexpr int64_t kTaskCost = 1 << 15, kRowCost = 200, kLeastSegment = 1 << 16,
                      kMostSegments = 64;
    rows_per_task = ceil_div(kTaskCost, classes + kRowCost);
    tasks = ceil_div(rows, rows_per_task);
    const int64_t possible = std::min(classes / kLeastSegment, kMostSegments);
    segment = possible > rows ? ceil_div(classes, possible * kBlock) * kBlock : classes;
    segments = ceil_div(classes, segment);
  }
  int64_t first_row(int64_t task) const { return std::min(rows, task * rows_per_task); }
  int64_t first_class(int64_t part) const { return std::min(classes, part * segment); }
};
