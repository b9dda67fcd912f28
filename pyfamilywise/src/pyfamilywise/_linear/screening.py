"""Estimates of the logits from bfloat16 products, with a bound on their error.

Take any vectors m and n, and write h = a + m for an input and w = b + n for a class's weights:

    h.w + bias = a.b + (m.b + bias) + h.n

The last term is the same for all classes, so it does not change the support. With m and n near the
means, a and b are much shorter than h and w in trained models. Only a.b is estimated, from the
rounded vectors a + da and b + db. By Cauchy-Schwarz their product is off by at most

    |da| |b + db| + |a| |db|,

where all norms are measured. Float32 sums over D features, here and in m.b, add at most
(D + 2) 2^-23 (|a + da| + |m|) |b + db|, and rounding the result adds ROUNDING times its size.

If every estimate is within e of its logit, then tau is within e of the estimates' threshold. So a
class whose estimate is 2e below that threshold is outside the support. The rest are rescored.
"""

import torch
from torch import Tensor

from .._backends.cpu.operands import kernels, view
from .layer import Layer
from .scratch import Scratch

ROUNDING = 2.0**-8
_LEAST_ROWS = 48  # With fewer, the product is no slower than rounding the weights for it.


def pays(layer: Layer, rows: int) -> bool:
    enough = rows >= _LEAST_ROWS or layer.weight.dtype is not torch.float32
    return layer.dtype is torch.float32 and enough and torch.cpu._is_avx512_bf16_supported()


def _centre(matrix: Tensor) -> Tensor:
    """Any finite vector keeps the bound valid, so the mean of some rows will do."""
    sample = matrix[:: max(1, len(matrix) // 256)]
    return sample.mean(0, dtype=torch.float32).nan_to_num_(0.0, 0.0, 0.0)


def _round(
    matrix: Tensor, centre: Tensor, probe: Tensor, scratch: Scratch
) -> tuple[Tensor, Tensor]:
    """Centred rows in bfloat16; and their norms, their errors' norms and products with `probe`."""
    rounded = scratch.empty(torch.bfloat16, *matrix.shape)
    measures = centre.new_empty((3, len(matrix)))
    addresses = (tensor.data_ptr() for tensor in (centre, probe, rounded, measures))
    kernels().round_centred(view(matrix), *addresses, torch.get_num_threads())
    return rounded, measures


class Screen:
    def __init__(self, layer: Layer, input: Tensor) -> None:
        self._layer = layer
        self._m, self._n = _centre(input), _centre(layer.weight)
        self._input, (a, da, _) = _round(input, self._m, self._m, Scratch(input.device))
        summing = (input.shape[1] + 2) * 2.0**-23
        margin = 1.001 + summing  # The norms are float32 sums too.
        self._per_norm = margin * (da + summing * (a + da + self._m.norm()))
        self._per_error = margin * a + self._per_norm

    def estimate(self, tile: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The products, what each class adds to them, and each row's error before ROUNDING."""
        layer = self._layer
        weight, measures = _round(layer.weight[tile], self._n, self._m, layer.narrow)
        b, db = measures[:2].amax(1).tolist()
        bias = measures[2] if layer.bias is None else measures[2] + layer.bias[tile]
        products = layer.tile.empty(torch.bfloat16, len(self._input), len(weight))
        return (
            torch.mm(self._input, weight.T, out=products),
            bias,
            torch.add(self._per_norm * b, self._per_error, alpha=db),
        )
