"""An output layer's products, a tile at a time, and the sizes that bound their memory."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from .scratch import Scratch

_LEAST_TILE = 2**18  # Logits. On fewer, Python costs more than the arithmetic.


class Layer:
    """`weight` (K, D) and `bias` (K), for a batch of `rows` inputs. Sums are kept in `dtype`.

    Attributes:
        width: The classes in a tile.
        capacity: The largest support that is listed. Rows with more are *dense*.
        chunk: The dense rows whose logits are held at once: whole bytes of `dense.py`'s bits.
        tile, wide, narrow: Scratch for a tile of logits, and for a tile of the weight in `dtype`
            and in any other dtype. The methods' results lie in these.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int, dtype: torch.dtype) -> None:
        self.weight, self.dtype, self.classes = weight, dtype, len(weight)
        self.bias = None if bias is None else bias.to(dtype).contiguous()
        if weight.is_cpu:  # A tile should stay in the cache.
            width = min(self.classes // 48, max(1024, min(4096, 2**20 // max(rows, 1))))
            chunk = min(max(32, rows // 32), 2**27 // self.classes)
        else:  # Few tiles, of at most 512 MB, and few chunks, of at most 256 MB.
            width = min(self.classes // 16, 2**27 // max(rows, 1))
            chunk = min(max(32, rows // 8), 2**26 // self.classes)
        least = _LEAST_TILE // max(rows, weight.shape[1] // 4, 1)
        self.width = max(128, max(width, least) // 64 * 64)
        self.capacity = capacity(self.classes)
        self.chunk = max(8, chunk // 8 * 8)
        self.clear_scratch()

    def clear_scratch(self) -> None:
        self.tile, self.wide, self.narrow = (Scratch(self.weight.device) for _ in range(3))

    def tiles(self) -> Iterator[slice]:
        return slices(self.classes, self.width)

    def table(self, classes: slice | Tensor) -> Tensor:
        """Those classes' rows of the weight, in `dtype`."""
        if isinstance(classes, slice):
            return self.wide.cast(self.weight[classes], self.dtype)
        scratch = self.wide if self.weight.dtype is self.dtype else self.narrow
        rows = scratch.empty(self.weight.dtype, len(classes), self.weight.shape[1])
        return self.wide.cast(torch.index_select(self.weight, 0, classes, out=rows), self.dtype)

    def products(self, input: Tensor, tile: slice, transposed: bool = False) -> Tensor:
        """`input @ weight[tile].T` in `dtype`, with nothing rounded on the way."""
        weight = self.weight[tile]
        if input.is_cuda and input.dtype is weight.dtype is not self.dtype:
            return torch.mm(input, weight.T, out_dtype=self.dtype)
        a, b = input.to(self.dtype), self.table(tile)
        if transposed:
            return torch.mm(b, a.T, out=self.tile.empty(self.dtype, len(b), len(a))).T
        return torch.mm(a, b.T, out=self.tile.empty(self.dtype, len(a), len(b)))

    def logits(self, input: Tensor, tile: slice) -> Tensor:
        return self._biased(self.products(input, tile), tile)

    def all_logits(self, few: Tensor, out: Tensor) -> Tensor:
        for tile in self.tiles():  # With few rows, the transposed product is the faster.
            out[:, tile] = self.products(few, tile, transposed=True)
        return self._biased(out, slice(None))

    def _biased(self, products: Tensor, tile: slice) -> Tensor:
        return products if self.bias is None else products.add_(self.bias[tile])


def slices(length: int, width: int) -> Iterator[slice]:
    return (slice(first, min(first + width, length)) for first in range(0, length, width))


def capacity(classes: int) -> int:
    return cast(int, torch.sym_min(512, 64 + classes // 160))  # Symbolic under the compiler.
