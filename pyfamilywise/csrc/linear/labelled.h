// The rows that have a label, and those labels' losses.
#pragma once

#include "entries.h"

namespace linear {

// The rows with a label. The others' results are set to zero.
template <class T>
std::vector<int64_t> labelled_rows(const Layer& layer, const Labels& labels, const Retrieved& out) {
  std::fill_n(static_cast<T*>(out.losses), layer.rows * labels.width, 0);
  std::fill_n(static_cast<T*>(out.normaliser), layer.rows * 2, 0);
  std::fill_n(out.lists.sizes, layer.rows, 0);
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < layer.rows; ++row)
    if (labels.any(row)) rows.push_back(row);
  return rows;
}

// Stores a row's normaliser, peak + rest, and its labels' losses. A label among the `known` logits
// takes the very number that the normaliser was found from, so that its loss can be exactly 0.
template <class T>
void store_losses(const Layer& layer, const Labels& labels, int64_t row, T peak, double rest,
                  const Entries<T>& known, const Retrieved& out) {
  T* const normaliser = static_cast<T*>(out.normaliser) + 2 * row;
  normaliser[0] = peak, normaliser[1] = rest;
  for (int64_t l = 0; l < labels.width; ++l) {
    if (labels.of(row)[l] == labels.padding) continue;
    const uint32_t label = labels.of(row)[l];
    T z;
    if (const int place = known.find(label); place >= 0)
      z = known.values[place];
    else
      score(layer, row, &label, 1, &z), cap(layer, &z, 1);
    static_cast<T*>(out.losses)[row * labels.width + l] = std::max(double(peak) - z + rest, 0.0);
  }
}

template <class T>
void store_not_finite(const Layer& layer, const Labels& labels, int64_t row, const Retrieved& out) {
  out.lists.sizes[row] = -1;
  store_losses<T>(layer, labels, row, kNaN<T>, kNaN<double>, {}, out);
}

// Calls body(i, scratch) for i < count, on all threads unless that is little work at `cost` each.
template <class T, class Body>
void for_rows(const Layer& layer, int64_t count, int64_t cost, Body body) {
  run_tasks(count, count * cost < 1 << 14 ? 1 : layer.threads, [&] {
    return [&, scratch = GrowingEntries<T>()](int64_t i) mutable { body(i, scratch); };
  });
}

}  // namespace linear
