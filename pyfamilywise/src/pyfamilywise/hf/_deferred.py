"""A stand-in for logits, which notes what a model does to them on their way to its loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Head(NamedTuple):
    """An output layer and its input."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None


class DeferredLogits:
    """`scale * z`, or `softcap * tanh(scale * z / softcap)`, where z is the output of `head`.

    These are the forms that a fused loss can take over. Any other operation raises an error.
    """

    def __init__(self, head: Head, scale: float = 1.0, softcap: float | None = None) -> None:
        self.head, self.scale, self.softcap = head, scale, softcap
        self.device, self.dtype = head.features.device, head.features.dtype

    def __mul__(self, factor: Any) -> "DeferredLogits":
        if not isinstance(factor, int | float):
            return NotImplemented
        softcap = None if self.softcap is None else self.softcap * abs(factor)
        return DeferredLogits(self.head, self.scale * factor, softcap)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLogits":
        return self * (1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self.softcap is not None:
            raise TypeError("the logits are capped twice")
        return DeferredLogits(self.head, self.scale, 1.0)

    def to(self, *_args: Any, **_kwargs: Any) -> "DeferredLogits":
        """The loss is computed on the head's device, in float32 at least, whatever is asked."""
        return self

    float = contiguous = to

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].tanh() if func is torch.tanh and not kwargs else NotImplemented
