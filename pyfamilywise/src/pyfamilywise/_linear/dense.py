"""Rows whose support is too large to list. It is kept as one bit for each class.

Bit b of `bits[i, k]` says whether class k is in the support of dense row 8 i + b.
"""

import torch
from torch import Tensor

from .. import _backends
from .._spec import CUT, FIELDS
from .layer import Layer, slices


def byte_rows(rows: int) -> int:
    return (rows + 7) // 8


def empty_bits(like: Tensor, rows: int, classes: int) -> Tensor:
    return like.new_empty((byte_rows(rows), classes), dtype=torch.uint8)


def solve(layer: Layer, h: Tensor, y: Tensor, rows: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    """The state and the label's logit for those rows of `h`. Their supports go into `bits`."""
    state = h.new_empty((FIELDS, len(rows)), dtype=layer.dtype)
    at_label = state.new_empty(len(rows))
    held = state.new_empty((min(layer.chunk, len(rows)), layer.classes))
    for chunk in slices(len(rows), layer.chunk):
        few = h[rows[chunk]]
        logits = layer.all_logits(few, held[: len(few)])
        state[:, chunk] = _backends.threshold_state(logits)
        at_label[chunk] = logits.gather(1, y[rows[chunk], None])[:, 0]
        _pack(logits, state[CUT, chunk, None], bits[byte_rows(chunk.start) : byte_rows(chunk.stop)])
    return state, at_label


def _pack(logits: Tensor, cut: Tensor, bits: Tensor) -> None:
    bits.zero_()
    for b in range(8):
        inside = logits[b::8] > cut[b::8]
        bits[: len(inside)].add_(inside.view(torch.uint8), alpha=1 << b)


def touched(layer: Layer, bits: Tensor, level: Tensor) -> Tensor:
    """Whether each class gets a gradient from the dense rows, whose supports are at `level`."""
    active = empty_bits(bits, len(level), 1)
    _pack(level[:, None].abs(), level.new_zeros((len(level), 1)), active)
    parts = [(bits[:, tile] & active).amax(0) for tile in layer.tiles()]
    return (torch.cat(parts) != 0) | ~level.isfinite().all()


def gradient(layer: Layer, bits: Tensor, level: Tensor, classes: slice | Tensor) -> Tensor:
    """Each dense row's `level` on its support, and zero elsewhere."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)[:, None]
    inside = (bits[:, None, classes] >> shifts).bitwise_and_(1)
    return layer.tile.cast(inside.flatten(0, 1)[: len(level)], level.dtype).mul_(level[:, None])
