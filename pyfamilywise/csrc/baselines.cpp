// The paper's two CPU searches for the kappa that maximises H_kappa = (sum of the top kappa - 1) /
// kappa.
#include <functional>
#include <optional>

#include "kernels.h"
#include "search.h"

namespace {

// The top `count` logits. H rises with one more logit exactly if that logit is above H.
template <class T>
struct Top {
  T peak;
  double sum = 0, count = 0;  // The sum is relative to the peak.

  double h() const { return (sum - 1) / count; }
  bool rises_with(T z) const { return count == 0 || double(z) - peak > h(); }
  void add(T z) { sum += double(z) - peak, ++count; }
};

// Theorem 4: a binary search over kappa, which partitions the remaining logits at their middle.
struct Partition {
  template <class T>
  static Top<T> search(const T* logits, int64_t n, std::vector<T>& work) {
    work.assign(logits, logits + n);
    Top<T> top{*std::max_element(work.begin(), work.end())};
    for (auto begin = work.begin(), end = work.end(); begin < end;) {
      const auto middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, std::greater<T>());
      Top<T> larger = top;
      std::for_each(begin, middle, [&](T z) { larger.add(z); });
      if (larger.rises_with(*middle))
        top = larger, top.add(*middle), begin = middle + 1;
      else
        end = middle;
    }
    return top;
  }
};

// Section 4.1: a heap for each chunk, and a heap of those heaps.
struct Heaps {
  template <class T>
  static Top<T> search(const T* logits, int64_t n, std::vector<T>& work) {
    for (int64_t kept = 100; kept < 10000; kept *= 10)
      if (const auto top = attempt(logits, n, kept, work)) return *top;
    return *attempt(logits, n, n, work);
  }

  // Keeps the largest `kept` logits of each chunk. Fails if H still rises when one of those runs
  // out.
  template <class T>
  static std::optional<Top<T>> attempt(const T* logits, int64_t n, int64_t kept,
                                       std::vector<T>& work) {
    struct Heap {
      T *begin, *end;
      bool truncated;
      bool operator<(const Heap& other) const { return *begin < *other.begin; }
    };
    const int64_t chunk = std::max<int64_t>(1024, std::sqrt(n));
    kept = std::min(kept, chunk);
    work.resize(ceil_div(n, chunk) * kept + chunk + kLanes<T>);
    std::vector<Heap> heaps;
    for (int64_t first = 0; first < n; first += chunk) {
      const int64_t length = std::min(chunk, n - first);
      T* const begin = work.data() + heaps.size() * kept;
      T* const end = begin + keep_largest(logits + first, length, kept, begin);
      std::make_heap(begin, end);
      heaps.push_back({begin, end, end - begin < length});
    }
    std::make_heap(heaps.begin(), heaps.end());

    Top<T> top{*heaps.front().begin};
    while (!heaps.empty() && top.rises_with(*heaps.front().begin)) {
      std::pop_heap(heaps.begin(), heaps.end());
      Heap& heap = heaps.back();
      top.add(*heap.begin);
      std::pop_heap(heap.begin, heap.end--);
      if (heap.begin != heap.end)
        std::push_heap(heaps.begin(), heaps.end());
      else if (heap.truncated)
        return std::nullopt;
      else
        heaps.pop_back();
    }
    return top;
  }

  // Writes the j largest logits for some j from 1 to `kept`, and returns j. An exact selection
  // would cost more than the whole heap that truncation is meant to save. So this keeps what lies
  // above the kept / 2-th largest of `kept` groups' maxima, and selects only if that is too many.
  template <class T>
  static int64_t keep_largest(const T* z, int64_t n, int64_t kept, T* to) {
    if (n <= 2 * kept) return std::copy(z, z + n, to), select(to, n, kept);
    std::copy(z, z + kept, to);
    for (int64_t first = kept; first + kept <= n; first += kept)
      for (int64_t i = 0; i < kept; ++i) to[i] = vmax(to[i], z[first + i]);
    std::nth_element(to, to + kept / 2, to + kept, std::greater<T>());
    const Vec<T> bound = splat(std::nextafter(to[kept / 2], -kInf<T>));
    int64_t size = 0;
    uint32_t unused[kLanes<T>];
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(z + i, m, -kInf<T>);
      size += pack(to + size, unused, x, Indices<T>{}, above(x, bound));
    });
    return select(to, size, kept);
  }

  template <class T>
  static int64_t select(T* z, int64_t n, int64_t kept) {
    if (n > kept) std::nth_element(z, z + kept, z + n, std::greater<T>());
    return std::min(n, kept);
  }
};

template <class Method>
void search_rows(const Problem& p) {
  const Plan plan(p.rows, p.classes);
  with_compute_type(p.wide, [&](auto zero) {
    using T = decltype(zero);
    run_tasks(plan.tasks, p.threads, [&] {
      return [&, scratch = allocate<T>(p.classes), work = std::vector<T>()](int64_t task) mutable {
        for (int64_t row = plan.first_row(task); row < plan.first_row(task + 1); ++row) {
          const T* z = p.logits.row(row).read(0, p.classes, scratch.get());
          // NaN has no order, and the standard algorithms may leave their range without one.
          const bool finite = std::isfinite(peak_of(z, p.classes));
          const Top<T> top = finite ? Method::search(z, p.classes, work)
                                    : Top<T>{kNaN<T>, kNaN<double>, kNaN<double>};
          p.at<T>(kPeak, row) = top.peak;
          p.at<T>(kTau, row) = top.h();
          p.at<T>(kCut, row) = cut_at(top.peak, top.h());
          p.at<T>(kCount, row) = top.count;
          p.at<T>(kShare, row) = 1;
        }
      };
    });
  });
}

}  // namespace

void partition_search(const Problem& problem) { search_rows<Partition>(problem); }
void heaps_search(const Problem& problem) { search_rows<Heaps>(problem); }
