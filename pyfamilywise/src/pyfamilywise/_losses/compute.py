"""From a public loss's arguments to its result."""

from typing import Any

import torch
from torch import Tensor

from .. import _autograd, _checks
from .._sharded import is_dtensor
from .._spec import Method, Spec, compute_dtype


def compute(
    name: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    method: Method | None = None,
    **options: Any,
) -> Tensor:
    """Check the arguments, bring them to rank 2 or 3, and give the result cross entropy's form.

    `options` are fields of `Spec`. A `method` stands in for the backend.
    """
    _checks.check_floats("input", input)
    _checks.check_target(target, input)
    shape, dtype = input.shape, input.dtype
    rank = len(shape)
    if rank == 0:
        raise ValueError("input must have a dimension of classes, but has shape ()")
    classes = shape[1] if rank > 1 else shape[0]
    _checks.check_classes(classes, shape)
    rows = (shape[0],) if rank == 2 else () if rank == 1 else (shape[0], *shape[2:])

    proportions = target.is_floating_point()
    if proportions:
        _checks.check_floats("target", target)
        dtype = torch.promote_types(dtype, target.dtype)
    spec = _checks.checked_spec(Spec(name, compute_dtype(dtype), **options))
    if proportions:
        _checks.check_proportions(target, input, spec.ignore_index)
    else:
        one_label = rank == 1 and target.shape == (1,)  # Cross entropy allows this.
        target = _checks.checked_labels(target[0] if one_label else target, rows, input)
    if weight is not None:
        weight = _checks.checked_weight(weight, classes, input, spec.dtype)

    if rank == 1:
        input, target = input[None], target[None]
    plain = type(input) is type(target) is Tensor
    if not plain and (is_dtensor(input) or is_dtensor(target)):
        from .._sharded import plain_losses

        loss = plain_losses.loss(spec, input, target, weight)
    else:
        if rank > 3:
            input, target = input.flatten(2), target.flatten(2 if proportions else 1)
        loss = _autograd.loss(spec, input, target, weight, method)
    if spec.reduction == "none" and rank != 2:
        loss = loss.reshape(rows)
    return loss if dtype is spec.dtype or _checks.autocasting(input) else loss.to(dtype)
