"""The vocabulary that the public functions, autograd and the backends share.

Below the public functions, logits have shape (N, K) or (N, K, inner). A *row* is the K logits of
one sample. A target is *labels* (int64, one per row), *proportions* (shaped as the logits) or None.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Kinds of loss. csrc/problem.h mirrors these and the fields.
FAMILYWISE, SPARSEMAX, FITZPATRICK_SPARSEMAX, LOGISTIC, FITZPATRICK_LOGISTIC = range(5)

# Fields of the state that a forward pass leaves for each row:
#   PEAK   the largest logit, or NaN if the row is not finite
#   TAU    the threshold (lambda, for the logistic losses), relative to the peak
#   CUT    a number that the support's logits exceed and no others do
#   COUNT  the size of the support, kappa-bar
#   SHARE  the sum of the target, after smoothing and class weights
PEAK, TAU, CUT, COUNT, SHARE = range(5)
FIELDS = 5

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


class Spec(NamedTuple):
    """A loss, and the options of one call. `dtype` is what sums and results are kept in."""

    kind: int
    dtype: torch.dtype
    ignore_index: int = -100
    smoothing: float = 0.0
    reduction: str = "none"


# The reduced loss, the state, the backend's own record of the support, and the reduction's divisor.
Forward = tuple[Tensor, Tensor, Tensor, Tensor | float]


class Method(Protocol):
    """A way to compute a loss and its gradient."""

    def forward(
        self, spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None
    ) -> Forward: ...

    def backward(
        self,
        spec: Spec,
        logits: Tensor,
        target: Tensor | None,
        weight: Tensor | None,
        state: Tensor,
        support: Tensor,
        upstream: Tensor,
        divisor: Tensor | float,
    ) -> Tensor: ...


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def row_shape(logits: Tensor) -> tuple[int, ...]:
    shape = logits.shape
    return (shape[0],) if len(shape) == 2 else (shape[0], shape[2])


def is_spread(spec: Spec, target: Tensor | None) -> bool:
    """Whether the target has a share on more classes than a label."""
    return target is not None and (target.is_floating_point() or spec.smoothing != 0)


def threshold_mass(kind: int) -> int:
    """The Fitzpatrick sparsemax loss projects (z + y) / 2, which is z + y at twice the mass."""
    return 2 if kind == FITZPATRICK_SPARSEMAX else 1
