"""Retrieval cross entropy's gradient is sparse and unbiased, and its randomness is torch's."""

import math

import pytest
import torch
from fused import all_logits, gaussian, nothing_is_tiny, results  # noqa: F401
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pyfamilywise as fw
from pyfamilywise import _backends
from pyfamilywise._linear.records import Layer, Options

loss = fw.linear_retrieval_cross_entropy


def row_of(kind, classes):
    z = torch.randn(classes) * {"peaked": 4.0, "flat": 0.01}.get(kind, 1.5)
    if kind == "masked":
        z[torch.rand(classes) < 0.7] = -math.inf
        z[: classes // 3] = -math.inf
    return z.sort().values if kind == "rising" else z


def draws(z, count, samples):
    """`count` rows' retrieved shares, as a dense table, for the same logits z."""
    layer = Layer(torch.ones(count, 1), torch.zeros(len(z), 1), z)
    labels, options = z.argmax().expand(count, 1), Options(sampled=True, samples=samples)
    seed = torch.randint(2**62, ())
    sizes, classes, shares = _backends.select(z).linear.sample(layer, labels, options, seed).lists
    used = torch.arange(classes.shape[1]) < sizes[:, None]
    table = torch.zeros(count, len(z), dtype=torch.float64)
    return table.scatter_add_(1, classes.long().where(used, 0), shares.double().where(used, 0))


def assert_unbiased(tables, wanted):
    """The mean of n draws is off by one draw's error over the root of n."""
    single = (tables - wanted).square().sum(1).mean().sqrt()
    for count in (len(tables) // 16, len(tables)):
        assert (tables[:count].mean(0) - wanted).norm() < 1.5 * single / math.sqrt(count) + 1e-5


KINDS = ["peaked", "flat", "masked", "rising"]


@pytest.mark.parametrize("kind", KINDS)
def test_draws(path, kind):
    classes, count = (300, 64) if path == "triton" else (3500, 2048)
    z, samples = row_of(kind, classes), 16
    p, tables = z.double().softmax(0), draws(z, count, samples)
    assert_unbiased(tables, p)
    assert (tables.sum(1) - 1).abs().max() < 3e-6
    assert tables.count_nonzero(1).max() <= samples + 1
    assert not tables[:, p == 0].any()
    likely = p >= 1 / samples
    assert likely.any() or kind != "peaked"
    torch.testing.assert_close(tables[:, likely], p[likely].expand(count, -1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("renormalised", [False, True])
def test_truncation_would_fail(kind, renormalised):
    p = row_of(kind, 3500).double().softmax(0)
    kept = p * (p >= p.topk(16).values[-1])
    with pytest.raises(AssertionError):
        assert_unbiased((kept / kept.sum() if renormalised else kept).expand(2048, -1), p)


@pytest.mark.parametrize("samples", [1, 2, 40, 1500])
@pytest.mark.usefixtures("build")
def test_any_number_of_samples(samples):
    z = row_of("masked", 9000)
    tables = draws(z, 512, samples)
    assert_unbiased(tables, z.double().softmax(0))
    assert tables.count_nonzero(1).max() <= samples + 1


def test_a_list_no_longer_than_samples_is_kept_whole(path):
    z = torch.full((300 if path == "triton" else 3000,), -math.inf)
    z[:: len(z) // 20] = torch.randn(20) * 3
    wanted = z.double().softmax(0).expand(4, -1)
    torch.testing.assert_close(draws(z, 4, 20), wanted, rtol=1e-5, atol=0)


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("std", [0.01, 1.5, 5])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}, {"label_smoothing": 0.1}], ids=str)
def test_the_mean_gradient_of_a_layer_that_is_screened(std, options):
    h, w, _, y = gaussian(24, 32, 2500, std)
    w, b = (
        w + 1,
        torch.zeros(2500),
    )  # Trained weights share a large row, which a stray sum would show.
    if "softcap" in options:
        h = h - h.mean(1, keepdim=True)

    def exact(h, w, y, linear_bias, softcap=None, **options):
        return functional.cross_entropy(all_logits(h, w, linear_bias, softcap), y, **options)

    wanted = results(exact, h, w, b, y, torch.float64, **options)
    runs = [results(loss, h, w, b, y, samples=32, **options) for _ in range(256)]
    assert len({run[0].item() for run in runs}) == 1
    assert runs[0][0].item() == pytest.approx(wanted[0].item(), abs=5e-4)
    for i in (1, 2, 3):
        assert_unbiased(torch.stack([run[i].flatten() for run in runs]), wanted[i].flatten())
    if "softcap" not in options:
        assert max(abs(run[3].sum()) for run in runs) < 1e-6


def test_sparse_grad_touches_few_classes(path):
    h, w, b, y = gaussian(3, 8, 2000, std=0.1)
    gradient = results(loss, h, w, b, y, samples=10, sparse_grad=True)[2].coalesce()
    assert 20 < gradient.indices().shape[1] <= 3 * 12


def gradient(function=loss, **options):
    h = torch.linspace(-1, 1, 5 * 8).view(5, 8).requires_grad_()
    w = torch.arange(8 * 600.0).view(600, 8).sin()
    return torch.autograd.grad(function(h, w, torch.arange(5), samples=8, **options), h)[0]


def seeded(seed, *arguments, **options):
    torch.manual_seed(seed)
    return gradient(*arguments, **options)


def test_a_seed_repeats_a_run(path):
    first, following = seeded(1), gradient()
    torch.testing.assert_close(seeded(1), first)
    assert not torch.allclose(following, first)


def test_a_generator_is_used_alone(path):
    device, state = torch.get_default_device(), torch.get_rng_state()
    first, again, other = (
        gradient(generator=torch.Generator(device).manual_seed(seed)) for seed in (1, 1, 2)
    )
    torch.testing.assert_close(again, first)
    assert not torch.allclose(other, first)
    assert torch.equal(torch.get_rng_state(), state)


def test_nothing_is_drawn_where_no_gradient_is_needed(path):
    h, w, _, y = gaussian(5, 8, 600)
    state = torch.get_rng_state()
    values = [loss(h, w, y, samples=8)]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            values.append(loss(h.requires_grad_(), w, y, samples=8))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(values, [loss(h, w, y, samples=8).detach()] * 3)


def test_checkpointing_draws_the_same_again():
    def checkpointed(*arguments, **options):
        return checkpoint(loss, *arguments, use_reentrant=False, **options)

    assert torch.equal(seeded(1, checkpointed), seeded(1))


def test_a_second_backward_pass_repeats_the_first():
    h, w, _, y = gaussian(5, 8, 600)
    value = loss(h.requires_grad_(), w, y, samples=8)
    assert torch.equal(*(torch.autograd.grad(value, h, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_draws(backend):
    torch.compiler.reset()
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    first, following = seeded(1, compiled), gradient(compiled)
    assert torch.equal(seeded(1, compiled), first)
    assert not torch.allclose(following, first)


def test_a_generator_under_the_compiler():
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager")
    got, wanted = (
        gradient(f, generator=torch.Generator().manual_seed(1)) for f in (compiled, loss)
    )
    assert torch.equal(got, wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples must be at least 1, not 0"),
        ({"samples": 2.5}, "samples must be an integer, not 2.5"),
        ({"samples": True}, "samples must be an integer, not True"),
        ({"generator": 0}, "generator must be a torch.Generator, not 0"),
        ({"temperature": 2.0}, "temperature"),
    ],
)
def test_bad_options(options, message):
    h, w, _, y = gaussian(2, 3, 5)
    with pytest.raises((ValueError, TypeError), match=message):
        loss(h, w, y, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        fw.LinearRetrievalCrossEntropy(3, 5, **options)
