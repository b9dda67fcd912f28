"""What every rank of a world runs for test_sharded.py. Each case takes the world's mesh."""

import copy
import functools
import itertools
import math

import fused
import pytest
import torch
from fused import assert_all_near, oracle_of, problem, results, unsampled
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import pyfamilywise as fw
from pyfamilywise import _backends

LOSSES = (fw.linear_familywise_loss, unsampled)
MODULES = (
    fw.LinearFamilywiseLoss,
    functools.partial(fw.LinearRetrievalCrossEntropy, samples=10**6),
)
CASES = []


def case(function):
    CASES.append(function)
    return function


def spread(x, mesh, *placements):
    if x is None:
        return None
    return distribute_tensor(x, mesh, placements or [Shard(0)], src_data_rank=None)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def sharded_results(mesh, loss, h, w, b, y, placed=None, **options):
    """As `fused.results`, with the classes sharded."""
    h = h if placed is None else spread(h, mesh, placed)

    def on_shards(*arguments, **keywords):
        value = loss(*arguments, **keywords)
        assert isinstance(value, DTensor) == (placed is not None)
        return whole(value)

    found = results(on_shards, h, spread(w, mesh), spread(b, mesh), y, **options)
    assert found[2].placements == (Shard(0),)
    return [whole(x) for x in found]


def check(mesh, loss, h, w, b, y, tolerance=2e-5, placed=None, **options):
    actual = sharded_results(mesh, loss, h, w, b, y, placed, **options)
    wanted = results(oracle_of(loss), h, w, b, y, torch.float64, **options)
    assert_all_near(actual, wanted, tolerance)


def assert_same_everywhere(x, mesh):
    parts = [torch.empty_like(x) for _ in range(mesh.size())]
    distributed.all_gather(parts, x.contiguous())
    assert all(torch.equal(part, x) for part in parts)


@case
def every_option_gives_the_whole_layers_result(mesh):
    h, w, b, y = problem(classes=1001)
    weight, several = torch.rand(1001), torch.randint(1001, (6, 3))
    y[1] = several[2] = several[3, 1] = -100
    shares = torch.randn(6, 1001).softmax(1)
    for loss in LOSSES:
        check(mesh, loss, h, w, None, y)
        check(mesh, loss, h, w, b, y, placed=Replicate(), reduction="none")
        check(mesh, loss, h.view(2, 3, -1), w, b, y.view(2, 3), placed=Shard(1), reduction="none")
        check(mesh, loss, h, w, b, y.abs(), ignore_index=100, reduction="sum")
        check(mesh, loss, h, w, b, several, weight=weight, label_smoothing=0.2)
        check(mesh, loss, h, w, b, y, softcap=1.5)
        check(mesh, loss, h, w, b, several, softcap=1.5, label_smoothing=0.2, weight=weight)
        check(mesh, loss, h, w, b, shares, weight=weight, label_smoothing=0.1, softcap=3.0)
        check(mesh, loss, h.double(), w.double(), b.double(), y, tolerance=1e-12)
        check(mesh, loss, h.bfloat16(), w.bfloat16(), b.bfloat16(), y, tolerance=1e-2)
        with torch.autocast("cpu"):
            found = sharded_results(mesh, loss, h, w, b, y)
        assert_all_near(found, results(oracle_of(loss), h, w, b, y, torch.float64))
    check(mesh, fw.linear_familywise_loss, h, w, b, y, temperature=8.0)
    check(mesh, fw.linear_familywise_loss, *problem(rows=90, classes=301))  # Several blocks.


@case
def the_pure_pytorch_path_serves_shards_too(mesh):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_backends, "select", lambda logits: _backends.portable)
        h, w, b, y = problem(classes=1001)
        b[:501], y = -torch.inf, y.clamp_min(501)
        for loss in LOSSES:
            check(mesh, loss, h, w, b, y)


