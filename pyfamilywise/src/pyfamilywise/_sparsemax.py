"""Sparsemax, on the threshold kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _backends, _checks, _formulas
from ._ops import Operator
from ._spec import Spec, search_spec


def sparsemax(input: Tensor, dim: int = -1, *, temperature: float = 1.0) -> Tensor:
    """The Euclidean projection onto the simplex (Martins and Astudillo, 2016).

    It is `max(z - tau, 0)` along `dim`, with the threshold tau at which that sums to 1. The result
    has the shape and dtype of `input`. At a `temperature` T, it is `sparsemax(input / T)`.

    Example:
        >>> sparsemax(torch.tensor([1.0, 0.8, 0.1, -1.0]))
        tensor([0.6000, 0.4000, 0.0000, 0.0000])
    """
    logits = _checks.as_rows(input, dim)
    spec = search_spec(logits, _checks.check_temperature(temperature))
    return _project(spec, logits)[0].reshape(input.shape)


def _forward(spec: Spec, logits: Tensor) -> tuple[Tensor, ...]:
    _checks.check_operands(spec, logits, None, None)
    backend = _backends.select(logits)
    rows, state, support, _ = backend.forward(spec, logits, None, None)
    # With no target, the gradient of the sparsemax loss is sparsemax itself.
    shares = backend.backward(spec, logits, None, None, state, support, torch.ones_like(rows), 1.0)
    return shares, state.contiguous(), support.contiguous()


def _fake_forward(spec: Spec, logits: Tensor) -> tuple[Tensor, ...]:
    return torch.empty_like(logits), *_autograd.fake_forward(spec, logits)[1:]


def _backward(
    spec: Spec, logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor
) -> Tensor:
    _checks.check_as_traced("a gradient", upstream, logits.shape, upstream.dtype)
    return _backends.select(logits).sparsemax_backward(spec, logits, state, support, upstream)


def _backward_formula(
    spec: Spec, logits: Tensor, state: Tensor, _support: Tensor, upstream: Tensor
) -> Tensor:
    return _formulas.sparsemax_backward(spec, logits, state, upstream)


def _pull_back(spec: Spec, saved: Sequence[Tensor], upstream: Tensor, _needs: Any) -> tuple[Tensor]:
    return (_jacobian(spec, *saved, upstream),)


def _push_forward(spec: Spec, saved: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
    return _jacobian(spec, *saved, tangents[0])


_project = Operator(
    "sparsemax", Spec, "Tensor logits", "(Tensor, Tensor, Tensor)", _forward, _fake_forward
)
_project.differentiate(_pull_back, _push_forward)
_project.map_over_rows((0,), (0, 1, 0))

_jacobian = Operator(
    "sparsemax_backward",
    Spec,
    f"Tensor logits, {_autograd.SAVED}",
    "Tensor",
    _backward,
    _autograd.fake_gradient,
)
_jacobian.differentiate_as(_backward_formula)
_jacobian.map_over_rows((0, 1, 0, 0), (0,))
