"""Values and gradients against the oracles, on every path."""

import pytest
import torch
from oracle import (
    LOSSES,
    assert_near,
    exact,
    expected,
    make_target,
    project,
    sorted_threshold,
    value_and_gradient,
)

import pyfamilywise as fw

pytestmark = pytest.mark.usefixtures("path")
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def check(loss, logits, target):
    upstream = (torch.rand(len(logits)) + 0.5).to(logits.dtype)
    value, gradient = value_and_gradient(loss, logits, target, reduction="none", upstream=upstream)
    wanted_value, wanted_gradient = expected(loss, logits, target)
    assert value.dtype == gradient.dtype == logits.dtype
    assert_near(value, wanted_value)
    assert_near(gradient, wanted_gradient * upstream.double()[:, None])


@pytest.mark.parametrize(
    ("z", "y", "value", "gradient"),
    [
        ([1, 0.8, 0.1, -1], 0, 0.4, [-0.5, 0.5, 0, 0]),
        ([1, 0.8, 0.1, -1], 2, 1.3, [0.5, 0.5, -1, 0]),
        ([1.0, 0, 0], 0, 0, [0, 0, 0]),
        ([0.0, 0, 0, 0], 0, 0.75, [-0.75, 0.25, 0.25, 0.25]),
        ([3.0], 0, 0, [0]),
    ],
)
@pytest.mark.parametrize("rows", [1, 19])
def test_worked_familywise(z, y, value, gradient, rows):
    logits, labels = torch.tensor([z] * rows), torch.full((rows,), y)
    actual = value_and_gradient(fw.familywise_loss, logits, labels, reduction="none")
    assert actual[0].tolist() == pytest.approx([value] * rows)
    assert actual[1].tolist() == [gradient] * rows


@pytest.mark.parametrize(
    ("loss", "values"),
    [
        (fw.sparsemax_loss, [1, 0.6125]),
        (fw.fitzpatrick_sparsemax_loss, [0.5, 0.3703125]),
        (fw.logistic_loss, [1.49020321, 0.37548244]),
        (fw.fitzpatrick_logistic_loss, [0.65619159, 0.18018569]),
    ],
)
def test_worked_proportions(loss, values):
    z = torch.tensor([[1, 2, -0.5, 0.3]] * 2, dtype=torch.float64)
    y = torch.tensor([[1, 0, 0, 0], [0.5, 0.25, 0, 0.25]], dtype=torch.float64)
    assert loss(z, y, reduction="none").tolist() == pytest.approx(values, abs=1e-8)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["labels", "proportions"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(9, 7), (4, 333)])
def test_against_oracle(loss, kind, dtype, rows, classes):
    logits = torch.randn(rows, classes) * torch.logspace(-3, 1.5, rows)[:, None]
    check(loss, logits.to(dtype), make_target(kind, rows, classes, dtype))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["labels", "proportions"])
def test_rows_of_several_blocks(loss, kind):
    logits = torch.randn(3, 4501) * torch.tensor([[0.001], [1], [1]])
    logits[2] = logits[2].sort().values
    check(loss, logits, make_target(kind, 3, 4501))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["labels", "proportions"])
@pytest.mark.parametrize("offset", [1e5, -1e5, 1e30])
def test_a_common_offset_costs_no_accuracy(loss, kind, offset):
    logits, target = torch.randn(9, 21) + offset, make_target(kind, 9, 21)
    actual = value_and_gradient(loss, logits, target, reduction="none")
    for got, wanted in zip(actual, expected(loss, logits - logits[:, :1], target), strict=True):
        assert_near(got, wanted)


@pytest.mark.parametrize("loss", [fw.logistic_loss, fw.fitzpatrick_logistic_loss])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_extreme_logits_and_shares(loss, dtype):
    logits = torch.tensor([[1e4, -1e4, 0, 3], [-1e4, 1e4, 9999, 0], [0, 1, 2, 3]], dtype=dtype)
    for y in ([1e-30, 1, 0, 0], [0.5, 1e-30, 0.5, 1e-30], [1, 0, 0, 0]):
        check(loss, logits, torch.tensor([y] * 3, dtype=dtype))


@pytest.mark.parametrize("classes", [1, 2, 3, 5, 16, 33, 70, 300])
@pytest.mark.parametrize("rows", [7, 12])
def test_ties_and_logits_on_the_threshold(classes, rows):
    logits, labels = torch.randint(-12, 12, (rows, classes)) / 8, torch.randint(classes, (rows,))
    check(fw.familywise_loss, logits, labels)
    sizes = [sum(p > 0 for p in project(exact(z))) for z in logits.tolist()]
    assert fw.support_size(logits).tolist() == sizes


