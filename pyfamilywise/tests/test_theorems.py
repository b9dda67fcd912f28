"""The papers' theorems as properties, and the losses against their definitions and entmax."""

import math
from itertools import accumulate, pairwise

import entmax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import LOSSES, assert_near, exact, value_and_gradient
from scipy import optimize, stats

import pyfamilywise as fw

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
settings.load_profile("seeded")

FAMILIES = {
    "sparsemax": (fw.sparsemax_loss, fw.fitzpatrick_sparsemax_loss, fw.sparsemax),
    "logistic": (fw.logistic_loss, fw.fitzpatrick_logistic_loss, torch.softmax),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


@st.composite
def problems(draw):
    """Two rows of logits, and proportions of which some may be 0."""
    size = draw(st.integers(2, 6))
    logits = st.lists(st.floats(-4, 4), min_size=size, max_size=size)
    counts = draw(st.lists(st.integers(0, 3), min_size=size, max_size=size).filter(any))
    z, other, y = torch.tensor([draw(logits), draw(logits), counts], dtype=torch.float64)
    return z, other, y / y.sum()


def simplex_maximum(function, size):
    result = optimize.minimize(
        lambda p: -function(p),
        np.full(size, 1 / size),
        method="SLSQP",
        bounds=[(1e-10, 1)] * size,
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 500},
    )
    return -result.fun, result.x


@given(st.lists(st.floats(-10, 10, width=32), min_size=1, max_size=40))
def test_proposition_3_h_rises_to_kappa_bar_and_then_falls(z):
    h = [(total - 1) / k for k, total in enumerate(accumulate(sorted(exact(z), reverse=True)), 1)]
    kappa_bar = int(fw.support_size(torch.tensor(z)))
    assert all(a < b for a, b in pairwise(h[:kappa_bar]))
    assert all(a >= b - 1e-15 for a, b in pairwise(h[kappa_bar - 1 :]))


@each_family
@given(problems())
def test_fitzpatrick_lies_between_zero_and_fenchel_young(family, problem):
    (fenchel_young, fitzpatrick, _), (z, _, y) = FAMILIES[family], problem
    assert 0 <= fitzpatrick(z, y) <= fenchel_young(z, y) + 1e-12


@pytest.mark.parametrize("loss", LOSSES)
@given(problems())
def test_convexity(loss, problem):
    z, other, y = problem
    value, gradient = value_and_gradient(loss, z, y)
    assert loss(other, y) >= value + gradient @ (other - z) - 1e-11
    assert loss((z + other) / 2, y) <= (value + loss(other, y)) / 2 + 1e-11


@each_family
@given(problems())
def test_zero_exactly_where_the_link_gives_the_target(family, problem):
    (*losses, link), (z, _, y) = FAMILIES[family], problem
    for loss in losses:
        assert loss(z, link(z, 0)) < 1e-12
        assert loss(z, y) >= (link(z, 0) - y).square().sum() / 8 - 1e-12


@each_family
@given(problems())
def test_the_defining_supremum_and_its_maximiser(family, problem):
    z, y = problem[0].numpy(), problem[2].numpy()
    dual = (lambda p: p) if family == "sparsemax" else np.log
    supremum, best = simplex_maximum(lambda p: (p - y) @ (z - dual(p)), len(z))
    value, gradient = value_and_gradient(FAMILIES[family][1], problem[0], problem[2])
    assert float(value) == pytest.approx(supremum, abs=1e-5)
    assert gradient.numpy() == pytest.approx(best - y, abs=1e-3)


@each_family
@given(problems())
def test_fitzpatrick_is_fenchel_young_with_a_target_dependent_regulariser(family, problem):
    z, y = problem[0].numpy(), problem[2].numpy()

    def regulariser(p):  # Omega(p) plus the Bregman divergence from y to p.
        if family == "sparsemax":
            return p @ p / 2 + (y - p) @ (y - p) / 2
        return -stats.entropy(p) + stats.entropy(y, p)

    conjugate, _ = simplex_maximum(lambda p: p @ z - regulariser(p), len(z))
    wanted = regulariser(y) + conjugate - y @ z
    assert float(FAMILIES[family][1](problem[0], problem[2])) == pytest.approx(wanted, abs=1e-5)


@each_family
@given(problems())
def test_the_lower_bound(family, problem):
    z, _, y = problem
    value, gradient = value_and_gradient(FAMILIES[family][1], z, y)
    if family == "sparsemax":
        assert gradient @ gradient <= value + 1e-12
    else:
        assert float(gradient @ (gradient / (gradient + y))) == pytest.approx(
            float(value), abs=1e-10
        )


@pytest.mark.parametrize("std", [0.01, 1, 30])
def test_against_entmax(std):
    logits, labels = torch.randn(16, 1500, dtype=torch.float64) * std, torch.randint(1500, (16,))
    assert_near(fw.sparsemax(logits), entmax.sparsemax(logits))
    ours = value_and_gradient(fw.sparsemax_loss, logits, labels, reduction="none")
    torch.testing.assert_close(ours, value_and_gradient(entmax.sparsemax_loss, logits, labels))


@pytest.mark.parametrize("sigma", [0.3, 2, 10, 1000, 20_000])
def test_estimates(sigma):
    classes = 10_000
    logits = torch.randn(200, classes)
    logits *= sigma / classes / logits.std(1, correction=0, keepdim=True)
    t = optimize.brentq(lambda t: stats.norm.pdf(t) - t * stats.norm.sf(t) - 1 / sigma, -9, 9)
    theorem5 = math.sqrt(2 * math.log(sigma)) / sigma if sigma > math.sqrt(math.e) else 1
    for method, share in (("root", stats.norm.sf(t)), ("theorem5", theorem5)):
        estimate = fw.estimate_support_size(logits.T, 0, method)
        assert estimate.tolist() == pytest.approx([classes * share] * 200, rel=1e-3)
    actual = fw.support_size(logits).double().mean()  # The limit is short by about one class.
    assert classes * stats.norm.sf(t) == pytest.approx(float(actual), rel=0.02, abs=1.5)


@pytest.mark.parametrize("method", ["root", "theorem5"])
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=20)
)
def test_estimates_stay_in_range(method, z):
    assert 1 <= fw.estimate_support_size(torch.tensor(z), method=method) <= len(z)
    assert fw.estimate_support_size(torch.tensor([z[0]] * 7 + [-math.inf]), method=method) == 7
