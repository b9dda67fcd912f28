"""`temperature`, against exact arithmetic on `input / T`, on every path."""

import itertools
import math
import pickle
import re
from fractions import Fraction

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_near, make_target, sorted_threshold, value_and_gradient
from torch import func
from torch.autograd import gradcheck, gradgradcheck

import pyfamilywise as fw
from pyfamilywise import _losses

each_loss = pytest.mark.parametrize("loss", [fw.familywise_loss, fw.sparsemax_loss])
each_kind = pytest.mark.parametrize("kind", ["labels", "proportions"])
each_temperature = pytest.mark.parametrize("temperature", [1e-30, 0.7, 37 / 3, 1e30])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def cooled(logits, temperature):
    """`logits / temperature`, with no rounding."""
    return [
        [x if x == -math.inf else Fraction(x) / Fraction(temperature) for x in row]
        for row in logits.tolist()
    ]


def as_tensor(numbers):
    return torch.tensor(np.array(numbers, dtype=float))


def rows_for(temperature, rows, classes, dtype):
    """From flat to peaked at this temperature, and then a row that takes no notice of it."""
    logits = torch.randn(rows, classes, dtype=dtype)
    logits[:-1] *= temperature * torch.logspace(-3, 1, rows - 1)[:, None]
    return logits


@each_loss
@each_kind
@each_temperature
@each_dtype
@pytest.mark.parametrize(("rows", "classes"), [(9, 7), (3, 333)])
def test_losses(loss, kind, temperature, dtype, rows, classes, path):
    logits, target = rows_for(temperature, rows, classes, dtype), make_target(kind, rows, classes)
    shares = torch.nn.functional.one_hot(target, classes) if kind == "labels" else target
    exact = map(oracle.ORACLES[loss], cooled(logits, temperature), shares.tolist())
    wanted_value, wanted_gradient = map(as_tensor, zip(*exact, strict=True))
    upstream = torch.rand(rows, dtype=dtype) + 0.5
    value, gradient = value_and_gradient(
        loss, logits, target, reduction="none", temperature=temperature, upstream=upstream
    )
    assert_near(value.double() / temperature, wanted_value, dtype)
    assert_near(gradient, wanted_gradient * upstream[:, None])


@each_temperature
@each_dtype
@pytest.mark.parametrize("classes", [7, 333])
def test_sparsemax_and_the_support(temperature, dtype, classes, path):
    logits = rows_for(temperature, 4, classes, dtype)
    logits[0, 0], upstream = -math.inf, torch.randn_like(logits)
    wanted = as_tensor([oracle.project(oracle.exact(z)) for z in cooled(logits, temperature)])
    value, gradient = value_and_gradient(
        fw.sparsemax, logits, temperature=temperature, upstream=upstream
    )
    inside = wanted > 0
    mean = (upstream * inside).sum(1, keepdim=True) / inside.sum(1, keepdim=True)
    assert_near(value, wanted)
    assert_near(gradient.double() * temperature, (upstream - mean) * inside, dtype)
    assert torch.equal(fw.support_size(logits, temperature=temperature), inside.sum(1))


@pytest.mark.parametrize("temperature", [0.1, 0.7])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.usefixtures("build")
def test_the_kernels_do_not_round_the_temperature(temperature, rows):
    logits = torch.tensor([[0, -temperature]] * rows)  # float32 rounds 0.1 up, and 0.7 down.
    labels = torch.zeros(rows, dtype=torch.long)
    _, gradient = value_and_gradient(
        fw.familywise_loss, logits, labels, reduction="sum", temperature=temperature
    )
    assert gradient.tolist() == [{0.1: [0, 0], 0.7: [-0.5, 0.5]}[temperature]] * rows


@pytest.mark.parametrize("temperature", [1e-30, 0.003, 1000 / 3, 1e30])
def test_long_rows(temperature, path):
    interpreted = path == "triton" and not torch.cuda.is_available()
    z = torch.randn(2, 9001 if interpreted else 200_003, dtype=torch.float64)
    logits = (z * torch.tensor([[1], [1e-5]]) * temperature).float()
    z = logits.double() / temperature
    value = fw.familywise_loss(logits, torch.arange(2), reduction="none", temperature=temperature)
    tau = sorted_threshold(z)
    assert_near(value.double() / temperature, 1 + tau[:, 0] - z.diagonal(), torch.float32)
    assert_near(fw.sparsemax(logits, temperature=temperature), (z - tau).clamp_min(0))


