"""The vocabulary that the public functions, autograd and the backends share.

Below the public functions, logits have shape (N, K) or (N, K, inner). A *row* is the K logits of
one sample. A target is *labels* (int64, one per row), *proportions* (shaped as the logits) or None.
"""

import abc
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

# Fields of the state that a forward pass leaves for each row. csrc/problem.h mirrors them.
#   PEAK   the largest logit, or NaN if the row is not finite
#   TAU    the threshold (lambda, for the logistic losses), relative to the peak
#   CUT    a number that the support's logits exceed and no others do
#   COUNT  the size of the support, kappa-bar
#   SHARE  the sum of the target, after smoothing and class weights
PEAK, TAU, CUT, COUNT, SHARE = range(5)
FIELDS = 5

REDUCTIONS = ("none", "mean", "sum")


class Spec(NamedTuple):
    """A loss, and the options of one call. `dtype` is what sums and results are kept in.

    The operators' schemas follow these fields, and the kernels read them by name.
    """

    name: str
    dtype: torch.dtype
    ignore_index: int = -100
    smoothing: float = 0.0
    reduction: str = "none"
    temperature: float = 1.0

    @property
    def loss(self) -> "Loss":
        return _LOSSES[self.name]

    @property
    def wide(self) -> bool:
        return self.dtype is torch.float64

    @property
    def mass(self) -> float:
        """What the logits' excess over the threshold sums to."""
        return _LOSSES[self.name].mass * self.temperature


class Summary(NamedTuple):
    """What a pass over the logits finds. Each tensor has a class dimension of size 1."""

    peak: Tensor
    tau: Tensor  # Relative to the peak. An `exponential` loss finds its own.
    squares: Tensor  # The squared norm of the projection. An `exponential` loss has none.
    share: Tensor  # The sum of the target's shares s.
    gap: Tensor  # The sum of `s * (peak - z)`.


class Loss(abc.ABC):
    """A loss's traits, which kernels branch on, and its formulas in torch.

    Its gradient is a prediction less the target. A subclass is found by its `name`.
    """

    name: ClassVar[str]
    # The prediction is dense and made of exponentials, so there is no threshold to search for.
    exponential: ClassVar[bool] = False
    # The prediction is level on the support. The loss is then linear in the target, which need
    # not sum to 1.
    uniform: ClassVar[bool] = False
    # The prediction depends on the target as well as on the logits.
    target_aware: ClassVar[bool] = False
    # The threshold's mass at a temperature of 1.
    mass: ClassVar[float] = 1.0

    def __init_subclass__(cls) -> None:
        _LOSSES[cls.name] = cls()

    @abc.abstractmethod
    def value(
        self, spec: Spec, logits: Tensor, target: Tensor, row: Summary
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss and its TAU."""

    @abc.abstractmethod
    def prediction(
        self, spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
    ) -> Tensor:
        """A distribution for each row, as a differentiable expression."""

    @abc.abstractmethod
    def slope(self, spec: Spec, logits: Tensor, target: Tensor, state: Tensor) -> Tensor:
        """The derivative by each of the target's shares, plus its logit relative to the peak."""


_LOSSES: dict[str, Loss] = {}

# The reduced loss, the state, the backend's own record of the support, and the reduction's divisor.
# The record may be None for a reduced loss.
Forward = tuple[Tensor, Tensor, Any, Tensor | float]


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


def search_spec(logits: Tensor, mass: float = 1.0) -> Spec:
    """With no target, this finds the threshold alone, and its gradient is sparsemax."""
    return Spec("sparsemax", compute_dtype(logits.dtype), temperature=mass)


def row_shape(logits: Tensor) -> tuple[int, ...]:
    shape = logits.shape
    return (shape[0],) if len(shape) == 2 else (shape[0], shape[2])


def is_spread(spec: Spec, target: Tensor | None) -> bool:
    """Whether the target has a share on more classes than a label."""
    return target is not None and (target.is_floating_point() or spec.smoothing != 0)
