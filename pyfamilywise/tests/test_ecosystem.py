"""The losses under PyTorch's transforms, compiler, threads and processes."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import LOSSES, assert_near, make_target, value_and_gradient
from torch import distributed, func, nn
from torch.autograd import gradcheck, gradgradcheck

import pyfamilywise as fw

each_loss = pytest.mark.parametrize("loss", LOSSES)
each_kind = pytest.mark.parametrize("kind", ["labels", "proportions"])


@each_loss
@each_kind
def test_second_derivatives(loss, kind, path):
    logits = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    target = make_target(kind, 3, 5, torch.float64)
    if kind == "labels":
        target[0] = -100
    assert gradgradcheck(lambda z: loss(z, target, reduction="none"), logits, fast_mode=True)
    (kernel,) = torch.autograd.grad(loss(logits, target).square(), logits)
    (formula,) = torch.autograd.grad(loss(logits, target).square(), logits, create_graph=True)
    assert_near(formula, kernel)


@each_loss
def test_derivatives_by_the_target(loss):
    logits, scores = torch.randn(2, 3, 5, dtype=torch.float64).requires_grad_()
    options = (
        {"weight": torch.rand(5), "label_smoothing": 0.1} if loss is fw.familywise_loss else {}
    )

    def function(z, scores):
        return loss(z, scores.softmax(1), **options)

    assert gradcheck(function, (logits, scores), check_batched_grad=True)
    assert gradgradcheck(function, (logits, scores))


@each_loss
@each_kind
def test_grad_and_vmap(loss, kind, path):
    logits, target = torch.randn(3, 2, 300), make_target(kind, 6, 300).unflatten(0, (3, 2))
    wanted = [value_and_gradient(loss, z, y) for z, y in zip(logits, target, strict=True)]
    gradient, value = func.vmap(func.grad_and_value(loss))(logits, target)
    assert_near(value, torch.stack([pair[0] for pair in wanted]))
    assert_near(gradient, torch.stack([pair[1] for pair in wanted]))
    shared = func.vmap(loss, in_dims=(2, None))(logits.permute(1, 2, 0), target[0])
    assert_near(shared[0], wanted[0][0])
    outer = value_and_gradient(func.vmap(loss), logits, target)[1]
    assert_near(outer, gradient)


def test_vmap_over_class_weights():
    logits, labels, weights = torch.randn(4, 6), torch.arange(4), torch.rand(3, 6)
    wanted = torch.stack([fw.familywise_loss(logits, labels, weight) for weight in weights])
    assert_near(func.vmap(lambda w: fw.familywise_loss(logits, labels, w))(weights), wanted)


def test_hessians_are_the_links_jacobians():
    z, y = torch.tensor([0.3, 0.1, -2.0, 0.2]), torch.tensor(1)
    for loss, link in ((fw.sparsemax_loss, fw.sparsemax), (fw.logistic_loss, torch.softmax)):
        assert_near(func.hessian(loss)(z, y), func.jacrev(link)(z, 0))
        assert_near(func.jacfwd(link)(z, 0), func.jacrev(link)(z, 0))


def test_hessian_vector_products_and_dual_numbers():
    z, y = torch.tensor([[1, 0.8, -torch.inf]], requires_grad=True), torch.tensor([0])
    (gradient,) = torch.autograd.grad(fw.familywise_loss(z, y), z, create_graph=True)
    assert torch.autograd.grad(gradient, z, torch.ones(1, 3))[0].tolist() == [[0, 0, 0]]
    with torch.autograd.forward_ad.dual_level():
        dual = fw.familywise_loss(torch.autograd.forward_ad.make_dual(z, torch.eye(3)[:1]), y)
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent == -0.5


def test_labels_overwritten_before_the_backward_pass_are_not_followed():
    logits, labels = torch.randn(16, 5, requires_grad=True), torch.zeros(16, dtype=torch.long)
    loss = fw.familywise_loss(logits, labels, torch.ones(5))
    labels.numpy()[0] = 2**40
    loss.backward()
    assert logits.grad.isfinite().all()


def test_a_lazily_negated_view():
    z, y = torch.randn(3, 5), torch.arange(3)
    assert fw.familywise_loss(torch.complex(z, z).conj().imag, y) == fw.familywise_loss(-z, y)


def everything(z, y, shares, h, w):
    total = fw.familywise_loss(z, y, label_smoothing=0.1) + fw.sparsemax(z)[:, 0].sum()
    total = total + fw.support_size(z).sum() + fw.linear_familywise_loss(h, w, y)
    return total + sum(loss(z, y) + loss(z, shares, reduction="none")[0] for loss in LOSSES)


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compile(backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend=backend, dynamic=dynamic)
    for rows, classes in [(4, 300), (7, 411)][: 1 + dynamic]:
        leaves = [
            torch.randn(shape, requires_grad=True)
            for shape in ((rows, classes), (rows, 8), (classes, 8))
        ]
        leaves[1].data[1] *= 1e-4  # A dense row for the fused layer.
        targets = make_target("labels", rows, classes), make_target("proportions", rows, classes)
        values = [f(leaves[0], *targets, *leaves[1:]) for f in (compiled, everything)]
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(value, leaves) for value in values))
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(leaves[0], targets[0] + classes, targets[1], *leaves[1:])


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_compiled_modules(sparse_grad):
    torch.compiler.reset()
    head, h, y = (
        fw.LinearFamilywiseLoss(8, 300, bias=True, sparse_grad=sparse_grad),
        torch.randn(4, 8),
        torch.arange(4),
    )
    gradients = [
        [g.to_dense() for g in torch.autograd.grad(f(h, y), list(head.parameters()))]
        for f in (head, torch.compile(head, backend="aot_eager", fullgraph=not sparse_grad))
    ]
    torch.testing.assert_close(*gradients)
    for module in (fw.FamilywiseLoss(), fw.SparsemaxLoss()):
        assert_near(torch.compile(module, backend="aot_eager", fullgraph=True)(h, y), module(h, y))


def test_a_second_backward_and_changes_in_place(path):
    logits = torch.randn(3, 300, requires_grad=True)
    hidden = logits * 1
    losses = fw.familywise_loss(hidden, torch.rand(3, 300), reduction="none")
    losses /= 4
    losses.sum().backward(retain_graph=True)
    first = logits.grad.clone()
    losses.sum().backward(retain_graph=True)
    assert torch.equal(logits.grad, 2 * first)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses.sum().backward()


def test_inference_mode_and_meta_tensors(path):
    logits, labels = torch.randn(3, 5), torch.arange(3)
    with torch.inference_mode():
        inside = fw.familywise_loss(logits * 1, labels), fw.sparsemax(logits * 1)
    torch.testing.assert_close(inside, (fw.familywise_loss(logits, labels), fw.sparsemax(logits)))
    assert fw.familywise_loss(logits.to("meta"), labels.to("meta"), reduction="none").shape == (3,)


def test_grad_scaler_skips_a_step_that_overflowed(path):
    model, x = nn.Linear(4, 5), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler, moved = torch.amp.GradScaler(x.device.type, init_scale=256), []
    for size in (1e9, 1):
        before = model.bias.clone()
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            loss = fw.familywise_loss(model(x * size), torch.arange(3))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model.bias, before))
    assert (moved, scaler.get_scale()) == ([False, True], 128)


def test_saved_tensors_may_come_back_in_another_layout():
    logits, labels = torch.randn(300, 16).T, torch.arange(16)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        repacked = value_and_gradient(fw.familywise_loss, logits, labels)
    torch.testing.assert_close(repacked, value_and_gradient(fw.familywise_loss, logits, labels))


@each_loss
@each_kind
@pytest.mark.parametrize("shape", [(3000, 10), (300, 700), (2, 300_000)], ids=str)
@pytest.mark.usefixtures("build")
def test_any_number_of_threads_gives_the_same_bits(loss, kind, shape):
    logits, target = torch.randn(shape) * 0.01, make_target(kind, *shape)
    outcomes = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        outcomes.append(value_and_gradient(loss, logits, target))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@each_loss
@each_kind
def test_split_rows_agree_with_whole_rows(loss, kind):
    logits, target = torch.randn(4, 200_000), make_target(kind, 4, 200_000)
    whole = value_and_gradient(loss, logits, target, reduction="none")
    for split, wanted in zip(value_and_gradient(loss, logits[3], target[3]), whole, strict=True):
        assert_near(split, wanted[3])


@pytest.mark.parametrize("std", [1, 1e-5])
def test_a_gradient_in_fresh_pages_is_an_ordinary_tensor(std):
    logits, labels = (torch.randn(9, 1_000_000) * std).requires_grad_(), torch.arange(9)
    for _ in range(2):
        fw.familywise_loss(logits, labels, reduction="sum").backward()
    for z, y, gradient in zip(logits, labels, logits.grad, strict=True):
        assert torch.equal(gradient, 2 * value_and_gradient(fw.familywise_loss, z, y)[1])


def test_python_threads():
    batches = [(torch.randn(64, 3000), torch.randint(3000, (64,))) for _ in range(16)]

    def work(batch):
        return value_and_gradient(fw.familywise_loss, *batch)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(work, batches)), list(map(work, batches)), rtol=0, atol=0
        )


def test_forked_workers():
    logits, labels = torch.randn(64, 3000), torch.arange(64)
    wanted = fw.familywise_loss(logits, labels)  # Starts the thread pool that a fork does not copy.
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
        collate_fn=lambda _: fw.familywise_loss(logits, labels),
    )
    assert list(loader) == [wanted] * 2


class Network(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.fused = nn.Linear(8, 8), head != "plain"
        self.head = fw.LinearFamilywiseLoss(8, 500, bias=True, sparse_grad=head == "sparse")

    def forward(self, x, y):
        h = self.body(x)
        return self.head(h, y) if self.fused else fw.familywise_loss(self.head.linear(h), y)


def train_in_parallel(rank, rendezvous):
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    for head in ("plain", "dense", "sparse"):
        torch.manual_seed(0)
        alone, x, y = Network(head), torch.randn(2, 2, 5, 8), torch.randint(500, (2, 2, 5))
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        with parallel.no_sync():
            (parallel(x[rank, 0], y[rank, 0]) / 2).backward()
        (parallel(x[rank, 1], y[rank, 1]) / 2).backward()
        alone(x.flatten(0, 2), y.flatten()).backward()
        assert parallel.module.head.linear.weight.grad.is_sparse == (head == "sparse")
        for got, wanted in zip(parallel.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(got.grad.to_dense(), wanted.grad.to_dense())
    distributed.destroy_process_group()
    os._exit(0)  # A thread of gloo that frees a tensor while Python exits would abort.


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_in_parallel, (tmp_path / "rendezvous",), nprocs=2)