@case
def shards_may_be_empty_or_wholly_masked(mesh):
    for loss, classes in itertools.product(LOSSES, (1, 2, 4)):
        h, w, b, y = problem(classes=classes)
        check(mesh, loss, h, w, b, y, tolerance=1e-3, label_smoothing=0.1)
        check(mesh, loss, h, w, b, y, tolerance=1e-3, label_smoothing=0.1, softcap=2.0)
    for loss in LOSSES:
        h, w, b, y = problem(classes=401)
        b[:201], y = -torch.inf, y.clamp_min(201)
        check(mesh, loss, h, w, b, y)
        check(mesh, loss, h, w, b, y, weight=b.isfinite().float(), label_smoothing=0.1)
        assert sharded_results(mesh, loss, h, w, b, y, label_smoothing=0.1)[0] == math.inf
        y[0] = 0
        losses = sharded_results(mesh, loss, h, w, b, y, reduction="none")[0]
        assert losses[0] == math.inf
        assert losses[1:].isfinite().all()


@case
def rows_that_are_not_finite_are_nan_on_every_rank(mesh):
    options = ({}, {"softcap": 2.0, "label_smoothing": 0.1})
    for loss, bad, extra in itertools.product(LOSSES, (math.nan, math.inf), options):
        h, w, b, y = problem(classes=401)
        y[1], b[400] = -100, bad  # Only the last shard sees it.
        losses, by_input, by_weight, _ = sharded_results(
            mesh, loss, h, w, b, y, reduction="none", **extra
        )
        assert losses.isnan().tolist() == by_input.isnan().all(1).tolist() == (y >= 0).tolist()
        assert losses[1] == 0
        assert not by_input[1].any()
        assert by_weight.isnan().all()
    for loss in LOSSES:
        h, w, b, y = problem(classes=401)
        assert sharded_results(mesh, loss, h, w, b - math.inf, y)[0].isnan()
        y[1], dirty = -100, h.clone()
        dirty[1] = math.nan
        wanted = results(oracle_of(loss), h, w, b, y, torch.float64)
        assert_all_near(sharded_results(mesh, loss, dirty, w, b, y), wanted)


@case
def batches_may_be_empty_or_ignored(mesh):
    h, w, b, y = problem(classes=401)
    for loss, (rows, labels) in itertools.product(LOSSES, [(h[:0], y[:0]), (h, y * 0 - 100)]):
        value, *gradients = sharded_results(mesh, loss, rows, w, b, labels)
        assert value.isnan()
        assert not any(gradient.any() for gradient in gradients)


@case
def ties_and_offsets_across_shards_cost_nothing(mesh):
    h, w, b, y = problem(classes=1001)
    for loss in LOSSES:
        check(mesh, loss, h, w * 0, b * 0, y)
        check(mesh, loss, h * 0, w, torch.randint(64, (1001,)) / 8 + 1e5, y)
    w[0] = w[1000] = 9 * h[0]
    by_bias = sharded_results(mesh, LOSSES[0], h[:1], w, b * 0, torch.tensor([5]))[3]
    assert by_bias[0] == by_bias[1000] == 0.25
    w[0] = 0
    assert not any(x.any() for x in sharded_results(mesh, LOSSES[0], h[:1], w, b, y[:1] * 0 + 1000))


@case
def bad_arguments_raise_on_every_rank(mesh):
    h, w, _, y = problem(classes=401)
    shards, rank = spread(w, mesh), mesh.get_rank()
    for loss in LOSSES:
        with pytest.raises(IndexError, match="401 is out of bounds for 401"):
            loss(h, shards, torch.full_like(y, 401))
        with pytest.raises(ValueError, match="class indices differ"):
            loss(h, shards, y + 401 * (rank == 1))
        with pytest.raises(ValueError, match="inputs differ"):
            loss(h.roll(rank, 0), shards, y)
        with pytest.raises(ValueError, match="inputs differ"):
            loss(h[rank:], shards, y[rank:])
        with pytest.raises(ValueError, match=r"sparse_grad.*dense"):
            loss(h, shards, y, sparse_grad=True)
        with pytest.raises(ValueError, match=r"Shard\(0\)"):
            loss(h, spread(w, mesh, Shard(1)), y)
        with pytest.raises(RuntimeError, match="create_graph"):
            torch.autograd.grad(loss(h.requires_grad_(), shards, y), h, create_graph=True)
    with pytest.raises(ValueError, match="exclude leaves"):
        fw.linear_topk(h, shards, 401, exclude=y[:, None])


