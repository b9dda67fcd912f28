"""A linear model without an intercept, fitted by L-BFGS under a ridge penalty."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from scipy import sparse
from torch import Tensor


def as_tensor(features: Any, dtype: torch.dtype) -> Tensor:
    if not sparse.issparse(features):
        return torch.from_numpy(features).to(dtype)
    rows = sparse.csr_array(features, dtype=float).sorted_indices()
    starts, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
    with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta feature.
        return torch.sparse_csr_tensor(
            starts, columns, values, rows.shape, dtype=dtype, check_invariants=True
        )


class Ridge:
    """Minimises `sum of criterion + strength / 2 * |W|^2`. Sparse features stay sparse."""

    def __init__(
        self, features: Any, proportions: Tensor, criterion: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self._x, self._x_transposed = (
            as_tensor(x, proportions.dtype) for x in (features, features.T)
        )
        self._y, self._criterion = proportions, criterion
        squares = features.multiply(features) if sparse.issparse(features) else features**2
        self._squares = torch.tensor(squares.sum(0), dtype=proportions.dtype).reshape(-1, 1)
        self._logits = torch.zeros_like(proportions)  # Reused, since fresh pages are slow.

    def fit(
        self, strength: float, start: Tensor, iterations: int, tolerance: float
    ) -> tuple[Tensor, int]:
        """The weights, and the number of iterations that they took."""
        rows = len(self._y)
        # Each feature's weights are scaled by a guess at their curvature. The optimum is the same.
        scale = ((strength + self._squares / self._y.shape[1]) / rows).rsqrt()
        scaled = start / scale
        optimizer = torch.optim.LBFGS(
            [scaled],
            max_iter=iterations,
            tolerance_change=tolerance,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            weight = scaled * scale
            logits = self._logits.addmm_(self._x, weight, beta=0).detach().requires_grad_()
            loss = self._criterion(logits, self._y)
            (by_logits,) = torch.autograd.grad(loss, logits)
            scaled.grad = (
                (self._x_transposed @ by_logits).add_(weight, alpha=strength / rows).mul_(scale)
            )
            return loss.detach() + strength / rows / 2 * weight.square().sum()

        optimizer.step(objective)
        return scaled * scale, optimizer.state[scaled]["n_iter"]
