"""The size of the support, kappa-bar: exact, and estimated from the logits' spread."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _autograd, _checks
from ._ops import Operator
from ._spec import COUNT, CUT, compute_dtype, row_shape, search_spec

_EXACT_IN_FLOAT32 = 2**24


def _without(input: Tensor, dim: int) -> list[int]:
    return [size for i, size in enumerate(input.shape) if i != dim % input.ndim]


def support_size(input: Tensor, dim: int = -1, *, temperature: float = 1.0) -> Tensor:
    """The number of logits above the threshold along `dim`: the paper's kappa-bar.

    These are the classes that the familywise gradient pushes down, and those that `sparsemax`
    gives a share. The result is int64 and has no `dim`. A row whose loss would be NaN gives 0.
    At a `temperature` T, it is the size for `input / T`.

    Example:
        >>> support_size(torch.tensor([[1.0, 0.8, 0.1, -1.0], [0.0, 0.0, 0.0, 0.0]]))
        tensor([2, 4])
    """
    logits = _checks.as_rows(input, dim).detach()
    spec = search_spec(logits, _checks.check_temperature(temperature))
    _, state, _ = _autograd.forward(spec, logits, None, None)
    if logits.shape[1] <= _EXACT_IN_FLOAT32:
        count = state[COUNT].nan_to_num(0.0).long()
    else:
        count = (logits > state[CUT].unsqueeze(1)).sum(1)
    return count.reshape(_without(input, dim))


def estimate_support_size(
    input: Tensor, dim: int = -1, method: str = "root", *, temperature: float = 1.0
) -> Tensor:
    """Estimate `support_size` from `sigma = K * std(z)`, as if the logits were Gaussian.

    The estimate lies in [1, K], is K for a flat row, and is float32 (float64 for float64 logits).
    Masked classes (`-inf`) are left out of K and of the deviation.

    Args:
        input: Logits.
        dim: The dimension of the K classes.
        method: "theorem5" is the paper's `K * sqrt(2 ln sigma) / sigma`, taken as K up to its peak
            at sigma = sqrt(e). "root" is `K * (1 - cdf(t))`, where t solves
            `pdf(t) - t * (1 - cdf(t)) = 1 / sigma`: the equation that the theorem approximates.
        temperature: The estimate is that for `input / temperature`.

    Example:
        >>> logits = 0.001 * torch.special.ndtri(torch.linspace(0.00005, 0.99995, 10_000))
        >>> [round(estimate_support_size(logits, method=m).item()) for m in ("root", "theorem5")]
        [1834, 2146]
    """
    if method not in ("root", "theorem5"):
        raise ValueError(f"method must be 'root' or 'theorem5', not {method!r}")
    logits = _checks.as_rows(input, dim)
    options = _Options(method, _checks.check_temperature(temperature))
    return _estimate(options, logits).reshape(_without(input, dim))


class _Options(NamedTuple):
    method: str
    temperature: float


def _estimate_rows(options: _Options, logits: Tensor) -> Tensor:
    # A few rows at a time, so that on the CPU the temporaries stay in the cache.
    rows = 2**20 // logits[0].numel() if logits.is_cpu and logits.numel() else len(logits)
    spreads = [_spread(chunk, options.temperature) for chunk in logits.split(max(1, rows))]
    classes, sigma = (torch.cat(part) for part in zip(*spreads, strict=True))
    # Outside this range the share is 1, or less than one class.
    sigma = sigma.clamp(0.01, 1e15)
    share = _root_share(sigma) if options.method == "root" else _theorem5_share(sigma)
    return (classes * share).clamp_min(1).contiguous()


def _fake_estimate(options: _Options, logits: Tensor) -> Tensor:
    return logits.new_empty(row_shape(logits), dtype=compute_dtype(logits.dtype))


_estimate = Operator(
    "estimate_support_size",
    _Options,
    "Tensor logits",
    "Tensor",
    _estimate_rows,
    _fake_estimate,
    waits=False,
)
_estimate.never_differentiate()
_estimate.map_over_rows((0,), (0,))


def _spread(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's K and sigma, leaving out masked classes."""
    dtype = compute_dtype(logits.dtype)
    present = logits.to(dtype, copy=True).ne_(-torch.inf)
    classes = present.sum(1)
    x = logits.to(dtype) / 2  # Halved, so that the difference of two finite logits is finite.
    x = x.sub_(x.amax(1, keepdim=True)).clamp_min_(-min(1e15 * temperature, torch.finfo(dtype).max))
    torch.addcmul(x.new_zeros(()), x, present, value=1 / temperature, out=x)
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
