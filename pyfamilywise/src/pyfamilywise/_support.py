"""The size of the support, kappa-bar: exact, and estimated from the logits' spread."""

import math

import torch
from torch import Tensor

from . import _checks, _ops
from ._spec import COUNT, CUT, FAMILYWISE, Spec, compute_dtype

_EXACT_IN_FLOAT32 = 2**24


def _without(input: Tensor, dim: int) -> list[int]:
    return [size for i, size in enumerate(input.shape) if i != dim % input.ndim]


def support_size(input: Tensor, dim: int = -1) -> Tensor:
    """The number of logits above the threshold along `dim`: the paper's kappa-bar.

    These are the classes that the familywise gradient pushes down, and those that `sparsemax`
    gives a share. The result is int64 and has no `dim`. A row whose loss would be NaN gives 0.

    Example:
        >>> support_size(torch.tensor([[1.0, 0.8, 0.1, -1.0], [0.0, 0.0, 0.0, 0.0]]))
        tensor([2, 4])
    """
    logits = _checks.as_rows(input, dim).detach()
    _, state, _ = _ops.forward(
        logits, None, None, *Spec(FAMILYWISE, compute_dtype(logits.dtype))[:4]
    )
    if logits.shape[1] <= _EXACT_IN_FLOAT32:
        count = state[COUNT].nan_to_num(0.0).long()
    else:
        count = (logits > state[CUT].unsqueeze(1)).sum(1)
    return count.reshape(_without(input, dim))


def estimate_support_size(input: Tensor, dim: int = -1, method: str = "root") -> Tensor:
    """Estimate `support_size` from `sigma = K * std(z)`, as if the logits were Gaussian.

    The estimate lies in [1, K], is K for a flat row, and is float32 (float64 for float64 logits).
    Masked classes (`-inf`) are left out of K and of the deviation.

    Args:
        input: Logits.
        dim: The dimension of the K classes.
        method: "theorem5" is the paper's `K * sqrt(2 ln sigma) / sigma`, taken as K up to its peak
            at sigma = sqrt(e). "root" is `K * (1 - cdf(t))`, where t solves
            `pdf(t) - t * (1 - cdf(t)) = 1 / sigma`: the equation that the theorem approximates.

    Example:
        >>> logits = 0.001 * torch.special.ndtri(torch.linspace(0.00005, 0.99995, 10_000))
        >>> [round(estimate_support_size(logits, method=m).item()) for m in ("root", "theorem5")]
        [1834, 2146]
    """
    if method not in ("root", "theorem5"):
        raise ValueError(f"method must be 'root' or 'theorem5', not {method!r}")
    logits = _checks.as_rows(input, dim).detach()
    dtype = compute_dtype(logits.dtype)
    # A few rows at a time, so that on the CPU the temporaries stay in the cache.
    rows = (
        max(1, 2**20 // logits[0].numel())
        if logits.is_cpu and logits.numel()
        else max(1, len(logits))
    )
    classes, sigma = (
        torch.cat(part)
        for part in zip(*(_spread(z, dtype) for z in logits.split(rows)), strict=True)
    )
    # Outside this range the share is 1, or less than one class.
    share = (_root_share if method == "root" else _theorem5_share)(sigma.clamp(0.01, 1e15))
    return (classes * share).clamp_min(1).reshape(_without(input, dim))


def _spread(logits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row's K and sigma, leaving out masked classes."""
    present = logits.to(dtype, copy=True).ne_(-torch.inf)
    classes = present.sum(1)
    x = logits.to(dtype) / 2  # Halved, so that the difference of two finite logits is finite.
    x = x.sub_(x.amax(1, keepdim=True)).clamp_min_(-1e15).mul_(present)
    x = x.sub_((x.sum(1) / classes).unsqueeze(1)).mul_(present)
    return classes, 2 * torch.linalg.vector_norm(x, dim=1) * classes.sqrt()


def _theorem5_share(sigma: Tensor) -> Tensor:
    return torch.where(sigma <= math.sqrt(math.e), 1, (2 * sigma.log()).sqrt() / sigma)


def _root_share(sigma: Tensor) -> Tensor:
    # Newton's method on the logarithm of the left side, which is concave.
    t = torch.where(sigma < 2.5, -1 / sigma, (2 * (sigma / 2.5).log()).sqrt())
    for _ in range(6):
        tail = torch.erfc(t / math.sqrt(2)) / 2
        excess = (-t * t / 2).exp() / math.sqrt(2 * math.pi) - t * tail
        t = t + (excess * sigma).log() * excess / tail
    return torch.erfc(t / math.sqrt(2)) / 2
