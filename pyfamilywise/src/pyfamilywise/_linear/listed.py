"""The sparse part of the logits' gradient: `level` on each listed support, less `own` at the label."""

import torch
from torch import Tensor


class Listed:
    """Its nonzero entries, as a table of each row's classes: the label first, and -1 for none."""

    def __init__(self, support: Tensor, y: Tensor, level: Tensor, own: Tensor) -> None:
        labels = y[:, None].int()
        support = support[:, (support >= 0).any(0)]  # There may be room for the worst case.
        is_label = support == labels
        self._level, self._at_label = level, torch.where(is_label.any(1), level - own, -own)
        self._table = torch.cat([labels, support], 1)
        self._table[:, 0].masked_fill_(self._at_label == 0, -1)
        self._table[:, 1:].masked_fill_(is_label.logical_or_(level[:, None] == 0), -1)

    def touched(self, classes: int) -> Tensor:
        """Whether each class has an entry."""
        touched = self._table.new_zeros(classes + 1, dtype=torch.bool)
        touched[self._table] = True
        return touched[:-1]

    def gradient(self, classes: Tensor) -> Tensor:
        """The sparse (classes, rows) matrix for a rising run of the visited classes."""
        inside = (self._table >= classes[0]).logical_and_(self._table <= classes[-1])
        rows, slots = inside.nonzero().unbind(1)
        indices = torch.stack([torch.searchsorted(classes, self._table[rows, slots]), rows])
        values = torch.where(slots == 0, self._at_label[rows], self._level[rows])
        shape = len(classes), len(self._table)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
