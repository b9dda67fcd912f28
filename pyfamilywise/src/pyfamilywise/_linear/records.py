"""What the fused layer and the backends hand each other.

There are N rows of D features and K classes. Labels are int64 of shape (N, L), padded with
`ignore_index`, and a row of padding alone is ignored. Numbers are float32, or float64 for a weight
of float64.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._spec import compute_dtype


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        """What sums and results are kept in."""
        return compute_dtype(self.weight.dtype)


class Options(NamedTuple):
    """The options that reach the kernels. A `softcap` of 0 is none."""

    ignore_index: int = -100
    smoothing: float = 0.0
    softcap: float = 0.0
    sparse_grad: bool = False
    temperature: float = 1.0
    sampled: bool = False  # Whether a sample of the softmax is retrieved, or else the support.
    samples: int = 0


class Lists(NamedTuple):
    """Each row's retrieved classes. Their shares add up to 1.

    Attributes:
        sizes: (N) int32. It is 0 for an ignored row, and -1 for one whose logits are not finite.
        classes: (N, W) int32. A row starts with its classes, in rising order. Where more than W
            were retrieved, bit b of word i says instead whether class 32 i + b is one of them.
        shares: (N, W), or None for equal shares. With shares, no row has more than W classes.
    """

    sizes: Tensor
    classes: Tensor
    shares: Tensor | None


class Retrieved(NamedTuple):
    """A row's *normaliser* is its logsumexp in cross entropy, and `T + tau` in the familywise loss.

    Attributes:
        losses: (N, L). The normaliser less each label's logit, and 0 for padding.
        normaliser: (N, 2). A logit near the row's top, and what to add to it. Their sum would
            lose accuracy at a large common offset.
    """

    losses: Tensor
    normaliser: Tensor
    lists: Lists


class LogitGradient(NamedTuple):
    """Each row's list times its `scale` (N), less `label_scale` (N, L) on its labels.

    The outer product of `per_class` (K) and `per_feature` (D), if any, is added to the weight's
    gradient.
    """

    lists: Lists | None
    scale: Tensor | None
    label_scale: Tensor
    per_class: Tensor | None = None
    per_feature: Tensor | None = None


class Needs(NamedTuple):
    input: bool
    weight: bool
    bias: bool


Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def empty_retrieved(layer: Layer, labels: Tensor, options: Options, draws: bool) -> Retrieved:
    """Shapes depend on shapes alone. On a CPU, pages that no list reaches are never touched."""
    rows, classes, dtype = labels.shape[0], layer.weight.shape[0], layer.dtype
    width: Any = (classes + 31) // 32
    if options.sampled:
        width = torch.sym_min(options.samples + 1, classes) if draws else 0
    lists = Lists(
        labels.new_empty(rows, dtype=torch.int32),
        labels.new_empty((rows, width), dtype=torch.int32),
        labels.new_empty((rows, width), dtype=dtype) if draws else None,
    )
    losses = labels.new_empty(labels.shape, dtype=dtype)
    return Retrieved(losses, losses.new_empty((rows, 2)), lists)


class LinearBackend(Protocol):
    """The fused layer's kernels on one kind of device."""

    def support(self, layer: Layer, labels: Tensor, options: Options) -> Retrieved: ...

    def sample(
        self, layer: Layer, labels: Tensor, options: Options, seed: Tensor | None
    ) -> Retrieved:
        """Without a seed, the lists are left empty."""

    def top(self, layer: Layer, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row of `excluded` is sorted, is padded with -1, and leaves k classes or more."""

    def gradients(
        self, layer: Layer, labels: Tensor, options: Options, g: LogitGradient, needs: Needs
    ) -> Gradients:
        """The weight's gradient has the weight's dtype, and is sparse under `sparse_grad`."""
