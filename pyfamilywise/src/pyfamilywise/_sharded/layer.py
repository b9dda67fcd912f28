"""A rank's part of a layer whose classes are sharded: all the rows, and its own classes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from .. import _backends, _private
from .._linear import arguments
from .._linear.records import Gradients, Layer, LinearBackend, LogitGradient, Needs, Options
from .dtensors import local_part, settled
from .shard import Shard, gathered

BY_CLASS = (dtensor.Shard(0),)
_PROBES = 8
_DRIFT = 0.01  # How far rounding may take one rank's input from another's, relative to its norm.


class Part(NamedTuple):
    shard: Shard
    layer: Layer

    @property
    def backend(self) -> LinearBackend:
        return _backends.select(self.layer.input).linear

    def labels(self, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """The labels as the backends take them, padded with -1, and which are this shard's.

        Another shard's label becomes class 0, so that its row is not ignored here.
        """
        places, here = self.shard.places(labels)
        padding = labels == ignore_index
        return places.masked_fill(padding, -1), here & ~padding

    def gradients(
        self, labels: Tensor, options: Options, g: LogitGradient, needs: Needs
    ) -> Gradients:
        """The input's gradient is still to be summed over the shards."""
        if self.shard.size:
            return self.backend.gradients(self.layer, labels, options, g, needs)
        by_input, by_weight, by_bias = (
            torch.zeros_like(x, dtype=self.layer.dtype) if needed and x is not None else None
            for x, needed in zip(self.layer, needs, strict=True)
        )
        return by_input, by_weight, by_bias


def part_of(input: Tensor, weight: Tensor, bias: Tensor | None, indices: Tensor | None) -> Part:
    """`input` and `indices` are whole, and are checked to be the same on every rank."""
    if not isinstance(weight, DTensor) or weight.placements != BY_CLASS:
        found = weight.placements if isinstance(weight, DTensor) else "a plain tensor"
        raise ValueError(
            "with DTensors, linear_weight must be placed as Shard(0) on a mesh of one dimension, "
            f"not as {found}: redistribute it, or pass plain tensors"
        )
    if _private.is_transformed():
        raise RuntimeError("torch.func and forward mode cannot follow exchanges between ranks")
    mesh = weight.device_mesh
    weight = local_part(weight, mesh, BY_CLASS)
    bias = None if bias is None else local_part(bias, mesh, BY_CLASS)
    layer = arguments.flat_layer(settled(input), weight, bias, may_round=True)
    shard = Shard.of(mesh.get_group(), len(weight), weight.device)
    with arguments.full_precision(input):
        _require_same_rows(shard, layer.input.detach().to(layer.dtype), indices)
    return Part(shard, layer)


def _require_same_rows(shard: Shard, input: Tensor, indices: Tensor | None) -> None:
    """With a batch for each rank, as in data parallelism, the sums would mix unrelated rows."""

    def probes(length: int) -> Tensor:
        steps = torch.arange(1, _PROBES * length + 1, dtype=torch.float64, device=input.device)
        return steps.square().cos().reshape(_PROBES, length)

    input = input.nan_to_num(0.0, 0.0, 0.0)
    sketch = ((probes(len(input)).to(input.dtype) @ input) * probes(input.shape[1])).sum(1)
    flat = input.new_empty(0, dtype=torch.int64) if indices is None else indices.flatten()
    checksum = (flat * (probes(len(flat))[0] * 2**30).long()).sum() % 2**52
    exact = torch.cat([sketch.new_tensor([len(input), len(flat)]), checksum[None].double()])
    ranks = gathered(torch.cat([exact, input.norm()[None], sketch]), shard.group).cpu()
    gaps, norm = (ranks - ranks[0]).abs(), ranks[:, 3].max()
    differ = "inputs" if gaps[:, 0].any() or (gaps[:, 4:] > _DRIFT * norm).any() else None
    if differ or gaps[:, :3].any():
        raise ValueError(
            "a layer whose classes are sharded needs the same rows on every rank, but the ranks' "
            f"{differ or 'class indices'} differ. Under fully_shard, use the layer inside the "
            "forward of the sharded module, or through the module's topk and predict."
        )