def shaped_rows(classes):
    normal = torch.randn(classes)
    half = torch.arange(classes) < classes // 2
    return torch.stack(
        [
            normal,
            normal * 1e-3,
            normal * 1e-6,
            normal.sort().values,
            normal.sort().values * 1e-5,
            torch.zeros(classes),
            normal.round(),
            normal.masked_fill(half, -1e9),
            normal.masked_fill(half, -torch.inf),
            (normal * 1e-7).index_fill(0, torch.tensor([classes - 1]), 0.5),
        ]
    )


@pytest.mark.parametrize("together", [True, False])
def test_long_rows_of_every_shape(together, path):
    # Long enough for the candidates to overflow and, one at a time, for a row to be split.
    interpreted = path == "triton" and not torch.cuda.is_available()
    logits = shaped_rows(9001 if interpreted else 200_003).double()
    for z in [logits] if together else logits.split(1):
        labels, tau = torch.full((len(z),), z.shape[1] - 2), sorted_threshold(z)
        inside = z > tau
        value, gradient = value_and_gradient(fw.familywise_loss, z, labels, reduction="none")
        assert_near(value, 1 + tau[:, 0] - z[:, -2])
        one_hot = torch.nn.functional.one_hot(labels, z.shape[1])
        assert_near(gradient, inside.double() / inside.sum(1, keepdim=True) - one_hot)
        assert_near(fw.sparsemax(z.float()), (z - tau).clamp_min(0))


@pytest.mark.parametrize(
    ("shape", "dim"), [((5, 3, 2), 0), ((2, 9, 4), 1), ((2, 3, 4), -1), ((3, 700), -1)]
)
@pytest.mark.parametrize("std", [0.01, 1])
def test_sparsemax_and_its_gradient(dim, shape, std):
    def by_sorting(z, dim):
        rows = z.transpose(dim, 1)
        return (rows - sorted_threshold(rows)).clamp_min(0).transpose(dim, 1)

    logits, upstream = torch.randn(shape) * std, torch.randn(shape)
    actual = value_and_gradient(fw.sparsemax, logits, dim, upstream=upstream)
    wanted = value_and_gradient(by_sorting, logits.double(), dim, upstream=upstream.double())
    assert_near(actual[0], wanted[0])
    assert_near(actual[1], wanted[1])
    assert torch.equal(fw.support_size(logits, dim), (wanted[0] > 0).sum(dim))


@pytest.mark.parametrize("classes", [100, 5000])
def test_fitzpatrick_sparsemax_with_a_share_on_every_class(classes):
    logits = torch.randn(6, classes) * torch.tensor([1e-4, 0.01, 0.01, 0.3, 1, 30])[:, None]
    target = (torch.randn(6, classes) * torch.tensor([1, 1, 5, 30, 5, 1])[:, None]).softmax(1)
    value, gradient = value_and_gradient(
        fw.fitzpatrick_sparsemax_loss, logits, target, reduction="none"
    )
    y = target.double() / target.double().sum(1, keepdim=True)
    middle = (y + logits) / 2
    projection = (middle - sorted_threshold(middle)).clamp_min(0)
    assert_near(value, ((y - middle).square() - (projection - middle).square()).sum(1))
    assert_near(gradient, projection - y)


@pytest.mark.parametrize("classes", [100, 5000])
def test_fitzpatrick_logistic_with_a_share_on_every_class(classes):
    """So many shares are solved in float32. The float64 path is checked against the oracle above."""
    logits = torch.randn(8, classes) * torch.tensor([0.01, 1, 1, 1, 1, 5, 30, 300])[:, None]
    sharpness = torch.tensor([0.01, 1, 1, 1, 30, 5, 1, 30])[:, None]
    target = (torch.randn(8, classes) * sharpness).softmax(1)
    target[1] = logits[1].softmax(0)
    logits[2, 0], logits[3] = torch.finfo().min / 2, logits[3] + 1e4
    logits[4, 0], target[4, 0] = torch.finfo().min / 2, 1e-37
    target[4] /= target[4].sum()
    actual, wanted = (
        value_and_gradient(fw.fitzpatrick_logistic_loss, logits.to(dtype), own, reduction="none")
        for dtype, own in [
            (torch.float32, target),
            (torch.float64, target.double() / target.double().sum(1, keepdim=True)),
        ]
    )
    for got, expectation in zip(actual, wanted, strict=True):
        assert_near(got, expectation)
