"""The routes through the C++ engine: that each is taken where it pays, and that each is exact."""

import gc
import math
import weakref

import pytest
import torch
from fused import (
    all_logits,
    check,
    counted_work,
    each_loss,
    gaussian,
    nothing_is_tiny,  # noqa: F401
    problem,
    results,
    rounds,
)

import pyfamilywise as fw
from pyfamilywise._backends.cpu import linear
from pyfamilywise._linear.records import Layer, Options

familywise = fw.linear_familywise_loss


def supports(h, w, b=None, **options):
    labels = torch.zeros(len(h), 1, dtype=torch.long)
    return linear.support(Layer(h, w, b), labels, Options(**options)).lists


@pytest.mark.usefixtures("build")
def test_small_supports_are_screened_and_listed():
    h, w, b, y = gaussian(50, 200, 20_000)
    with counted_work() as work:
        check(familywise, h, w, b, y)
    assert work["exact"] + work["int16"] + work["int8"] == 50 * 20_000
    assert work["exact"] < 50 * 2000 or not rounds()
    assert work["rescored"] < 50 * 200
    assert work["repeated"] == 0
    lists = supports(h, w)
    assert torch.equal(lists.sizes.long(), fw.support_size(all_logits(h.double(), w.double())))
    assert lists.sizes.max() < lists.classes.shape[1]


def test_bytes_are_used_where_the_processor_has_them():
    if not ("_avx512" in linear.kernels().__file__ and torch.cpu._is_vnni_supported()):
        pytest.skip("needs AVX-512 VNNI")
    for function in (familywise, lambda h, w, _: fw.linear_topk(h, w, 5)):
        h, w, _, y = gaussian(50, 200, 20_000)
        with counted_work() as work:
            function(h, w, y)
        assert work["int8"] > 0.8 * 50 * 20_000


@pytest.mark.parametrize(("std", "precision"), [(1, "bfloat16"), (100, "int16"), (1e5, "exact")])
def test_matrix_registers_are_used_while_their_error_is_small(std, precision):
    if not ("_avx512" in linear.kernels().__file__ and linear.has_amx()):
        pytest.skip("needs AMX")
    h, w, _, y = gaussian(50, 200, 20_000, std)
    with counted_work() as work:
        fw.linear_retrieval_cross_entropy(h, w, y)
    assert work[precision] == 50 * 20_000


@pytest.mark.usefixtures("build")
def test_only_rows_that_outgrow_their_lists_are_repeated():
    h, w, b, y = gaussian(100, 32, 20_000)
    h[::10] *= 1e-5
    y[[0, 1, 2]] = -100
    with counted_work() as work:
        check(familywise, h, w, b, y, reduction="none", tolerance=1e-4)
    assert work["repeated"] == 9
    assert work["exact"] + work["int16"] + work["int8"] < 100 * 20_000
    lists = supports(h, w)
    assert (lists.sizes > lists.classes.shape[1]).nonzero()[:, 0].tolist() == list(
        range(0, 100, 10)
    )


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("temperature", [4, 100, 1000, 4000, 1e5])
@pytest.mark.parametrize("options", [{}, {"sparse_grad": True, "softcap": 8.0}], ids=str)
def test_supports_of_every_size(temperature, options):
    h, w, _, y = gaussian(31, 70, 5003)
    h, w = (h * 16).round() / 16, (w * 256).round() / 256  # So that float32 products are exact.
    h[3], y[3] = math.nan, -100
    got = results(familywise, h, w, torch.zeros(5003), y, temperature=temperature, **options)
    wanted = check(
        familywise,
        h.nan_to_num(),
        w,
        torch.zeros(5003),
        y,
        1e-4,
        temperature=temperature,
        **options,
    )
    torch.testing.assert_close([x.to_dense() for x in got], [x.to_dense() for x in wanted])


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_dense_products_in_the_backward_pass(loss, dtype):
    h, w, b, y = problem(rows=150, features=70, classes=301)
    tolerance = 2**-7 if dtype is torch.bfloat16 else 2e-5
    check(loss, *(x.to(dtype) for x in (h / 100, w, b)), y, tolerance, label_smoothing=0.1)


CASES = ["offset", "zero", "masked", "far below", "twins", "rising", "outliers", "tiny", "huge"]


