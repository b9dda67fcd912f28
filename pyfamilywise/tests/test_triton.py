"""The routes of the Triton kernels that the conformance suite's small inputs do not take."""

import math

import pytest
import torch
from fused import check, each_loss, nothing_is_tiny, problem, results  # noqa: F401
from oracle import assert_near, value_and_gradient
from test_linear_sampling import assert_unbiased, draws, row_of
from test_linear_topk import check as check_topk

import pyfamilywise as fw
from pyfamilywise import _backends
from pyfamilywise._backends import portable

backend = pytest.importorskip("pyfamilywise._backends.triton")
pytestmark = [pytest.mark.parametrize("path", ["triton"], indirect=True)]
LOSSES = [fw.familywise_loss, fw.sparsemax_loss, fw.fitzpatrick_sparsemax_loss]


@pytest.fixture
def launched(path, monkeypatch):
    names, run = [], backend.launching.run

    def recorded(kernel, *arguments):
        names.append(kernel.__name__)
        run(kernel, *arguments)

    monkeypatch.setattr(backend.launching, "run", recorded)
    return names


def compare(loss, logits, target, **options):
    """With the pure-PyTorch path in float64, which the conformance suite holds to the oracle."""
    got = value_and_gradient(loss, logits, target, reduction="none", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_backends, "select", lambda _: portable)
        wanted = value_and_gradient(loss, logits.double(), target, reduction="none", **options)
    for own, other in zip(got, wanted, strict=True):
        torch.testing.assert_close(own, other.to(own.dtype), rtol=1e-5, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_rows_of_an_odd_length(launched, loss):
    z = torch.randn(3, 8191)
    z[:, 0], z[:, -1], z[:, 120:136], z[2] = 4.0, 4.1, 4.05, z[2] * 1e-3
    compare(loss, z, torch.tensor([0, 127, 8190]))
    compare(loss, z[:2], z[1:].softmax(1))


def test_a_row_may_have_another_shift_in_the_backward_pass(path):
    z = torch.zeros(1, 4111)
    z[0, 127], z[0, 300] = 9.0, 9.0
    jacobian = torch.func.jacrev(lambda z: fw.familywise_loss(z, torch.tensor([5])).expand(2))(z)
    wanted = torch.zeros_like(z)
    wanted[0, 127], wanted[0, 300], wanted[0, 5] = 0.5, 0.5, -1
    assert_near(jacobian, wanted.expand(2, -1, -1))


@pytest.mark.parametrize(("loss", "sweeps"), [(LOSSES[0], 6), (LOSSES[1], 6), (LOSSES[0], 1)])
def test_few_long_rows_are_shared(launched, monkeypatch, loss, sweeps):
    for name, value in {"_LONG": 0, "_PARTS": 2, "_SWEEPS": sweeps}.items():
        monkeypatch.setattr(backend, name, value)
    z = torch.randn(4, 9001) * torch.tensor([[1e-4], [0], [3], [1]])
    z[3, 5000] = math.nan
    compare(loss, z, torch.tensor([0, 1, 9000, 3]))
    compare(LOSSES[0], z[:1], torch.tensor([7]), label_smoothing=0.1)
    assert launched.count("sweep") == 2 * sweeps


@pytest.mark.parametrize("loss", LOSSES)
def test_pixels_share_a_program(launched, loss):
    z, y = torch.randn(2, 21, 5, 7) * torch.logspace(-3, 1, 7), torch.randint(1, 21, (2, 5, 7))
    z[0, 20, 4, 6], z[1, 0], z[1, 3, 0, 0], y[1, 0, 0] = math.nan, -math.inf, math.inf, -100
    compare(loss, z, y)
    compare(loss, z.contiguous(memory_format=torch.channels_last), y)
    compare(loss, z[:1], torch.randn(1, 21, 5, 7).softmax(1))
    assert set(launched) == {"solve_pixels", "pixel_gradient"}


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"MOST_SCANNED": 20, "MOST_FILLED": 10, "_ROWS_PER_PART": 1}.items():
        monkeypatch.setattr(backend.linear.retrieval, name, value)


@each_loss
@pytest.mark.usefixtures("small_chunks")
def test_rows_in_chunks(launched, loss):
    check(loss, *problem(5, 20, 130))
    assert launched.count("fill_cells") >= 3


@pytest.mark.usefixtures("small_chunks")
def test_topk_in_chunks(path):
    check_topk(*problem(5, 20, 130)[:3], 2, torch.arange(5)[:, None])


def test_chunks_do_not_change_the_draws(path, request):
    z = row_of("flat", 130)
    torch.manual_seed(1)
    whole = draws(z, 5, 3)
    request.getfixturevalue("small_chunks")
    torch.manual_seed(1)
    assert torch.equal(draws(z, 5, 3), whole)


@each_loss
def test_several_tiles_each_way(path, loss):
    check(loss, *problem(70, 130, 70), softcap=5.0)


@each_loss
def test_rows_of_several_spans(launched, loss):
    check(loss, *problem(3, 4, 2100))


@pytest.mark.parametrize("samples", [1, 4])
def test_both_thinnings_are_unbiased(path, samples):
    z = row_of("masked", 250)
    tables = draws(z, 512, samples)
    assert_unbiased(tables, z.double().softmax(0))
    assert tables.count_nonzero(1).max() <= samples + 1


@each_loss
def test_a_wide_weight_is_rounded_to_the_input(path, loss):
    h, w, b, y = problem(4, 20, 100)
    with torch.autocast(h.device.type, torch.float16):
        got = results(loss, h.half(), w, b, y, sparse_grad=True)
    wanted = results(loss, h.half().float(), w.half().float(), b, y)
    torch.testing.assert_close(got[0], wanted[0])
    torch.testing.assert_close(got[2].to_dense(), wanted[2])


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_a_gradient_outside_the_range_of_float16(path, scale):
    h, w, _, y = problem(4, 20, 100)
    with torch.autocast(h.device.type, torch.float16):
        value = fw.linear_familywise_loss(h.half(), w.requires_grad_(), y, sparse_grad=True)
    plain, scaled = (
        torch.autograd.grad(value * s, w, retain_graph=True)[0].to_dense() / s for s in (1, scale)
    )
    torch.testing.assert_close(scaled, plain)