@case
def the_sampled_gradient_is_short_unbiased_and_shared(mesh):
    draws, classes, samples = 3000, 61, 8
    z = torch.randn(classes)
    z[40] = 3.5
    p = z.double().softmax(0)
    # With these features the weight's gradient holds each row's gradient of the logits.
    h, w, y = torch.eye(draws), z[:, None].repeat(1, draws), torch.zeros(draws, dtype=torch.long)
    for seed in (0, mesh.get_rank()):
        loss = functools.partial(
            fw.linear_retrieval_cross_entropy,
            samples=samples,
            generator=torch.Generator().manual_seed(seed),
            reduction="sum",
        )
        value, by_input, by_weight = sharded_results(mesh, loss, h, w, None, y)
        assert_all_near([value / draws], [-p[0].log()])
        assert_same_everywhere(by_input, mesh)
        assert_all_near([by_input[:, 0]], [z @ by_weight])
        lists = 2 * by_weight.T.double()
        assert lists.sum(1).abs().max() < 1e-5
        lists[:, 0] += 1
        assert (lists > 1e-6).sum(1).max() <= samples + mesh.size()
        assert (lists[:, p >= 1 / samples] - p[p >= 1 / samples]).abs().max() < 1e-5
        assert ((lists.mean(0) - p).abs() < 4.5 * (p / samples / draws).sqrt()).all()


@case
def topk_is_the_whole_layers(mesh):
    for classes, k in [(1001, 5), (1001, 600), (7, 4), (4, 1)]:
        h, w, b, _ = problem(classes=classes)
        h, exclude = torch.randn_like(h), functional.linear(h, w, b).topk(3).indices
        exclude[::2, 1] = -1
        z = fused.all_logits(h.double(), w.double(), b.double())
        banned = functional.one_hot(exclude + 1, classes + 1).any(1)[:, 1:]
        wanted = z.masked_fill(banned, -math.inf).topk(k).indices
        top = fw.linear_topk(h, spread(w, mesh), k, linear_bias=spread(b, mesh), exclude=exclude)
        assert_all_near([top.values, z.gather(1, top.indices)], [z.gather(1, wanted)] * 2)

        def values(h, w, exclude, linear_bias, k=k):
            return fw.linear_topk(h, w, k, linear_bias=linear_bias, exclude=exclude).values

        def oracle(h, w, indices, linear_bias):
            return fused.all_logits(h, w, linear_bias).gather(1, indices)

        assert_all_near(
            sharded_results(mesh, values, h, w, b, exclude, Replicate()),
            results(oracle, h, w, b, top.indices, torch.float64),
        )
    b = torch.tensor([-math.inf, -math.inf, 0.0, math.nan])
    top = fw.linear_topk(
        h[:1], spread(w, mesh), 3, linear_bias=spread(b, mesh), exclude=torch.tensor([[0]])
    )
    assert top.indices.tolist() == [[3, 2, 1]]


