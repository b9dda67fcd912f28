"""The fused modules, where the parameters of their `linear` are DTensors.

Tensor parallelism and `fully_shard` both place a weight as Shard(0), and mean different things.
In the first, the ranks share one batch. In the second, each has its own and needs the whole weight.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from .. import _private
from .._linear.loss import FusedLoss
from .._linear.topk import TopK, linear_topk, topk_through
from .dtensors import like, whole
from .layer import BY_CLASS

_TENSOR_PARALLEL, _FULLY_SHARD = "torch.distributed.tensor.", "torch.distributed.fsdp."


def _is_linear_but_for(linear: Any, *packages: str) -> bool:
    """Whether it is a plain `nn.Linear`, but for hooks from those packages."""
    return (
        type(linear).forward is nn.Linear.forward
        and "forward" not in linear.__dict__
        and all(home.startswith(packages) for home in _private.homes_of_hooks(linear))
    )


def _is_sharded_by_class(linear: Any) -> bool:
    return (
        _is_linear_but_for(linear, _TENSOR_PARALLEL)
        and getattr(linear.weight, "placements", None) == BY_CLASS
    )


def _rows(linear: nn.Module, input: Tensor) -> Tensor:
    """All the rows that the layer would see. ColwiseParallel's hook knows how it is laid out."""
    return whole(_private.after_pre_hooks(linear, input, _TENSOR_PARALLEL))


def _all_logits(linear: nn.Module, input: Tensor) -> Tensor:
    logits = whole(linear(input))
    widths = {part.out_features for part in linear.modules() if isinstance(part, nn.Linear)}
    if widths and logits.shape[-1] not in widths:
        raise ValueError(
            "linear is wrapped or has hooks, so it is called, but it gave only this rank's "
            f"{logits.shape[-1]} logits: parallelize it with use_local_output=False"
        )
    return logits


def _through(linear: nn.Module, input: Tensor) -> Any:
    """`linear` on whole rows, which it is handed in the form that `input` had."""
    return lambda rows: _all_logits(linear, like(input, rows))


@torch.compiler.disable
def forward(loss: FusedLoss, linear: Any, input: Tensor, target: Tensor) -> Tensor:
    if _is_sharded_by_class(linear):
        return like(input, loss(_rows(linear, input), linear.weight, linear.bias, target))
    loss = loss._replace(weight=whole(loss.weight))
    return like(input, loss.through(_through(linear, input), whole(input), whole(target)))


def _gathered(input: Tensor, parameter: Any) -> Any:
    """As `fully_shard` would: whole, in the input's dtype, and with the ranks' mean gradient."""
    if not isinstance(parameter, DTensor):
        return parameter
    mean = [Partial("avg")] * parameter.device_mesh.ndim
    on_device: Any = parameter.to(input.device)
    return on_device.full_tensor(grad_placements=mean).to(input.dtype)


@torch.compiler.disable
def topk(linear: Any, input: Tensor, k: int, exclude: Tensor | None) -> TopK:
    exclude, bare = whole(exclude), _is_linear_but_for(linear, _FULLY_SHARD, _TENSOR_PARALLEL)
    if bare and _private.is_fully_sharded(linear):
        weight, bias = (_gathered(input, x) for x in (linear.weight, linear.bias))
        top = linear_topk(_rows(linear, input), weight, k, linear_bias=bias, exclude=exclude)
    elif _is_sharded_by_class(linear):
        rows = _rows(linear, input)
        top = linear_topk(rows, linear.weight, k, linear_bias=linear.bias, exclude=exclude)
    else:
        top = topk_through(_through(linear, input), whole(input), k, exclude)
    return TopK(like(input, top.values), like(input, top.indices))
