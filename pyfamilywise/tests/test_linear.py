"""Both fused losses against their definitions, on every path."""

import math

import pytest
import torch
from fused import (
    all_logits,
    assert_all_near,
    check,
    each_loss,
    nothing_is_tiny,  # noqa: F401
    oracle_of,
    problem,
    results,
    route,  # noqa: F401
)
from torch.nn import functional

import pyfamilywise as fw

OPTIONS = [
    {},
    {"reduction": "none", "ignore_index": 7},
    {"reduction": "sum", "label_smoothing": 0.2},
    {"weight": True, "label_smoothing": 0.1, "ignore_index": 7},
    {"weight": True, "softcap": 1.5, "ignore_index": 7},
    {"softcap": 3000.0, "label_smoothing": 0.1},
    {"sparse_grad": True, "softcap": 4.0},
]


@each_loss
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("labels", [1, 4])
def test_options(loss, path, options, labels):
    h, w, b, y = problem()
    if labels > 1:  # With a repeat, some padding, and a row of padding alone.
        y = torch.randint(400, (6, labels))
        y[0, 1], y[3, :2], y[4] = y[0, 3], *[options.get("ignore_index", -100)] * 2
    y[1] = 7
    options = options | ({"weight": torch.rand(400)} if "weight" in options else {})
    check(loss, h, w, b, y, **options)


@each_loss
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("labels", [(), (1,), (3,), (0,)], ids=str)
@pytest.mark.usefixtures("route")
def test_batch_dimensions(loss, options, labels):
    h, w, b, _ = problem()
    y = torch.randint(5, 9, (2, 3, *labels), dtype=torch.int32)
    options = options | ({"weight": torch.rand(400)} if "weight" in options else {})
    if labels == (0,):
        _, *gradients = results(loss, h.view(2, 3, 20), w, b, y, **options)
        assert not any(gradient.to_dense().any() for gradient in gradients)
    else:
        check(loss, h.view(2, 3, 20), w, b, y, **options)
        check(loss, h[0], w, b, y[0, 0] + 4, **options)


@pytest.mark.parametrize("temperature", [1e-3, 0.3, 16, 1e4])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"label_smoothing": 0.1}], ids=str)
def test_temperature(path, temperature, options):
    check(fw.linear_familywise_loss, *problem(), temperature=temperature, **options)


@each_loss
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)],
)
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}], ids=str)
def test_dtypes(loss, path, dtype, tolerance, options):
    h, w, b, y = problem()
    got = check(loss, h.to(dtype), w.to(dtype), b.to(dtype), y, tolerance, **options)
    assert {x.dtype for x in got} == {dtype}


@each_loss
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 9, 100_003), (7, 300, 1025), (4100, 2, 70)])
def test_odd_shapes(loss, shape):
    check(loss, *problem(*shape), label_smoothing=0.1, tolerance=1e-4)


@each_loss
def test_strides(loss, path):
    h, w, b, y = problem()
    check(loss, h.T.contiguous().T, w.T.contiguous().T, b.repeat_interleave(2)[::2], y)
    check(loss, h.repeat(1, 2)[:, :20], w.repeat(1, 2)[:, 20:], b, y.repeat_interleave(2)[::2])


@each_loss
def test_the_weight_gradient_owes_nothing_to_the_last_one(loss):
    h, w, b, y = problem(features=400, classes=3001)  # Large enough that its pages are reused.
    for scale in (0, 1, 0):
        check(loss, torch.randn_like(h), w * scale, b * scale, y)


@each_loss
def test_smoothing_at_a_common_offset(loss):
    h, w, b, y = problem(classes=3001)
    check(loss, h, w * 0, b * 1e4 + 1e5, y, label_smoothing=0.1)


@each_loss
@pytest.mark.parametrize("masked", [0, 1, 399])
@pytest.mark.parametrize("by", ["bias", "weight"])
def test_smoothing_with_a_masked_class(loss, path, masked, by):
    h, w, b, y = problem()
    h[:, 0] = 1
    (b if by == "bias" else w[:, 0])[masked] = -1e9
    got = loss(h, w, y.clamp(2, 398), linear_bias=b, label_smoothing=0.1)
    wanted = oracle_of(loss)(
        h.double(), w.double(), y.clamp(2, 398), b.double(), label_smoothing=0.1
    )
    assert got.item() == pytest.approx(wanted.item(), rel=1e-6)


@each_loss
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.usefixtures("route")
def test_masked_classes(loss, path, softcap):
    h, w, b, y = problem()
    b[:100], y = -math.inf, y.clamp_min(100)
    assert not check(loss, h, w, b, y, softcap=softcap)[2][:100].any()
    weight = (b > -math.inf).float()
    check(loss, h, w, b, y, softcap=softcap, weight=weight, label_smoothing=0.1)
    assert loss(h, w, y, linear_bias=b, softcap=softcap, label_smoothing=0.1) == math.inf
    assert loss(h, w, y * 0, linear_bias=b, softcap=softcap) == math.inf
    assert loss(h, w, y, linear_bias=b - math.inf, softcap=softcap).isnan()


@each_loss
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 2.0}], ids=str)
@pytest.mark.usefixtures("route")
def test_bad_and_ignored_rows(loss, path, options):
    h, w, b, y = problem()
    h[1, 2], y[1] = math.inf, -100
    assert all(x.isfinite().all() for x in results(loss, h, w, b, y, **options))
    h[0, 3] = math.nan
    value, by_input, by_weight, _ = results(loss, h, w, b, y, reduction="none", **options)
    assert value.isnan().tolist() == by_input.isnan().all(1).tolist() == [True] + [False] * 5
    assert by_weight.isnan().all()
    assert (value[1], by_input[1].abs().sum()) == (0, 0)
    for rows in (6, 0):
        value, *gradients = results(loss, h[:rows], w, b, y[:rows] * 0 - 100, **options)
        assert value.isnan()
        assert not any(gradient.any() for gradient in gradients)