class Traffic(TorchDispatchMode):
    """The bytes of each collective, whether it is ours or DTensor's."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace and "wait" not in func.name():
            tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(args))
            self.sizes.append(sum(x.nbytes for x in tensors))
        return func(*args, **(kwargs or {}))


@case
def the_bytes_exchanged_do_not_grow_with_the_classes(mesh):
    rows, features = 16, 8
    calls = {
        "familywise": lambda h, w, y: fw.linear_familywise_loss(h, w, y, label_smoothing=0.1),
        "sampled": fw.linear_retrieval_cross_entropy,
        "topk": lambda h, w, y: fw.linear_topk(h, w, 5, exclude=y[:, None]).values.sum(),
        "plain": lambda h, w, y: fw.familywise_loss(DTensor.from_local(h, mesh) @ w.T, y),
    }
    for (name, call), std in itertools.product(calls.items(), (3.0, 1e-3)):
        sent = []
        for classes in (1_001, 100_001):
            h, w, _, y = fused.gaussian(rows, features, classes, std)
            h, w = h.requires_grad_(), spread(w, mesh).requires_grad_()
            with Traffic() as traffic:
                call(h, w, y).backward()
            sent.append(traffic.sizes)
        small, large = sent
        assert max(small) == max(large) >= rows * features * 4, name
        if name in ("sampled", "topk"):
            assert small == large
        assert sum(large) < 600 * rows, name  # The logits would take 400,004 for each row.


def plain_results(loss, z, y, mesh=None, placements=(), **options):
    z = (spread(z, mesh, *placements) if placements else z.double()).detach().requires_grad_()
    leaves = [z, y := y.clone().requires_grad_()] if y.is_floating_point() else [z]
    value = whole(loss(z, y, **options))
    upstream = torch.arange(1, value.numel() + 1).reshape(value.shape) % 3 / 2
    return [value, *map(whole, torch.autograd.grad(value, leaves, upstream.to(value.dtype)))]


def check_plain(mesh, placements, loss, z, y, **options):
    """The unsharded losses have their own tests against oracles."""
    found = plain_results(loss, z, y, mesh, placements, **options)
    assert_all_near(found, plain_results(loss, z, y, **options))


@case
def familywise_loss_takes_sharded_logits(mesh):
    z, y = torch.randn(5, 301) * torch.logspace(0, -4, 5)[:, None], torch.randint(200, 301, (5,))
    y[1], weight, shares = -100, torch.rand(301), torch.randn(5, 301).softmax(1)
    broken = z.clone()
    broken[0, :151], broken[1:3, 0], broken[3] = -math.inf, math.nan, -math.inf
    image, pixels = torch.randn(2, 4, 3, 5), torch.randint(4, (2, 3, 5))
    for placement in (Shard(0), Shard(1), Replicate()):
        same = functools.partial(check_plain, mesh, [placement], fw.familywise_loss)
        same(z, y)
        same(z, y, weight=weight, label_smoothing=0.1, temperature=4.0)
        same(z, shares, weight=weight, reduction="sum")
        same(broken, y, reduction="none")
        same(image, pixels, reduction="none")
    check_plain(mesh, [Shard(3)], fw.familywise_loss, image, pixels)
    check_plain(mesh, [Shard(0)], fw.familywise_loss, z[0], y[0])
    square = init_device_mesh("cpu", (1, mesh.size()))
    for placements in itertools.permutations([Shard(0), Shard(1)]):
        check_plain(square, placements, fw.familywise_loss, z, y)
    partial = DTensor.from_local(z / mesh.size(), mesh, [Partial()])
    found = fw.FamilywiseLoss()(partial, spread(y, mesh))
    assert found.placements == (Replicate(),)
    assert_all_near([found.to_local()], [fw.familywise_loss(z, y)])
    for placement in (Shard(0), Shard(1)):
        with pytest.raises(IndexError, match=r"Target 301 .* \(row 4\)"):
            fw.familywise_loss(spread(z, mesh, placement), torch.tensor([0, 0, 0, 0, 301]))


@case
def the_other_plain_functions_work_or_refuse(mesh):
    z, y, shares = torch.randn(5, 31), torch.randint(31, (5,)), torch.randn(5, 31).softmax(1)
    others = [name for name in fw.__all__ if name.endswith(("max_loss", "logistic_loss"))]
    assert len(others) == 4
    for loss in (getattr(fw, name) for name in others):
        check_plain(mesh, [Shard(0)], loss, z, y)
        with pytest.raises(ValueError, match="only familywise_loss"):
            loss(spread(z, mesh, Shard(1)), y)
    check_plain(mesh, [Shard(0)], fw.sparsemax_loss, z, shares)
    shares[4] *= 2
    with pytest.raises(ValueError, match="sum to 1"):
        fw.sparsemax_loss(spread(z, mesh), shares)
    for function in (fw.sparsemax, fw.support_size, fw.estimate_support_size):
        with pytest.raises(TypeError, match="to_local"):
            function(spread(z, mesh))


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = nn.Linear(20, 20), head

    def forward(self, x, y):
        return self.head(self.body(x), y)


def gradients_of(model):
    return [whole(parameter.grad) for parameter in model.parameters()]


@case
def fully_shard_works_with_the_modules(mesh):
    x, y = torch.randn(mesh.size(), 4, 20), torch.randint(101, (mesh.size(), 4))
    own = mesh.get_rank()
    for make, inner in itertools.product(MODULES, (None, "head", "head.linear")):
        model = Model(make(20, 101, bias=True))
        single = copy.deepcopy(model)
        if inner:
            fully_shard(model.get_submodule(inner), mesh=mesh)
        fully_shard(model, mesh=mesh)
        for _ in range(2):  # Before any forward pass, and after a step.
            top = model.head.topk(x[own], 3, exclude=y[own, :, None])
            assert_all_near(top, single.head.topk(x[own], 3, exclude=y[own, :, None]))
            assert torch.equal(model.head.predict(x[own]), single.head.predict(x[own]))
            model(x[own], y[own]).backward()
            single(x, y).backward()
            assert_all_near(gradients_of(model), gradients_of(single))
        if inner is None:
            with pytest.raises(ValueError, match="fully_shard"):
                model.head(x[own], y[own])

    head = fw.LinearFamilywiseLoss(20, 101)
    single = copy.deepcopy(head)
    fully_shard(head, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    head.topk(x[own], 2).values.mean().backward()
    single.topk(x, 2).values.mean().backward()
    assert_all_near(gradients_of(head), gradients_of(single))
    rounded, single = x[own].bfloat16(), single.bfloat16()
    assert torch.equal(head.predict(rounded), single.predict(rounded))
    assert head(x[own], y[own]) == single(rounded, y[own])

    for inner in ("", "head", "head.linear"):
        model = Model(fw.LinearFamilywiseLoss(20, 101, sparse_grad=True))
        fully_shard(model.get_submodule(inner), mesh=mesh)
        with pytest.raises(ValueError, match=r"sparse_grad.*dense"):
            model(x[own], y[own])


@case
def colwise_parallel_works_with_the_modules(mesh):
    x, y = torch.randn(6, 20), torch.randint(101, (6,))
    for make, hooked in itertools.product(MODULES, (False, True)):
        model = Model(make(20, 101, bias=True))
        single = copy.deepcopy(model)
        style = ColwiseParallel(use_local_output=not hooked)
        parallelize_module(model, mesh, {"head.linear": style})
        if hooked:
            for linear in (model.head.linear, single.head.linear):
                linear.register_forward_hook(lambda _module, _input, logits: 2 * logits)
        found, wanted = model(x, y), single(x, y)
        (found + wanted).backward()
        assert_all_near([found, *gradients_of(model)], [wanted, *gradients_of(single)])
        assert_all_near(model.head.topk(x, 3), single.head.topk(x, 3))

    head = fw.LinearFamilywiseLoss(20, 101)
    wanted, rows = head(x, y), x.chunk(mesh.size())[mesh.get_rank()]
    parallelize_module(head, mesh, {"linear": ColwiseParallel(input_layouts=Shard(0))})
    assert_all_near([head(rows, y)], [wanted])
    head = parallelize_module(fw.LinearFamilywiseLoss(20, 101), mesh, {"linear": ColwiseParallel()})
    head.linear.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="use_local_output=False"):
        head(x, y)


@case
def fully_shard_composes_with_colwise_parallel(mesh):
    grid = init_device_mesh("cpu", (1, mesh.size()), mesh_dim_names=("data", "classes"))
    x, y, model = torch.randn(6, 20), torch.randint(102, (6,)), Model(MODULES[0](20, 102))
    single = copy.deepcopy(model)
    parallelize_module(model, grid["classes"], {"head.linear": ColwiseParallel()})
    fully_shard(model, mesh=grid["data"])
    assert_all_near(model.head.topk(x, 3), single.head.topk(x, 3))
    (model(x, y) + single(x, y)).backward()
    assert_all_near(gradients_of(model), gradients_of(single))


@case
def compile_leaves_the_exchanges_out_of_its_graph(mesh):
    h, w, b, y = problem(classes=401)
    compiled = torch.compile(fw.linear_familywise_loss, backend="eager")
    wanted = results(oracle_of(LOSSES[0]), h, w, b, y, torch.float64)
    assert_all_near(sharded_results(mesh, compiled, h, w, b, y), wanted)
    compiled = torch.compile(fw.familywise_loss, backend="eager")
    check_plain(mesh, [Shard(1)], compiled, h @ w.T, y)
