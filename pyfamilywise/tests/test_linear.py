"""The fused layer against the unfused loss in float64."""

import math

import pytest
import torch
from torch.nn import functional

import pyfamilywise as fw
from pyfamilywise._linear import layer, screening


def unfused(input, linear_weight, target, linear_bias=None, **options):
    logits = functional.linear(input, linear_weight, linear_bias)
    return fw.familywise_loss(logits, target, **options)


def results(loss, h, w, b, y, dtype=None, **options):
    leaves = [x.to(dtype or x.dtype).detach().requires_grad_() for x in (h, w, b) if x is not None]
    value = loss(*leaves[:2], y, linear_bias=None if b is None else leaves[2], **options)
    upstream = torch.arange(1, value.numel() + 1).reshape(value.shape) % 3 / 2
    return [value, *torch.autograd.grad(value, leaves, upstream.to(value.dtype))]


def check(h, w, b, y, tolerance=2e-5, **options):
    actual = results(fw.linear_familywise_loss, h, w, b, y, **options)
    options.pop("sparse_grad", None)
    for got, wanted in zip(
        actual, results(unfused, h, w, b, y, torch.float64, **options), strict=True
    ):
        scale = max(float(wanted.detach().nan_to_num(0, 0, 0).abs().max()), 1e-3)
        torch.testing.assert_close(
            got.to_dense().double(), wanted, rtol=0, atol=tolerance * scale, equal_nan=True
        )
    return actual


def problem(rows=6, features=20, classes=400):
    """Rows from peaked to flat, so that some are listed and some are dense."""
    h = torch.randn(rows, features) * torch.logspace(0, -4, rows)[:, None]
    y = torch.randint(classes, (rows,))
    return h, torch.randn(classes, features) / 2, torch.randn(classes) * 1e-4, y


@pytest.fixture(autouse=True)
def narrow_tiles(monkeypatch):
    """So that small layers have several tiles too."""
    monkeypatch.setattr(layer, "_LEAST_TILE", 0)


@pytest.fixture(params=[False, True], ids=["exact", "screened"])
def screened(request, monkeypatch):
    """Screening is right on any processor. It is only faster on some."""
    monkeypatch.setattr(
        screening, "pays", lambda layer, _: request.param and layer.dtype is torch.float32
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "ignore_index": 7},
        {"reduction": "sum", "label_smoothing": 0.2},
        {"weight": True, "label_smoothing": 0.1, "ignore_index": 7},
        {"sparse_grad": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("flat_rows", [False, True])
def test_options(path, options, flat_rows):
    h, w, b, y = problem()
    y[1] = 7
    options = options | ({"weight": torch.rand(400)} if "weight" in options else {})
    check(h if flat_rows else torch.randn_like(h), w, b, y, **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)],
)
def test_dtypes(path, dtype, tolerance):
    h, w, b, y = problem()
    assert {x.dtype for x in check(h.to(dtype), w.to(dtype), b.to(dtype), y, tolerance)} == {dtype}


@pytest.mark.usefixtures("build", "screened")
@pytest.mark.parametrize(
    "case", ["plain", "no bias", "offset", "zero", "masked", "strided", "twins"]
)
def test_many_tiles_and_chunks(case):
    h, w, b, y = problem(rows=101, features=45, classes=9001)
    if case == "offset":  # As in trained models. Sixteenths keep the float32 products exact.
        h, w, b = (torch.randn_like(h) * 8).round() / 16 + 4, (w * 16).round() / 16 - 2, None
    elif case == "zero":
        w, b = torch.zeros_like(w), torch.zeros_like(b)
    elif case == "masked":
        b[:3000], y = -math.inf, y.clamp_min(3000)
    elif case == "strided":
        h, w = h.T.contiguous().T, w.T.contiguous().T
    elif case == "twins":  # Classes that bfloat16 cannot tell apart.
        h, w = torch.randn_like(h) * 300, w[:300].repeat(31, 1)[:9001] + 1e-3 * torch.randn_like(w)
    check(h, w, None if case == "no bias" else b, y, reduction="none", tolerance=1e-4)


@pytest.mark.parametrize("spread", [2**-10, 1, 2**10])
@pytest.mark.usefixtures("build")
def test_screening_stays_within_its_bound(spread):
    # Every element lies just short of a rounding boundary, so that all errors point one way.
    h = torch.randn(50, 64).sign() * (1 + 2**-8 - 2**-20) * spread
    h, w = torch.cat([h, -h]), torch.cat([h, -h]) / spread
    screen = screening.Screen(layer.Layer(w, None, len(h), torch.float32), h)
    products, bias, error = screen.estimate(slice(0, len(w)))
    truth = h.double() @ (w.double() - screen._n).T
    bound = error[:, None] + screening.ROUNDING * products.abs().double()
    used = ((products.double() + bias - truth).abs() / bound).max()
    assert 0.5 < used <= 1


def test_dense_rows_of_a_strided_input_keep_their_support(path):
    h, w = torch.randn(768, 5).T, torch.randn(1, 768).repeat(400, 1) * 500
    by_bias = results(fw.linear_familywise_loss, h, w, torch.zeros(400), torch.arange(5))[3]
    assert abs(by_bias.sum()) < 1e-5