@each_loss
@pytest.mark.usefixtures("route")
def test_an_ignored_row_whose_logits_overflow(loss, path):
    h, w, b, y = problem()
    y[1] = -100
    wanted = results(oracle_of(loss), h, 8 * w, b, y, torch.float64)
    h[1, 2] = 3e38
    assert_all_near(results(loss, h, 8 * w, b, y), wanted)


@each_loss
@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.usefixtures("route")
def test_a_class_weight_of_zero_hides_no_bad_row(loss, path, fault):
    h, w, b, y = problem()
    weight = torch.ones(len(w)).index_fill(0, y[:3], 0)
    value, by_input, *_ = results(loss, h, w, b + fault, y, weight=weight, reduction="none")
    assert value.isnan().all()
    assert by_input.isnan().all()


@each_loss
@pytest.mark.usefixtures("route")
def test_full_smoothing_with_a_masked_label(loss, path):
    h, w, b, y = problem()
    b[y[0]] = -math.inf
    assert loss(h, w, y, linear_bias=b, label_smoothing=1.0) == math.inf


@pytest.mark.parametrize("dense_row", [None, 1, 2])
def test_sparse_gradient_holds_only_the_classes_touched(path, dense_row):
    h, w, b, y = problem(classes=5000)
    h = torch.randn_like(h)
    if dense_row is not None:
        h[dense_row] *= 1e-3
    gradient = check(fw.linear_familywise_loss, h, w, b, y, sparse_grad=True, reduction="none")[2]
    counted = [0, 1, 3, 4]  # `results` gives the other rows no upstream gradient.
    support = fw.sparsemax(functional.linear(h, w, b)[counted]) > 0
    touched = support.any(0).index_fill(0, y[counted], True)
    assert torch.equal(gradient.coalesce().indices()[0], touched.nonzero()[:, 0])


def test_a_row_that_is_right_by_the_margin_has_no_loss_and_no_gradient(path):
    h, w, _, _ = problem()
    h = torch.randn_like(h) * 1000
    y = all_logits(h, w).argmax(1)
    value, by_input, by_weight = results(fw.linear_familywise_loss, h, w, None, y, sparse_grad=True)
    assert (value, by_input.abs().sum(), by_weight.coalesce().values().numel()) == (0, 0, 0)


@each_loss
@pytest.mark.usefixtures("route")
def test_autocast_keeps_float32_products(loss):
    h, w, b, y = problem()
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(h, w, y, linear_bias=b, label_smoothing=0.1)
        assert check(loss, h.bfloat16(), w, b, y, tolerance=2**-7)[0].dtype == torch.float32
    assert value == loss(h, w, y, linear_bias=b, label_smoothing=0.1)


@each_loss
@pytest.mark.parametrize("frozen", [False, True])
def test_tied_weights_and_accumulation(loss, frozen):
    tokens, gradients = torch.randint(900, (2, 3, 5)), []
    table = torch.randn(900, 8, dtype=torch.float64, requires_grad=not frozen)
    shift = torch.randn(8, dtype=torch.float64, requires_grad=True)
    for function in (loss, oracle_of(loss)):
        table.grad = shift.grad = None
        for batch in tokens:
            losses = function(table[batch] + shift, table, batch.roll(1), reduction="none")
            losses.div_(2).sum().backward()
        gradients.append([shift.grad, table.grad])
    torch.testing.assert_close(*gradients)


@each_loss
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "label_smoothing": 0.1}], ids=str)
def test_probabilities(loss, options):
    h, w, b, _ = problem()
    check(loss, h, w, b, torch.rand(6, 400).softmax(1), **options)


@each_loss
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparse_grad": True, "label_smoothing": 0.1}, "whose gradient is dense"),
        ({"sparse_grad": True, "target": torch.ones(2, 5) / 5}, "a target of probabilities"),
        ({"linear_weight": torch.zeros(5, 4)}, r"shapes \(2, 3\) and \(5, 4\)"),
        ({"linear_weight": torch.zeros(5, 3).double()}, "linear_weight is torch.float64"),
        ({"linear_weight": torch.zeros(3).expand(2**31, 3)}, "1 to 2147483584 classes"),
        ({"linear_bias": torch.zeros(4)}, r"linear_bias must have shape \(5,\)"),
        ({"target": torch.tensor([0, 5])}, "Target 5 is out of bounds"),
        ({"target": torch.tensor([[0, 1], [2, -1]])}, r"Target -1 is out of bounds.*row 1"),
        (
            {"target": torch.zeros(3, 2).long()},
            r"\(2,\) or \(2, L\), but target has shape \(3, 2\)",
        ),
        ({"target": torch.zeros(2).bool()}, "target is torch.bool"),
        ({"softcap": 0}, "softcap must be a positive finite number"),
        ({"softcap": math.inf}, "softcap must be a positive finite number"),
        ({"reduction": "avg"}, "not 'avg'"),
    ],
)
@pytest.mark.usefixtures("route")
def test_bad_arguments(loss, change, message):
    good = {
        "input": torch.zeros(2, 3),
        "linear_weight": torch.zeros(5, 3),
        "target": torch.tensor([0, 1]),
    }
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        loss(**good | change)


@pytest.mark.parametrize("temperature", [0, -1.0, math.nan, math.inf, None])
def test_bad_temperatures(temperature):
    h, w, _, y = problem()
    with pytest.raises((ValueError, TypeError), match="temperature must be a positive finite"):
        fw.linear_familywise_loss(h, w, y, temperature=temperature)