def hard_layer(case):
    h, w, _, y = gaussian(37, 45, 9001)
    b = None
    if case == "offset":  # As in trained models. Sixteenths keep the float32 products exact.
        h, w = (h * 8).round() / 16 + 4, (w * 32).round() / 16 - 2
    elif case == "zero":
        w = torch.zeros_like(w)
    elif case in ("masked", "far below"):
        b, y = torch.zeros(9001), y.clamp_min(3000)
        b[:3000] = -math.inf if case == "masked" else -1e9
    elif case == "twins":  # Classes that integers cannot tell apart.
        h, w = h * 300, w[:300].repeat(31, 1)[:9001] + 2e-4 * torch.randn_like(w)
    elif case == "rising":
        b = torch.linspace(0, 300, 9001)
    elif case == "outliers":
        h[:, 0] *= 100
        h[5] *= 1000
        w[:, 0] /= 100
        w[::1000] *= 30
    elif case == "tiny":
        h, w = h * 1e-25, w * 1e25
    elif case == "huge":
        h, w = h * 1e25, w * 1e-25
    return h, w, b, y


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("case", CASES)
def test_screening_loses_nothing(case):
    h, w, b, y = hard_layer(case)
    z = all_logits(h.double(), w.double(), b if b is None else b.double())
    assert torch.equal(supports(h, w, b).sizes.long(), fw.support_size(z))
    check(familywise, h, w, b, y, reduction="none", tolerance=1e-4)
    top = fw.linear_topk(h, w, 7, linear_bias=b)
    torch.testing.assert_close(z.gather(1, top.indices), z.topk(7).values, rtol=1e-6, atol=0)


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("case", CASES)
def test_cross_entropy_is_closer_than_bfloat16(case):
    h, w, b, y = hard_layer(case)
    z = all_logits(h.double(), w.double(), b if b is None else b.double())
    wanted = torch.nn.functional.cross_entropy(z, y, reduction="none")
    with torch.autocast("cpu", torch.bfloat16):
        rounded = torch.nn.functional.cross_entropy(all_logits(h, w, b), y, reduction="none")
    with counted_work() as work:
        got = fw.linear_retrieval_cross_entropy(h, w, y, linear_bias=b, reduction="none")
    assert (work["int16"] + work["bfloat16"] > 0) == (rounds() and case not in ("tiny", "huge"))
    assert (got - wanted).abs().max() <= (rounded - wanted).abs().max() / 4 + 1e-4


@pytest.mark.usefixtures("build")
def test_a_winner_whose_rounding_errors_all_point_down_is_found():
    # The first feature sets the scale of a byte. The winner's others all round down by nearly a half.
    h, w = torch.ones(64, 256), torch.zeros(8192, 256)
    h[1::2] = -1
    w[:, 0] = torch.tensor([127.0, -127.0]).repeat(4096)
    w[:, 1:] = torch.randn(8192, 255) / 100
    w[0, 1:121], w[-2, 1:] = 1, 0.49
    w[1, 1:121] = -1
    with counted_work() as work:
        assert fw.linear_topk(h, w, 1).indices[::2].unique().tolist() == [8190]
    assert work["int8"] + work["int16"] > 0 or not rounds()


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("where", ["weight", "bias", "input"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("loss", [familywise, fw.linear_retrieval_cross_entropy])
def test_screening_hides_no_number_that_is_not_finite(where, value, loss):
    h, w, _, y = gaussian(30, 32, 5000)
    b = torch.zeros(5000)
    {"weight": w[4321], "bias": b[4321:], "input": h[7]}[where][0] = value
    z = all_logits(h, w, b)
    got = loss(h, w, y, linear_bias=b, reduction="none")
    assert torch.equal(got.isnan(), (z.isnan() | (z == math.inf)).any(1))


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("temperature", [1, 300, 1e5, None])
def test_any_number_of_threads_gives_the_same_bits(temperature):
    h, w, _, y = gaussian(100, 40, 6000)
    loss = fw.linear_retrieval_cross_entropy if temperature is None else familywise
    options = {} if temperature is None else {"temperature": temperature}
    outcomes = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        outcomes.append(results(loss, h, w, torch.zeros(6000), y, **options))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("loss", [familywise, fw.linear_retrieval_cross_entropy])
def test_a_weight_changed_through_data_is_seen(loss):
    h, w, _, y = gaussian(30, 32, 5000)
    loss(h, w, y)
    w.data.neg_()
    assert loss(h, w, y) == loss(h, w.clone(), y)


def test_tiny_layers_are_not_fused(monkeypatch):
    monkeypatch.undo()
    for shape, fused in [((8, 16, 100), False), ((64, 64, 5000), True)]:
        h, w, _, y = gaussian(*shape)
        for function in (
            familywise,
            fw.linear_retrieval_cross_entropy,
            lambda h, w, _: fw.linear_topk(h, w, 3),
        ):
            with counted_work() as work:
                function(h, w, y)
            assert bool(work) == fused
    h, w, _, y = gaussian(8, 16, 100)
    with counted_work() as work:
        fw.linear_retrieval_cross_entropy(h, w, y, samples=10)
    assert work, "samples must take effect"


@pytest.mark.parametrize("loss", [familywise, fw.linear_retrieval_cross_entropy])
def test_padding_reaches_no_matrix_product_of_torch(loss):
    """oneDNN would keep a primitive for each count of kept rows."""
    h, w, b, y = gaussian(64, 64, 5000)
    y[:13] = -100
    with torch.profiler.profile() as profile, counted_work() as work:
        results(loss, h, w, b, y)
    assert work["exact"] + work["int16"] + work["int8"] + work["bfloat16"] == 51 * 5000
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("loss", [familywise, fw.linear_retrieval_cross_entropy])
def test_a_kept_loss_holds_no_memory(loss):
    h, w, _, y = gaussian(30, 32, 5000)
    gc.collect()
    before = {id(x) for x in gc.get_objects() if type(x) is torch.Tensor}
    kept = loss(h.requires_grad_(), w, y)
    new = [
        weakref.ref(x) for x in gc.get_objects() if type(x) is torch.Tensor and id(x) not in before
    ]
    kept.backward()
    assert sum(x().numel() for x in new if x() is not None) == 1
