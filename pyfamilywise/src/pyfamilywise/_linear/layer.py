"""An output layer's products, a tile at a time, and the sizes that bound their memory."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor


class Layer:
    """`weight` (K, D) and `bias` (K), for a batch of `rows` inputs. Sums are kept in `dtype`.

    Attributes:
        width: The classes in a tile.
        capacity: The largest support that is listed. Rows with more are *dense*.
        chunk: The dense rows whose logits are held at once.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int, dtype: torch.dtype) -> None:
        self.weight, self.dtype, self.classes = weight, dtype, len(weight)
        self.bias = None if bias is None else bias.to(dtype).contiguous()
        if weight.is_cpu:  # A tile should stay in the cache.
            width = min(self.classes // 48, max(1024, min(4096, 2**20 // max(rows, 1))))
        else:  # Few tiles, of at most 512 MB.
            width = min(self.classes // 16, 2**27 // max(rows, 1))
        self.width = max(128, width // 64 * 64)
        self.capacity = capacity(self.classes)
        self.chunk = max(1, min(max(32, rows // 16), 2**27 // self.classes))

    def tiles(self) -> Iterator[slice]:
        for first in range(0, self.classes, self.width):
            yield slice(first, min(first + self.width, self.classes))

    def products(self, input: Tensor, tile: slice) -> Tensor:
        """`input @ weight[tile].T` in `dtype`, with nothing rounded on the way."""
        weight = self.weight[tile]
        if input.is_cuda and input.dtype is weight.dtype is not self.dtype:
            return torch.mm(input, weight.T, out_dtype=self.dtype)
        return input.to(self.dtype) @ weight.to(self.dtype).T

    def logits(self, input: Tensor, tile: slice) -> Tensor:
        products = self.products(input, tile)
        return products if self.bias is None else products.add_(self.bias[tile])


def capacity(classes: int) -> int:
    return cast(int, torch.sym_min(512, 64 + classes // 160))  # Symbolic under the compiler.