@each_kind
@pytest.mark.parametrize("shape", [(16, 5), (2, 300), (2, 5, 9)], ids=str)
def test_with_the_other_options(kind, shape, path):
    logits = torch.randn(shape, dtype=torch.float64) * 3
    target = logits.roll(1, 0).argmax(1) if kind == "labels" else torch.rand_like(logits)
    if kind == "labels":
        target[0] = -100
    options = {"weight": torch.rand(shape[1]), "label_smoothing": 0.2}
    torch.testing.assert_close(
        value_and_gradient(fw.FamilywiseLoss(temperature=7, **options), logits, target),
        value_and_gradient(lambda z: 7 * fw.familywise_loss(z / 7, target, **options), logits),
    )


@each_loss
def test_every_derivative(loss):
    logits, scores = torch.randn(2, 3, 5, dtype=torch.float64).requires_grad_()

    def function(z, scores):
        shares = fw.sparsemax(z, temperature=2.3)
        return loss(z, scores.softmax(1), reduction="none", temperature=2.3) + shares[:, 0] ** 2

    assert gradcheck(function, (logits, scores), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, (logits, scores), check_fwd_over_rev=True)
    assert_near(func.vmap(function)(logits[None], scores[None])[0], function(logits, scores))


def test_compiled_modules_follow_their_temperature():
    torch.compiler.reset()
    logits, labels, module = torch.randn(4, 9), torch.arange(4), fw.SparsemaxLoss(temperature=3)

    def function(z):
        options = {"temperature": module.temperature}
        return module(z, labels) + fw.estimate_support_size(z, **options).sum()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for module.temperature in (3.0, 0.3, 11.0):
        z = logits / module.temperature
        wanted = module.temperature * fw.sparsemax_loss(z, labels)
        assert_near(compiled(logits), wanted + fw.estimate_support_size(z).sum())


def test_sparsemax_loss_is_the_familywise_loss_averaged_over_margins(path):
    logits, labels, top = torch.randn(2, 5, dtype=torch.float64), torch.arange(2), 3.7
    for z, y in zip(logits, labels, strict=True):
        # The loss is linear in the margin between these knots, so midpoints integrate it exactly.
        knots = sorted({min(float((z - x).clamp_min(0).sum()), top) for x in z} | {top})
        area = sum(
            (b - a) * fw.familywise_loss(z, y, temperature=(a + b) / 2)
            for a, b in itertools.pairwise(knots)
        )
        assert_near(area / top, fw.sparsemax_loss(z, y, temperature=top))


@each_temperature
@pytest.mark.parametrize("method", ["root", "theorem5"])
def test_estimates(temperature, method):
    z = torch.randn(4, 1000, dtype=torch.float64) * torch.logspace(-4, 1, 4)[:, None]
    z[1, 0] = -math.inf
    actual = fw.estimate_support_size(
        (z * temperature).float(), -1, method, temperature=temperature
    )
    wanted = fw.estimate_support_size(z, -1, method).float()
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=0)


Z, Y = torch.tensor([[1.0, 0.5, -2]]), torch.tensor([1])
CALLS = [
    lambda t: fw.familywise_loss(Z, Y, temperature=t),
    lambda t: fw.sparsemax_loss(Z, Y, temperature=t),
    lambda t: fw.sparsemax(Z, temperature=t),
    lambda t: fw.support_size(Z, temperature=t),
    lambda t: fw.estimate_support_size(Z, temperature=t),
    lambda t: fw.FamilywiseLoss(temperature=t).temperature,
    lambda t: fw.SparsemaxLoss(temperature=t).temperature,
]


@pytest.mark.parametrize("call", CALLS)
def test_what_counts_as_a_temperature(call):
    for number in (8, np.float32(8), np.int64(8), Fraction(8)):
        torch.testing.assert_close(call(number), call(8.0))
    for bad in (0, -1.0, math.inf, math.nan, 1e-31, 1e31, None, "2", True, torch.tensor(2.0)):
        named = re.escape("a tensor" if torch.is_tensor(bad) else repr(bad))
        with pytest.raises((TypeError, ValueError), match=f"temperature must be .* not {named}"):
            call(bad)


@pytest.mark.parametrize("name", [name for name in _losses.__all__ if name.endswith("Loss")])
def test_modules_pickled_by_the_first_release(name):
    """They name their class's old home, and hold no temperature."""
    kind = getattr(fw, name)
    module = kind(reduction="sum")
    vars(module).pop("temperature", None)
    stored = pickle.dumps(module, protocol=2)
    old = stored.replace(kind.__module__.encode(), b"pyfamilywise._modules")
    assert old != stored
    assert pickle.loads(old)(Z, Y) == kind(reduction="sum")(Z, Y)
