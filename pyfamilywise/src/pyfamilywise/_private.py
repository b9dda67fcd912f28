"""Every call to a private name of torch, so that a new release of torch is checked in one place."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a call must go through torch's operators, and not straight to a kernel.

    That is so where something records or transforms the operators, which would miss the kernel's
    work, and for tensors whose values do not lie in their own memory.
    """
    if (
        torch.compiler.is_compiling()
        or is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    ):
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or tensor.is_meta
            or tensor.is_neg()
            or not has_storage(tensor)
        ):
            return True
    return False


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode autograd, is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_storage(tensor: Tensor) -> bool:
    """An upstream gradient has none under `is_grads_batched`."""
    return torch._C._has_storage(tensor)


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not wait for the device."""
    torch._assert_async(condition, message)
