"""Every call to a private name of torch, so that a new release of torch is checked in one place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling

_PLAIN = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# Looked up once, because every eager call asks them.
_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_is_jit_tracing = torch._C._is_tracing
has_storage = torch._C._has_storage  # An upstream gradient has none under `is_grads_batched`.


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a call must go through torch's operators, and not straight to a kernel.

    That is so where something records or transforms the operators, which would miss the kernel's
    work, and for tensors whose values do not lie in their own memory.
    """
    if (
        is_compiling()
        or _transforms_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _is_included(_PRE_DISPATCH)
        or _is_jit_tracing()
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
    return _transforms_active() or forward_ad._current_level >= 0


def is_differentiating() -> bool:
    """Whether autograd is on, in either mode."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def needs_derivative(tensors: Sequence[Tensor | None]) -> bool:
    """Whether autograd, in either mode, may follow one of `tensors`."""
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call runs hooks: the module's own, or those that were put on every module."""
    return bool(
        torch.nn.modules.module._has_any_global_hook()
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def homes_of_hooks(module: torch.nn.Module) -> list[str]:
    """The Python modules that define the hooks which `has_hooks` finds, or "" where unknown."""
    hooks = [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        *module._backward_hooks.values(),
        *module._backward_pre_hooks.values(),
    ]
    homes = [getattr(hook, "__module__", None) or "" for hook in hooks]
    return [*homes, ""] if torch.nn.modules.module._has_any_global_hook() else homes


def after_pre_hooks(module: torch.nn.Module, input: Tensor, package: str) -> Tensor:
    """What the hooks that `package` defines make of a module's one input."""
    for hook in module._forward_pre_hooks.values():
        if hook.__module__.startswith(package):
            result = hook(module, (input,))
            input = result[0] if isinstance(result, tuple) else result
    return input


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` was applied to it, or to a module that holds it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not wait for the device."""
    torch._assert_async(condition, message)


def untraced_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply`, less the microseconds that it spends on what `is_traced` rules out."""
    return super(Function, function).apply  # type: ignore[misc]


def below_autograd(op: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """Go on with a call that has reached `op`'s autograd kernel with these dispatch keys."""
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def autograd_node(name: str, backward: Callable[..., Any], jvp: Callable[..., Any]) -> Any:
    """Returns `apply(run, context, *tensors)`, which an operator's autograd kernel may call.

    It gives `run()`, whose first output is differentiable. The node saves `tensors` and the other
    outputs, and calls `backward(context, saved, upstream, needs)` or `jvp(context, saved, tangents)`.

    An ordinary Function acts ahead of the dispatcher, so tracers lose its derivatives and
    `functionalize` refuses it. Like the node of a built-in operator, this serves one level of
    `torch.func`, and so must leave autograd on for the levels below.
    """

    def forward(ctx: Any, run: Any, context: Any, modes: Any, *tensors: Any) -> Any:
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            outputs = run()
        ctx.context = context
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.save_for_backward(*tensors, *outputs[1:])
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*tensors, *outputs[1:])
        return outputs

    def pull(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        if upstream is None:
            return (None,) * (3 + len(needs))
        return None, None, None, *backward(ctx.context, ctx.saved_tensors, upstream, needs)

    def push(ctx: Any, _run: Any, _context: Any, _modes: Any, *tangents: Any) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            saved = [
                x if x is None else forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors
            ]
            return jvp(ctx.context, saved, tangents), *[None] * (len(saved) - len(tangents))

    methods: dict[str, Any] = {"forward": forward, "backward": pull, "jvp": push}
    methods["_compiled_autograd_key"] = Function._compiled_autograd_key
    node: Any = type(
        name, (_SingleLevelFunction,), {k: staticmethod(f) for k, f in methods.items()}
    )

    def apply(run: Callable[[], Any], context: Any, *tensors: Tensor | None) -> Any:
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            return node.apply(run, context, modes, *tensors)

    return apply
