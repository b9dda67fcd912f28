"""The sparse part of the logits' gradient: `level` on each listed support, less `own` at the label."""

from collections.abc import Iterator

import torch
from torch import Tensor


def sparse(indices: Tensor, values: Tensor, *shape: int) -> Tensor:
    """From indices that are sorted and distinct."""
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=True
    )


class Listed:
    """Its nonzero entries, sorted by class. Indices and values exist only a tile at a time."""

    def __init__(self, support: Tensor, y: Tensor, level: Tensor, own: Tensor) -> None:
        support = support[:, (support >= 0).any(0)]  # There may be room for the worst case.
        is_label = support == y[:, None]
        self._level, self._at_label = level, torch.where(is_label.any(1), level - own, -own)
        table = torch.cat([y[:, None].int(), support], 1)
        table[:, 0].masked_fill_(self._at_label == 0, -1)
        table[:, 1:].masked_fill_(is_label.logical_or_(level[:, None] == 0), -1)
        classes, places = table.flatten().sort(stable=True)
        unused = int(torch.searchsorted(classes, 0))
        self._classes, self._places, self._slots = classes[unused:], places[unused:], table.shape[1]

    def touched(self) -> Tensor:
        return self._classes.unique_consecutive().long()

    def tiles(self, visited: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
        """Slices of `visited`, which includes `touched()`, each with its (classes, rows) matrix."""
        firsts = visited[::width].to(self._classes.dtype).contiguous()
        edges = [*torch.searchsorted(self._classes, firsts).tolist(), len(self._classes)]
        for start, begin, end in zip(range(0, len(visited), width), edges, edges[1:], strict=False):
            tile, places = slice(start, min(start + width, len(visited))), self._places[begin:end]
            rows, is_label = places // self._slots, places % self._slots == 0
            values = torch.where(is_label, self._at_label[rows], self._level[rows])
            classes = torch.searchsorted(visited[tile], self._classes[begin:end])
            shape = tile.stop - start, len(self._level)
            yield tile, sparse(torch.stack([classes, rows]), values, *shape)
