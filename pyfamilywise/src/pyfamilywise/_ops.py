"""The backends as torch operators, which `torch.compile` and `torch.func` can see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _backends
from ._spec import FIELDS, Spec, row_shape

SPEC = "int kind, ScalarType dtype, SymInt ignore_index, float smoothing"
_SAVED = "Tensor state, Tensor support, Tensor upstream"


def define(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    waits: bool = not _backends.HAS_TRITON,
) -> Any:
    """Register an operator. One that `waits` for the GPU is kept out of CUDA graphs.

    `torch.library.custom_op` would import the compiler on its first use.
    """
    qualified = f"pyfamilywise::{name}"
    torch.library.define(
        qualified,
        schema,
        tags=[torch.Tag.needs_exact_strides] + [torch.Tag.cudagraph_unsafe] * waits,
    )
    torch.library.impl(qualified, "default", kernel)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.pyfamilywise, name).default


def _map_over_rows(op: Any, row_dims: Sequence[int | None], out_dims: Sequence[int]) -> None:
    """Give `op` a vmap rule. `row_dims` names each tensor argument's dimension of rows, if any."""

    def rule(info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        size, layout = info.batch_size, list(zip(row_dims, in_dims, strict=False))

        def call(*args: Any) -> Sequence[Tensor]:
            return op(*args) if len(out_dims) > 1 else (op(*args),)

        if any(rows is None and batch is not None for rows, batch in layout):
            # Each member of the batch has class weights of its own, so each needs its own call.
            members = [
                call(
                    *(
                        x if d is None else x.select(d, i)
                        for x, d in zip(args, in_dims, strict=True)
                    )
                )
                for i in range(size)
            ]
            outputs = [
                torch.stack(parts, dim)
                for parts, dim in zip(zip(*members, strict=True), out_dims, strict=True)
            ]
        else:
            folded = list(args)
            for i, (rows, batch) in enumerate(layout):
                if rows is not None and (x := args[i]) is not None:
                    x = (
                        x.expand(size, *x.shape).movedim(0, rows)
                        if batch is None
                        else x.movedim(batch, rows)
                    )
                    folded[i] = x.flatten(rows, rows + 1)
            outputs = [
                x.unflatten(dim, (size, x.shape[dim] // size))
                for x, dim in zip(call(*folded), out_dims, strict=True)
            ]
        return (tuple(outputs), tuple(out_dims)) if len(out_dims) > 1 else (outputs[0], out_dims[0])

    torch.library.register_vmap(op, rule)


def _forward(
    logits: Tensor, target: Tensor | None, weight: Tensor | None, *spec: Any
) -> tuple[Tensor, ...]:
    outputs = _backends.select(logits).forward(Spec(*spec), logits, target, weight)[:3]
    return tuple(output.contiguous() for output in outputs)


def _fake_forward(
    logits: Tensor, target: Tensor | None, weight: Tensor | None, *spec: Any
) -> tuple[Tensor, ...]:
    rows, dtype = row_shape(logits), Spec(*spec).dtype
    state = logits.new_empty((FIELDS, *rows), dtype=dtype)
    return (
        logits.new_empty(rows, dtype=dtype),
        state,
        _backends.select(logits).empty_support(logits),
    )


def _backward(
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor,
    upstream: Tensor,
    *spec: Any,
) -> Tensor:
    backend = _backends.select(logits)
    return backend.backward(Spec(*spec), logits, target, weight, state, support, upstream, 1.0)


def _sparsemax_backward(logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor) -> Tensor:
    return _backends.select(logits).sparsemax_backward(logits, state, support, upstream)


def _fake_gradient(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


forward = define(
    "forward",
    f"(Tensor logits, Tensor? target, Tensor? weight, {SPEC}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward = define(
    "backward",
    f"(Tensor logits, Tensor? target, Tensor? weight, {_SAVED}, {SPEC}) -> Tensor",
    _backward,
    _fake_gradient,
)
sparsemax_backward = define(
    "sparsemax_backward",
    f"(Tensor logits, {_SAVED}) -> Tensor",
    _sparsemax_backward,
    _fake_gradient,
)
_map_over_rows(forward, (0, 0, None), (0, 1, 0))
_map_over_rows(backward, (0, 0, None, 1, 0, 0), (0,))
_map_over_rows(sparsemax_backward, (0, 1, 0, 0), (0,))
