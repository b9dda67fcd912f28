"""Patching a model: its own `forward` runs, with the logits deferred and our loss function.

The model moves to a subclass of its class, under the same name. Unlike a function stored on the
instance, that follows copies and replicas, and stays under accelerate's wrappers. Unlike a hook, it
also serves those who call `forward` directly.
"""

import functools
import inspect
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._linear.module import is_plain_linear
from ._deferred import DeferredLogits, Head
from ._loss import CausalLoss


def is_patched(model: nn.Module) -> bool:
    return hasattr(type(model), "_fused_loss")


def patch(model: Any, loss: CausalLoss) -> None:
    if not is_patched(model):
        model.__class__ = _subclass(model.__class__)
    model._fused_loss = loss


@functools.cache
def _subclass(base: Any) -> Any:
    signature = inspect.signature(base.forward)
    labels_place = list(signature.parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _trains_fused(self):
            return base.forward(self, *args, **kwargs)
        labels = args[labels_place] if len(args) > labels_place else kwargs.get("labels")
        head = self.get_output_embeddings()
        if labels is None:
            _warn(
                "this training call has no labels, so the fused loss is not used. Trainer withholds "
                "them under compute_loss_func and label_smoothing_factor; fuse takes label_smoothing."
            )
            return base.forward(self, *args, **kwargs)
        if not is_plain_linear(head):
            _warn("the output layer is wrapped or has hooks, so the loss is taken on all logits.")
            return base.forward(self, *args, **kwargs)
        # By way of the dictionary, since torch.compile fails on `del head.forward`.
        head.__dict__["forward"] = functools.partial(_defer, head)
        try:
            output = base.forward(self, *args, **kwargs)
        finally:
            del head.__dict__["forward"]
        return _without_logits(output)

    # Trainer reads the signature. accelerate would follow `functools.wraps` and so undo the patch.
    forward.__dict__["__signature__"], forward.__doc__ = signature, base.forward.__doc__

    def loss_function(self: Any) -> Any:
        return self._fused_loss if _trains_fused(self) else base.loss_function.fget(self)

    def refuse_loss_function(self: Any, _function: Any) -> NoReturn:
        raise ValueError(f"this {base.__name__} is fused, so its loss_function cannot be replaced")

    def reduce(self: Any, _protocol: int) -> Any:
        return _blank, (base,), self.__getstate__()

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "_fused_loss": None,  # For a new model that is made by `type(model)`.
        "forward": forward,
        "loss_function": property(loss_function, refuse_loss_function),
    }
    return type(base.__name__, (base,), members)


def _blank(base: Any) -> Any:
    """Pickles name this function, since the subclass cannot be imported."""
    return object.__new__(_subclass(base))


def _trains_fused(model: Any) -> bool:
    return model.training and model._fused_loss is not None


def _defer(head: nn.Linear, input: Tensor) -> DeferredLogits:
    return DeferredLogits(Head(input, head.weight, head.bias))


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(part, DeferredLogits) else part for part in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)})


def _warn(message: str) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        warnings.warn(f"pyfamilywise.hf.fuse: {message}", stacklevel=2)