@pytest.mark.parametrize("dense_rows", [1, 7, 8, 9, 33, 70])
def test_dense_rows_among_listed_and_ignored_ones(dense_rows):
    h, w, b, y = problem(rows=80, classes=3001)
    order = torch.randperm(80)
    h = torch.randn_like(h)
    h[order[:dense_rows]] *= 1e-4
    y[order[-3:]] = -100
    check(h, w, b, y, reduction="none", tolerance=1e-4)


def test_the_weight_gradient_owes_nothing_to_the_last_one():
    h, w, b, y = problem(features=400, classes=3001)  # Large enough that its pages are reused.
    for scale in (0, 1, 0):
        check(torch.randn_like(h), w * scale, b * scale, y)


@pytest.mark.parametrize("shape", [(1, 1, 1), (6, 20, 400), (3, 9, 100_003), (101, 45, 9001)])
def test_tiles_of_their_usual_width(monkeypatch, shape):
    monkeypatch.undo()
    check(*problem(*shape), label_smoothing=0.1, tolerance=1e-4)


def test_smoothing_at_a_common_offset():
    h, w, b, y = problem(classes=3001)
    check(h, w * 0, b * 1e4 + 1e5, y, label_smoothing=0.1)


def test_bad_and_ignored_rows(path):
    h, w, b, y = problem()
    h[0, 3], h[1, 2], y[1] = math.nan, math.inf, -100
    value, by_input, by_weight, _ = results(fw.linear_familywise_loss, h, w, b, y, reduction="none")
    assert value.isnan().tolist() == by_input.isnan().all(1).tolist() == [True] + [False] * 5
    assert by_weight.isnan().all()
    assert (value[1], by_input[1].abs().sum()) == (0, 0)
    value, *gradients = results(fw.linear_familywise_loss, h, w, b, torch.full_like(y, -100))
    assert value.isnan()
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("dense_row", [None, 1, 2])
def test_sparse_gradient_holds_only_the_classes_touched(dense_row):
    h, w, b, y = problem(classes=5000)
    h = torch.randn_like(h)
    if dense_row is not None:
        h[dense_row] *= 1e-3
    gradient = check(h, w, b, y, sparse_grad=True, reduction="none")[2].coalesce()
    counted = [0, 1, 3, 4]  # `results` gives the other rows no upstream gradient.
    support = fw.sparsemax(functional.linear(h, w, b)[counted]) > 0
    touched = support.any(0).index_fill(0, y[counted], True)
    assert torch.equal(gradient.indices()[0], touched.nonzero()[:, 0])


@pytest.mark.usefixtures("screened")
def test_autocast_keeps_float32_products():
    h, w, b, y = problem()
    with torch.autocast("cpu", torch.bfloat16):
        assert check(h, w, b, y)[0].dtype == torch.float32
        assert check(h.bfloat16(), w, b, y, tolerance=2**-7)[0].dtype == torch.float32


@pytest.mark.parametrize("frozen", [False, True])
def test_tied_weights_and_accumulation(frozen):
    tokens, gradients = torch.randint(900, (2, 3, 5)), []
    table, shift = torch.randn(900, 8, requires_grad=not frozen), torch.randn(8, requires_grad=True)
    for loss in (
        fw.linear_familywise_loss,
        lambda h, w, y: unfused(h.flatten(0, 1), w, y.flatten()),
    ):
        table.grad = shift.grad = None
        for batch in tokens:
            loss(table[batch] + shift, table, batch.roll(1)).backward()
        gradients.append([shift.grad, table.grad])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("option", ["create_graph", "vectorize"])
def test_derivatives_that_it_lacks_are_named(option):
    h, w, _, y = problem()
    with pytest.raises(RuntimeError, match=f"{option}=True.*use familywise_loss"):
        torch.autograd.functional.jacobian(
            lambda x: fw.linear_familywise_loss(x, w, y), h, **{option: True}
        )


def test_probabilities():
    h, w, b, _ = problem()
    check(h, w, b, torch.rand(6, 400).softmax(1))


def test_module_with_sparse_adam():
    module, h = fw.LinearFamilywiseLoss(16, 500, bias=True, sparse_grad=True), torch.randn(8, 16)
    optimizer, y = torch.optim.SparseAdam(module.parameters(), lr=0.1), torch.arange(8)
    for _ in range(20):
        optimizer.zero_grad()
        module(h, y).backward()
        optimizer.step()
    assert torch.equal(module.linear(h).argmax(-1), y)
    fw.LinearFamilywiseLoss(16, 500, bias=True).load_state_dict(module.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparse_grad": True, "label_smoothing": 0.1}, "whose gradient is dense"),
        ({"linear_weight": torch.zeros(5, 4)}, r"shapes \(2, 3\) and \(5, 4\)"),
        ({"linear_weight": torch.zeros(5, 3).double()}, "linear_weight is torch.float64"),
        ({"linear_weight": torch.zeros(3).expand(2**31, 3)}, "1 to 2147483647 classes"),
        ({"linear_bias": torch.zeros(4)}, r"linear_bias must have shape \(5,\)"),
        ({"target": torch.tensor([0, 5])}, "Target 5 is out of bounds"),
    ],
)
def test_bad_arguments(change, message):
    good = {
        "input": torch.zeros(2, 3),
        "linear_weight": torch.zeros(5, 3),
        "target": torch.tensor([0, 1]),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        fw.linear_familywise_loss(**good | change)
