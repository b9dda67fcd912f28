"""The paper's implementations of the familywise loss, which its figures compare.

Each takes logits (N, K) and class indices (N), and returns the mean loss. With the logits sorted
in descending order, H_kappa is `(z_1 + ... + z_kappa - 1) / kappa`, and tau is its maximum.
They are meant for finite logits. For training, use `familywise_loss`. Only `naive` can be traced
or transformed; `torch.compile` leaves the others out of its graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _private
from ._backends import cpu
from ._backends.cpu.operands import kernels, problem
from ._losses.compute import compute
from ._losses.familywise import Familywise
from ._spec import COUNT, CUT, FIELDS, PEAK, TAU, Forward, Spec
from ._support import estimate_support_size

__all__ = ["heaps", "naive", "partition", "topk", "topk_ada"]

_FIRST_K, _GROWTH = 100, 10


def naive(input: Tensor, target: Tensor) -> Tensor:
    """Appendix D: sort each row, and let autograd differentiate the maximum of H_kappa."""
    _check(input, target)
    if not _private.is_traced(input, target):  # In a graph, `gather` checks the labels.
        _checks.require_labels_in_range(target, input.shape[1], ignore_index=0)
    tau = _h(input.sort(1, descending=True).values).max(1).values
    return (1 + tau - input.gather(1, target.long()[:, None])[:, 0]).mean()


def partition(input: Tensor, target: Tensor) -> Tensor:
    """Theorem 4: a binary search over kappa that partitions in linear time. Runs on the CPU."""
    return _on_cpu("partition", input, target)


def heaps(input: Tensor, target: Tensor) -> Tensor:
    """Sections 4.1 and 4.2: a heap of truncated heaps, and a single-pass backward, on the CPU."""
    return _on_cpu("heaps", input, target)


def topk(input: Tensor, target: Tensor) -> Tensor:
    """Section 4.3: `torch.topk`, with k = 100 and then tenfold until H_kappa has turned."""
    return _run(lambda spec, logits: _top(spec, logits, _FIRST_K), _scatter, input, target)


def topk_ada(input: Tensor, target: Tensor) -> Tensor:
    """Section 4.3: as `topk`, but k starts at twice the estimate of Theorem 5."""

    def search(spec: Spec, logits: Tensor) -> tuple[Tensor, Tensor]:
        estimate = estimate_support_size(logits, method="theorem5").nan_to_num(1.0)
        return _top(spec, logits, 2 * int(estimate.max().ceil()))

    return _run(search, _scatter, input, target)


class _Baseline(NamedTuple):
    """A search for each row's state, and a backward pass."""

    search: Callable[[Spec, Tensor], tuple[Tensor, Tensor | None]]
    backward: Callable[..., Tensor]

    def forward(self, spec: Spec, logits: Tensor, target: Any, weight: Tensor | None) -> Forward:
        _checks.require_labels_in_range(target, logits.shape[1], ignore_index=0)
        state, support = self.search(spec, logits)
        losses = 1 + state[TAU] + (state[PEAK] - logits.gather(1, target[:, None])[:, 0])
        return losses.mean(), state, support, len(logits)


def _check(input: Tensor, target: Tensor) -> None:
    _checks.check_floats("input", input)
    _checks.check_target(target, input)
    if input.ndim != 2:
        raise ValueError(f"the baselines need logits of shape (N, K), not {tuple(input.shape)}")
    _checks.check_classes(input.shape[1], input.shape)
    _checks.checked_labels(target, input.shape[:1], input)


def _run(
    search: Callable[[Spec, Tensor], tuple[Tensor, Tensor | None]],
    backward: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_run)(search, backward, input, target)
    _check(input, target)
    if _private.is_traced(input, target):
        raise RuntimeError(
            "of the baselines, only naive can be traced or transformed, or take tensors without "
            "memory of their own: use it or familywise_loss"
        )
    method: Any = _Baseline(search, backward)
    return compute(Familywise.name, input, target, method=method, reduction="mean")


def _on_cpu(kernel: str, input: Tensor, target: Tensor) -> Tensor:
    def search(spec: Spec, logits: Tensor) -> tuple[Tensor, None]:
        state = logits.new_empty((FIELDS, len(logits)), dtype=spec.dtype)
        getattr(kernels(), kernel)(problem(spec, logits, None, None, state, None))
        return state, None

    _check(input, target)
    return _run(search, cpu.backward, input.cpu(), target.cpu()).to(input.device)


def _h(descending: Tensor) -> Tensor:
    kappa = torch.arange(1, descending.shape[1] + 1, device=descending.device)
    return (descending.cumsum(1) - 1) / kappa


def _top(spec: Spec, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The state, and the classes of the k largest logits, for the first k that is enough."""
    classes = logits.shape[1]
    while True:
        values, indices = logits.topk(min(k, classes), 1)
        peak = values[:, :1].to(spec.dtype)
        h = _h(values - peak)
        # By Proposition 3, H rises for as long as each new logit lies above it, and never again.
        count = (values - peak > h).sum(1, keepdim=True).clamp_min(1)
        if k >= classes or count.max() < k:
            break
        k *= _GROWTH
    cut = values.gather(1, count - 1).to(spec.dtype).nextafter(peak.new_tensor(-torch.inf))
    fields = [peak, h.gather(1, count - 1), cut, count, torch.ones_like(peak)]
    return torch.stack(fields).squeeze(2), indices


def _scatter(
    spec: Spec,
    logits: Tensor,
    target: Tensor,
    weight: None,
    state: Tensor,
    indices: Tensor,
    upstream: Tensor,
    divisor: float,
) -> Tensor:
    scale = upstream / divisor
    inside = logits.gather(1, indices) > state[CUT, :, None]
    levels = (inside * (scale / state[COUNT, :, None])).to(logits.dtype)
    gradient = torch.zeros_like(logits).scatter_(1, indices, levels)
    return gradient.scatter_add_(
        1, target[:, None], (-scale).to(logits.dtype).expand(len(logits), 1)
    )
