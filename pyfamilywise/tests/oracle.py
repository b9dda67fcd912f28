"""The losses from their definitions: in exact arithmetic, or in 60 digits where they are not rational.

Each function takes one row of logits z and of proportions y, and returns the loss and the gradient.
"""

import math
from fractions import Fraction
from itertools import accumulate

import mpmath
import torch

import pyfamilywise as fw

mpmath.mp.dps = 60


def exact(row):
    return [None if x == -math.inf else Fraction(x) for x in row]


def threshold(z):
    """The paper's equation 1: the largest H_kappa."""
    ordered = sorted((x for x in z if x is not None), reverse=True)
    return max((total - 1) / kappa for kappa, total in enumerate(accumulate(ordered), 1))


def project(z):
    tau = threshold(z)
    return [0 if x is None else max(x - tau, 0) for x in z]


def distance(a, b):
    return sum((p - q) ** 2 for p, q in zip(a, b, strict=True) if q is not None)


def masked_target(z, y):
    return any(x is None and share > 0 for x, share in zip(z, y, strict=True))


def familywise(z, y):
    z, y = exact(z), exact(y)
    tau, inside = threshold(z), [p > 0 for p in project(z)]
    loss = sum(s * (1 + tau - x) for x, s in zip(z, y, strict=True) if x is not None)
    level = sum(y) / sum(inside)
    gradient = [level * i - s for i, s in zip(inside, y, strict=True)]
    return math.inf if masked_target(z, y) else loss, gradient


def sparsemax(z, y):
    z, y = exact(z), exact(y)
    p = project(z)
    loss = (distance(y, z) - distance(p, z)) / 2
    return math.inf if masked_target(z, y) else loss, [a - b for a, b in zip(p, y, strict=True)]


def fitzpatrick_sparsemax(z, y):
    z, y = exact(z), exact(y)
    m = [None if x is None else (x + s) / 2 for x, s in zip(z, y, strict=True)]
    p = project(m)
    loss = distance(y, m) - distance(p, m)
    return math.inf if masked_target(z, y) else loss, [a - b for a, b in zip(p, y, strict=True)]


def logistic(z, y):
    z, y = [mpmath.mpf(x) for x in z], [mpmath.mpf(s) for s in y]
    total = mpmath.log(mpmath.fsum(mpmath.exp(x) for x in z))
    loss = mpmath.fsum(s * (total + mpmath.log(s) - x) for x, s in zip(z, y, strict=True) if s)
    return loss, [mpmath.exp(x - total) - s for x, s in zip(z, y, strict=True)]


def fitzpatrick_logistic(z, y):
    """The slides' appendix, with Lambert's W."""
    peak = max(z)
    pairs = [(mpmath.mpf(x) - peak, mpmath.mpf(s)) for x, s in zip(z, y, strict=True)]
    positives = [(x, s) for x, s in pairs if s and x > -math.inf]
    rest = mpmath.fsum(mpmath.exp(x) for x, s in pairs if not s)

    def best(x, s, lam):
        if not s or x == -math.inf:
            return mpmath.exp(x - lam)
        return s / mpmath.lambertw(s * mpmath.exp(lam - x)).real

    def excess(lam):
        return rest * mpmath.exp(-lam) + mpmath.fsum(best(x, s, lam) for x, s in positives) - 1

    start = mpmath.log(mpmath.fsum(mpmath.exp(x) for x, _ in pairs))
    lam = mpmath.findroot(excess, (start, start + 1), tol=1e-50)
    star = [best(x, s, lam) for x, s in pairs]
    terms = zip(star, pairs, strict=True)
    loss = mpmath.fsum((b - s) * (x - mpmath.log(b)) for b, (x, s) in terms if x > -math.inf)
    gradient = [b - s for b, (_, s) in zip(star, pairs, strict=True)]
    return math.inf if masked_target(exact(z), y) else loss, gradient


ORACLES = {
    fw.familywise_loss: familywise,
    fw.sparsemax_loss: sparsemax,
    fw.fitzpatrick_sparsemax_loss: fitzpatrick_sparsemax,
    fw.logistic_loss: logistic,
    fw.fitzpatrick_logistic_loss: fitzpatrick_logistic,
}
LOSSES = list(ORACLES)
_known = {}


def expected(loss, logits, target):
    """Each row's loss and gradient, in float64, for logits (N, K)."""
    if not target.is_floating_point():
        target = torch.nn.functional.one_hot(target, logits.shape[1])
    rows = []
    for z, y in zip(logits.tolist(), target.tolist(), strict=True):
        key = (loss, tuple(z), tuple(y))  # Every path asks for the same rows.
        if key not in _known:
            value, gradient = ORACLES[loss](z, y)
            _known[key] = float(value), [float(g) for g in gradient]
        rows.append(_known[key])
    return [torch.tensor(part, dtype=torch.float64) for part in zip(*rows, strict=True)]


def sorted_threshold(z):
    """The threshold along dimension 1 by sorting, in torch: for large inputs, and for autograd."""
    ordered = z.movedim(1, -1).sort(descending=True).values
    h = (ordered.cumsum(-1) - 1) / torch.arange(1, z.shape[1] + 1)
    return h.max(-1).values.unsqueeze(1)


def value_and_gradient(loss, logits, *args, upstream=None, **options):
    logits = logits.detach().requires_grad_()
    value = loss(logits, *args, **options)
    upstream = torch.ones_like(value) if upstream is None else upstream
    return value.detach(), torch.autograd.grad(value, logits, upstream)[0]


def random_proportions(rows, classes, labels=5, dtype=torch.float64):
    """Rows of a few shares, each a multiple of 1/64, so that they sum to 1 in every dtype."""
    chosen = torch.randint(classes, (rows, labels)).gather(1, torch.randint(labels, (rows, 64)))
    shares = torch.zeros(rows, classes).scatter_add_(1, chosen, torch.full((rows, 64), 1 / 64))
    return shares.to(dtype)


def make_target(kind, rows, classes, dtype=torch.float32):
    if kind == "labels":
        return torch.randint(classes, (rows,))
    return random_proportions(rows, classes, dtype=dtype)


def assert_near(actual, wanted, dtype=None, scale=1.0):
    """Close to within a few roundings of `dtype`, for numbers of size `scale` or their own."""
    dtype = dtype or actual.dtype
    eps = torch.finfo(dtype).eps
    rtol, atol = (eps, 1e-5) if eps > 1e-4 else (32 * eps, 32 * eps)
    if dtype == torch.float64:
        rtol = atol = 1e-12
    torch.testing.assert_close(
        actual.double(), wanted.double(), rtol=rtol, atol=atol * scale, equal_nan=True
    )
