"""Which implementation serves which tensor."""

import functools
import importlib
import importlib.util
import warnings
from typing import Protocol, cast

import torch
from torch import Tensor

from .._linear.records import LinearBackend
from .._spec import Method, Spec, search_spec
from . import cpu, portable
from .cpu.operands import BUILT

HAS_TRITON = importlib.util.find_spec("triton") is not None


class Backend(Method, Protocol):
    """The kernels of one kind of device."""

    @property
    def linear(self) -> LinearBackend: ...

    def empty_support(self, logits: Tensor) -> Tensor:
        """The record of the support that `forward` fills. Its leading dimensions are the rows."""

    def sparsemax_backward(
        self, spec: Spec, logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor
    ) -> Tensor: ...


def select(logits: Tensor) -> Backend:
    if logits.is_cpu:
        return cpu if BUILT else portable
    return _cuda_backend(logits.device) if logits.is_cuda else portable


def threshold_state(logits: Tensor, mass: float = 1.0) -> Tensor:
    """Each row's state, from the search alone."""
    spec = search_spec(logits, mass)
    return select(logits).forward(spec, logits, None, None)[1]


@functools.cache
def _cuda_backend(device: torch.device) -> Backend:
    if not HAS_TRITON:
        return portable
    try:
        importlib.import_module(".triton.probe", __package__).probe(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No C compiler, no Python headers, an old card: each has its own.
        warnings.warn(
            f"Triton cannot run on {device}, so pyfamilywise takes its slower pure-PyTorch path. "
            f"{type(error).__name__}: {error}",
            stacklevel=2,
        )
        return portable
    return cast(Backend, importlib.import_module(".triton", __package__))
