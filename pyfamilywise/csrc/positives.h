// The classes that have a share of a row's target. The Fitzpatrick losses treat them apart.
#pragma once

#include <vector>

#include "elementary.h"

template <class T>
class Positives {
 public:
  std::vector<T> logit, share;  // The first size() of each count.
  std::vector<uint32_t> place;  // Within the range that it was added from.

  int64_t size() const { return size_; }
  void clear() { size_ = 0; }
  void add(T z, T y) { make_room(), logit[size_] = z, share[size_++] = y; }

  // Adds each i < n whose y is positive, whose z is not masked, and whose z + y reaches `least`.
  INLINE void add(const T* z, const T* y, int n, T least = -kInf<T>) {
    for_vectors<T>(n, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> shares = load(y + i, m);
      unsigned bits = above(shares, Vec<T>{});
      if (!bits) return;
      const Vec<T> logits = load(z + i, m);
      bits &= above(logits, splat(-kInf<T>)) & ~above(splat(least), logits + shares);
      if (!bits) return;
      make_room();
      pack(&logit[size_], &place[size_], logits, indices_from<T>(i), bits);
      size_ += pack(&share[size_], &place[size_], shares, indices_from<T>(i), bits);
    });
  }

 private:
  int64_t size_ = 0;

  INLINE void make_room() {
    if (size_t(size_ + kLanes<T>) < logit.size()) return;
    const size_t room = 2 * (size_ + kLanes<T>);
    logit.resize(room), share.resize(room), place.resize(room);
  }
};
