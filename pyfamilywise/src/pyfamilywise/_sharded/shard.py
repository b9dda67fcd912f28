"""A rank's range of the classes, and its exchanges with the ranks that hold the others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup, ReduceOp


def gathered(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's tensor, along a new first dimension."""
    parts = tensor.new_empty((group.size(), *tensor.shape))
    distributed.all_gather(list(parts), tensor.contiguous(), group)
    return parts


class Shard(NamedTuple):
    group: ProcessGroup
    start: int
    size: int
    classes: int  # Of all the shards.

    @classmethod
    def of(cls, group: ProcessGroup, size: int, device: torch.device) -> "Shard":
        sizes = gathered(torch.tensor([size], device=device), group)[:, 0].tolist()
        return cls(group, sum(sizes[: group.rank()]), size, sum(sizes))

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor, ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        """NaN counts as infinity, since a collective's comparison may skip it."""
        return self._reduced(tensor.masked_fill(tensor.isnan(), torch.inf), ReduceOp.MAX)

    def _reduced(self, tensor: Tensor, op: Any) -> Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(result, op, self.group)
        return result

    def own(self, per_class: Tensor) -> Tensor:
        return per_class[self.start : self.start + self.size]

    def places(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Where those classes lie in this shard, or 0, and whether they do."""
        places = classes - self.start
        here = (places >= 0) & (places < self.size)
        return places * here, here
