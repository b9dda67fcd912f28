// The kernels that module.cpp exposes. Each T is a compute type, float or double.
#pragma once

#include "problem.h"

// Calls body(T{}) with the compute type.
template <class Body>
auto with_compute_type(bool wide, Body body) {
  return wide ? body(double{}) : body(float{});
}

// forward.cpp. Fills the state, the support and, unless it is null, `losses`.
// Proportions must be non-negative and sum to within `tolerance` of 1, unless the loss is uniform.
Totals forward(const Problem& problem, void* losses, double tolerance);

// backward.cpp. `zeroed` says that the gradient's memory already holds zeros.
void backward(const Problem& problem, const Upstream& upstream, const Tensor& gradient,
              bool zeroed);
void sparsemax_backward(const Problem& problem, const Tensor& upstream, const Tensor& gradient,
                        bool zeroed);

// across_rows.cpp. The familywise loss with labels, one row to a lane.
bool suits_across_rows(const Problem& problem);
Totals forward_across_rows(const Problem& problem, void* losses);
void backward_across_rows(const Problem& problem, const Upstream& upstream, const Tensor& gradient);

// baselines.cpp. The paper's searches, which fill the state.
void partition_search(const Problem& problem);
void heaps_search(const Problem& problem);
