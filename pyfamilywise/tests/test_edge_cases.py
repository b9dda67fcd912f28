"""Masks, NaN, ignored rows, empty batches and bad arguments, for every loss on every path."""

import math

import pytest
import torch
from oracle import LOSSES, assert_near, expected, make_target, value_and_gradient

import pyfamilywise as fw

pytestmark = pytest.mark.usefixtures("path")
each_loss = pytest.mark.parametrize("loss", LOSSES)
each_kind = pytest.mark.parametrize("kind", ["labels", "proportions"])


@each_loss
@each_kind
@pytest.mark.parametrize("classes", [6, 300])
def test_masked_classes(loss, kind, classes):
    logits, target = torch.randn(8, classes), make_target(kind, 8, classes)
    shares = torch.nn.functional.one_hot(target, classes) if kind == "labels" else target
    logits[(torch.rand(8, classes) < 0.5) & (shares == 0)] = -math.inf
    logits[0, shares[0].argmax()], logits[0, shares[0].argmin()] = -math.inf, 0
    value, gradient = value_and_gradient(loss, logits, target, reduction="none")
    assert value.isinf().tolist() == [True] + [False] * 7
    wanted = expected(loss, logits, target)
    assert_near(value, wanted[0])
    assert_near(gradient, wanted[1])
    assert not gradient[1:][logits[1:].isinf()].any()


@pytest.mark.parametrize("rows", [1, 9])
def test_smoothing_onto_a_masked_class(rows):
    logits, labels = torch.tensor([[1, 0.5, -math.inf]] * rows), torch.zeros(rows, dtype=torch.long)
    assert fw.familywise_loss(logits, labels, label_smoothing=0.1) == math.inf
    weight = torch.tensor([1.0, 1, 0])
    masked = fw.familywise_loss(logits, labels, weight, label_smoothing=0.1)
    assert_near(
        masked, fw.familywise_loss(logits.clamp_min(-9), labels, weight, label_smoothing=0.1)
    )


@each_loss
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("classes", "step"), [(9, 1), (150, 1), (4200, 131)])
def test_a_bad_logit_at_every_position_spoils_its_row_alone(loss, poison, classes, step, path):
    if path == "triton" and not torch.cuda.is_available():
        step *= 1 + classes // 20 // step  # The interpreter takes a tenth of a second a row.
    places = torch.tensor([*range(0, classes, step), classes - 1])
    logits = torch.randn(len(places) + 2, classes)
    logits[torch.arange(len(places)), places] = poison
    logits[-2] = -math.inf
    labels = torch.ones(len(logits), dtype=torch.long)
    value, gradient = value_and_gradient(loss, logits, labels, reduction="none")
    assert value[:-1].isnan().all()
    assert gradient[:-1].isnan().all()
    alone = value_and_gradient(loss, logits[-1], labels[-1])
    assert_near(value[-1], alone[0])
    assert_near(gradient[-1], alone[1])


def test_sparsemax_of_bad_and_masked_rows():
    logits = torch.tensor([[0, math.nan, 1], [-math.inf] * 3, [0, -math.inf, 0.5]])
    value, gradient = value_and_gradient(fw.sparsemax, logits, upstream=torch.eye(3))
    assert value[:2].isnan().all()
    assert gradient[:2].isnan().all()
    assert (value[2].tolist(), gradient[2].tolist()) == ([0.25, 0, 0.75], [-0.5, 0, 0.5])
    assert fw.support_size(logits).tolist() == [0, 0, 2]


@each_loss
@pytest.mark.parametrize("classes", [5, 300])
def test_ignored_rows_hold_anything(loss, classes):
    logits, labels = torch.randn(9, classes), torch.tensor([-100] * 3 + [1] * 6)
    logits[:3] = torch.tensor([[math.nan], [math.inf], [-math.inf]])
    value, gradient = value_and_gradient(loss, logits, labels)
    wanted = value_and_gradient(loss, logits[3:], labels[3:])
    assert_near(value, wanted[0])
    assert_near(gradient[3:], wanted[1])
    assert not gradient[:3].any()


@each_loss
@pytest.mark.parametrize("shape", [(0, 5), (0, 2000), (9, 5), (2, 300), (2, 5, 0)], ids=str)
def test_nothing_to_average(loss, shape):
    logits, labels = torch.randn(shape), torch.full(shape[:1] + shape[2:], -100)
    mean, gradient = value_and_gradient(loss, logits, labels)
    assert mean.isnan()
    assert gradient.shape == shape
    assert not gradient.any()
    assert loss(logits, labels, reduction="sum") == 0


def skip_on_gpu():
    if torch.empty(0).is_cuda:
        pytest.skip("a device-side assertion ends the process: see test_gpu.py")


@each_loss
@pytest.mark.parametrize("label", [-1, 7, 2**40])
@pytest.mark.parametrize("rows", [2, 20])
def test_label_out_of_range(loss, label, rows):
    skip_on_gpu()
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds for 7 classes"):
        loss(torch.randn(rows, 7), torch.tensor([0] * (rows - 1) + [label]))


@pytest.mark.parametrize("loss", LOSSES[1:])
@pytest.mark.parametrize("row", [[1.5, -0.5], [0.5, 0.499], [0, 0], [math.nan, 1]])
def test_proportions_out_of_range(loss, row):
    skip_on_gpu()
    with pytest.raises(IndexError, match="those of row 1 sum to"):
        loss(torch.randn(2, 2), torch.tensor([[0.5, 0.5], row]))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str
)
def test_rounded_proportions_are_accepted(dtype):
    target = torch.randn(2, 3001, dtype=torch.float64).softmax(1).to(dtype)
    target[1] = 1 / 3001
    assert fw.sparsemax_loss(torch.randn(2, 3001).to(dtype), target).isfinite()
