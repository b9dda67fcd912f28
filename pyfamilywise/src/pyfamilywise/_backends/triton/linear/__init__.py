"""The fused layer on CUDA. docs/gpu.md describes the method.

The kernels sum in float32, so a float64 layer takes the pure-PyTorch path. Under autocast a weight
may be wider than the input, and is then rounded to the input's dtype as it is read.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...._linear.records import Layer
from ...portable import linear as portable
from . import derivatives, retrieval


def _unless_float64(kernels: Callable[..., Any]) -> Callable[..., Any]:
    def operation(layer: Layer, *arguments: Any, **named: Any) -> Any:
        own = getattr(portable, kernels.__name__) if layer.dtype is torch.float64 else kernels
        return own(layer, *arguments, **named)

    return operation


support = _unless_float64(retrieval.support)
sample = _unless_float64(retrieval.sample)
top = _unless_float64(retrieval.top)
gradients = _unless_float64(derivatives.gradients)
