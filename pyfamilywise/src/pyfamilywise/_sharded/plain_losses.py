"""The plain losses on DTensors. Each rank takes its own rows, or its own classes of them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .. import _autograd, _checks, _formulas
from .._linear.records import Options
from .._spec import Spec
from . import on_logits
from .dtensors import local_part, replicated, whole
from .shard import Shard


@torch.compiler.disable
def loss(spec: Spec, input: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """The arguments are checked, and the input has a dimension of rows."""
    if not isinstance(input, DTensor):
        return _of_rows(spec, input, whole(target), whole(weight))
    mesh, weight = input.device_mesh, whole(weight)
    placements = [Replicate() if p.is_partial() else p for p in input.placements]
    by_rows = [_without_classes(placement) for placement in placements]
    logits = local_part(input, mesh, placements)
    if target.is_floating_point():
        own_target = local_part(target, mesh, placements)
    else:
        target = whole(target)
        _checks.require_labels_in_range(target, input.shape[1], spec.ignore_index)
        own_target = local_part(target, mesh, by_rows)

    unreduced = spec._replace(reduction="none")
    if splits := [dim for dim, placement in enumerate(placements) if placement.is_shard(1)]:
        if not spec.loss.uniform or len(splits) > 1:
            raise ValueError(
                "only familywise_loss takes logits whose classes are sharded, and along one "
                f"dimension of the mesh, but {spec.name}_loss was given {input.placements}"
            )
        shard = Shard.of(mesh.get_group(splits[0]), logits.shape[1], logits.device)
        losses = _over_shards(shard, spec, logits, own_target, weight)
    elif target.is_floating_point():
        losses = _failing_together(input, lambda: _of_rows(unreduced, logits, own_target, weight))
    else:
        losses = _of_rows(unreduced, logits, own_target, weight)

    rows = torch.empty((input.shape[0], *input.shape[2:]), device="meta")
    losses = DTensor.from_local(
        losses.contiguous(), mesh, by_rows, shape=rows.shape, stride=rows.stride()
    )
    if spec.reduction == "none":
        return losses
    return replicated(_formulas.reduce(spec, whole(losses), target, weight)[0], mesh)


def _of_rows(spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    rows = (logits.shape[0], *logits.shape[2:])
    if logits.ndim > 3:
        logits, target = logits.flatten(2), target.flatten(2 if target.is_floating_point() else 1)
    losses = _autograd.loss(spec, logits, target, weight, None)
    return losses.reshape(rows) if spec.reduction == "none" else losses


def _without_classes(placement: Placement) -> Placement:
    if placement.is_replicate() or placement.is_shard(1):
        return Replicate()
    if type(placement) is not dtensor.Shard:
        raise ValueError(f"input must be placed as Shard, Replicate or Partial, not {placement!r}")
    return dtensor.Shard(max(placement.dim - 1, 0))


def _over_shards(
    shard: Shard, spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    rows = (logits.shape[0], *logits.shape[2:])

    def table(x: Tensor) -> Tensor:
        return x.movedim(1, -1).reshape(math.prod(rows), shard.size).to(spec.dtype)

    target = table(target) if target.is_floating_point() else target.reshape(-1, 1)
    options = Options(
        ignore_index=spec.ignore_index, smoothing=spec.smoothing, temperature=spec.temperature
    )
    return on_logits.row_losses(shard, options, table(logits), target, weight).reshape(rows)


def _failing_together(input: DTensor, run: Callable[[], Tensor]) -> Tensor:
    """Only the rank that holds a row checks its proportions, and the others must not wait for it."""
    mesh = input.device_mesh

    def anywhere(failed: bool) -> bool:
        flag = torch.tensor(float(failed), device=input.device)
        return bool(whole(DTensor.from_local(flag, mesh, [Partial()] * mesh.ndim)))

    try:
        losses = run()
    except _checks.TargetError:
        anywhere(True)
        raise
    if anywhere(False):
        raise _checks.TargetError(
            "Target proportions must be non-negative and sum to 1, but some on another rank do not."
        )
    return losses
