"""Kernels as torch operators, which the compiler, the tracers and `torch.func` can see."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _backends, _private

_LIBRARY = torch.library.Library("pyfamilywise", "FRAGMENT")
_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}
_SCHEMA_TYPES: dict[Any, str] = _TYPES | {kind | None: f"{name}?" for kind, name in _TYPES.items()}


def schema_of(record: type) -> str:
    """The fields of a NamedTuple, as the arguments of a schema."""
    fields = typing.get_type_hints(record)
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields.items())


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


class Operator:
    """An operator on tensors, whose options are the fields of the NamedTuple `record`.

    It is called as `operator(options, *tensors)`, and so are its `kernel` and its `fake`.
    `operands` and `returns` are parts of a schema, such as "Tensor input, Tensor? bias" and
    "(Tensor, Tensor)".
    """

    def __init__(
        self,
        name: str,
        record: Any,
        operands: str,
        returns: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
        waits: bool = not _backends.HAS_TRITON,
    ) -> None:
        self.name, self.record = name, record
        schema = f"({operands}, {schema_of(record)}) -> {returns}"
        self.op = define(name, schema, self._by_record(kernel), self._by_record(fake), waits)

    def __call__(self, options: Any, *tensors: Any) -> Any:
        return self.op(*tensors, *options)

    def _by_record(self, function: Callable[..., Any]) -> Callable[..., Any]:
        start = -len(self.record._fields)
        return lambda *arguments: function(self.record(*arguments[start:]), *arguments[:start])

    def _on_autograd(self, differentiable: Callable[..., Any]) -> None:
        start = -len(self.record._fields)

        def kernel(keys: Any, *arguments: Any) -> Any:
            def run() -> Any:
                return _private.below_autograd(self.op, keys, arguments)

            if not _private.needs_derivative(arguments[:start]):
                return run()
            return differentiable(run, self.record(*arguments[start:]), *arguments[:start])

        _LIBRARY.impl(self.name, kernel, "Autograd", with_keyset=True)

    def differentiate(self, backward: Callable[..., Any], jvp: Callable[..., Tensor]) -> None:
        """Give the first of several outputs its derivatives. No operand may be a list.

        `backward(options, saved, upstream, needs)` returns a gradient or None for each operand, and
        `jvp(options, saved, tangents)` a tangent. `saved` is the operands, then the other outputs.
        """
        self._on_autograd(_private.autograd_node(f"pyfamilywise_{self.name}", backward, jvp))

    def differentiate_as(self, formula: Callable[..., Any]) -> None:
        """Where derivatives are wanted, call `formula(options, *tensors)` in place of the kernel."""
        self._on_autograd(lambda _run, options, *tensors: formula(options, *tensors))

    def never_differentiate(self) -> None:
        """Make its outputs constants. A `detach` would not do, since `make_fx` drops it."""
        self._on_autograd(lambda run, *_: run())

    def map_over_rows(self, row_dims: Sequence[int | None], out_dims: Sequence[int]) -> None:
        """Give it a vmap rule. The arguments name each tensor's dimension of rows, if any."""
        torch.library.register_vmap(self.op, _vmap_rule(self.op, row_dims, out_dims))


def _vmap_rule(op: Any, row_dims: Sequence[int | None], out_dims: Sequence[int]) -> Any:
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

    return rule
