"""Every tracer gives the eager values and gradients on new inputs, or refuses with the reason."""

import contextlib
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from oracle import LOSSES, make_target
from torch import func, fx, nn
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import pyfamilywise as fw

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
each_loss = pytest.mark.parametrize("loss", LOSSES)
KERNEL_BASELINES = [getattr(fw.baselines, name) for name in fw.baselines.__all__ if name != "naive"]


class Everything(nn.Module):
    def __init__(self, classes=300):
        super().__init__()
        weight = torch.linspace(0.5, 2, classes)
        self.criterion = fw.FamilywiseLoss(weight, label_smoothing=0.1, temperature=2.5)

    def forward(self, logits, labels, shares):
        values = [loss(logits, target) for loss in LOSSES for target in (labels, shares)]
        values += [
            self.criterion(logits, labels),
            fw.baselines.naive(logits, labels),
            fw.sparsemax_loss(logits, labels, reduction="none", temperature=3)[1],
            fw.sparsemax(logits, temperature=3).square().sum(),
            fw.support_size(logits, temperature=3).sum(),
            fw.estimate_support_size(logits, temperature=3).mean(),
        ]
        return torch.stack(values)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def batch(rows=4, classes=300):
    targets = (make_target(kind, rows, classes) for kind in ("labels", "proportions"))
    return torch.randn(rows, classes), *targets


def outcome(function, logits, labels, shares):
    leaves = logits.detach().requires_grad_(), shares.detach().requires_grad_()
    values = function(leaves[0], labels, leaves[1])
    return values, torch.autograd.grad(values, leaves, torch.linspace(1, 2, len(values)))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def exported(module, example, **options):
    rows = {0: torch.export.Dim("rows", min=2)}
    return torch.export.export(module, example, dynamic_shapes=[rows] * 3, **options)


def by_make_fx(**options):
    return lambda module, example: make_fx(module, _allow_non_fake_inputs=True, **options)(*example)


def checkpointed(**options):
    def trace(module, _example):
        return lambda *arguments: checkpoint.checkpoint(module, *arguments, **options)

    return trace


def selectively(policy):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(lambda _, op, *__, **___: policy(op))

    return checkpointed(use_reentrant=False, context_fn=contexts)


TRACERS = {
    "make_fx real": by_make_fx(),
    "make_fx fake": by_make_fx(tracing_mode="fake"),
    "make_fx symbolic": by_make_fx(tracing_mode="symbolic"),
    "make_fx pre_dispatch": by_make_fx(pre_dispatch=True),
    "functionalize": lambda module, _: func.functionalize(module),
    "make_fx of functionalize": lambda m, x: make_fx(func.functionalize(m))(*x),
    "export": lambda m, x: exported(m, x, strict=False).module(),
    "export strict": lambda m, x: exported(m, x, strict=True).module(),
    "export reloaded": lambda m, x: reloaded(exported(m, x)).module(),
    "export decomposed": lambda m, x: exported(m, x).run_decompositions().module(),
    "jit.trace": torch.jit.trace,
    "checkpoint": checkpointed(use_reentrant=False),
    "checkpoint of nothing": selectively(lambda op: False),
    "checkpoint of ours": selectively(lambda op: op.namespace == "pyfamilywise"),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_values_and_gradients(tracer):
    module = Everything()
    traced = TRACERS[tracer](module, batch())
    fresh = batch(7 if tracer.startswith(("export", "jit", "make_fx symbolic")) else 4)
    assert_close(outcome(traced, *fresh), outcome(module, *fresh))


def total(*arguments):
    return Everything(5)(*arguments).sum()


@pytest.mark.parametrize(
    "gradient",
    [
        func.functionalize(func.grad(total)),
        func.grad(func.functionalize(total)),
        func.jacfwd(func.functionalize(total)),
    ],
    ids=["functionalize of grad", "grad of functionalize", "jacfwd of functionalize"],
)
def test_functionalize_with_derivatives(gradient):
    logits, *targets = batch(4, 5)
    (wanted,) = torch.autograd.grad(total(logits.requires_grad_(), *targets), logits)
    assert_close(gradient(logits.detach(), *targets), wanted)


def test_a_traced_backward_pass_can_be_differentiated():
    def gradient(logits, *targets, create_graph=False):
        return torch.autograd.grad(total(logits, *targets), logits, create_graph=create_graph)[0]

    (example, *targets), logits = batch(4, 5), torch.randn(4, 5, requires_grad=True)
    traced = make_fx(lambda z: gradient(z, *targets))(example.requires_grad_())
    both = traced(logits), gradient(logits, *targets, create_graph=True)
    assert_close(*both)
    assert_close(*(torch.autograd.grad(first.square().sum(), logits) for first in both))


@each_loss
def test_tracing_the_backward_pass_alone(loss):
    logits, labels, _ = batch()
    losses = loss(logits.requires_grad_(), labels, reduction="none")

    def pull_back(upstream):
        return torch.autograd.grad(losses, logits, upstream, retain_graph=True)[0]

    upstream = torch.randn(4)
    assert_close(make_fx(pull_back)(torch.ones(4))(upstream), pull_back(upstream))


@each_loss
def test_forward_mode_twice(loss):
    def function(z):
        return loss(z, torch.tensor(1)) + fw.sparsemax(z)[0] ** 2

    z = torch.tensor([0.3, 0.1, -2.0, 0.2], dtype=torch.float64)
    wanted = torch.autograd.functional.hessian(function, z)
    with torch.no_grad():
        assert_close(func.jacfwd(func.jacfwd(function))(z), wanted)
    assert_close(func.jacrev(func.jacfwd(function))(z), wanted)


def test_compiled_autograd():
    torch.compiler.reset()
    logits, labels, _ = batch()

    def gradient(context):
        leaf = logits.clone().requires_grad_()
        value = fw.familywise_loss(leaf, labels) + fw.sparsemax(leaf).square().sum()
        with context:
            value.backward()
        return leaf.grad

    compiled = compiled_autograd._enable(torch.compile(backend="aot_eager"))
    assert_close(gradient(compiled), gradient(contextlib.nullcontext()))


def test_a_graph_refuses_tensors_that_it_cannot_read():
    logits, labels, _ = batch()
    weight = torch.ones(300)
    graph = make_fx(lambda z, y, w: fw.familywise_loss(z, y, w))(logits, labels, weight)
    for name, arguments in [
        ("target", (logits, labels[:1], weight)),
        ("target", (logits, labels.int(), weight)),
        ("weight", (logits, labels, weight[:9])),
        ("input", (logits.double(), labels, weight)),
    ]:
        with pytest.raises(ValueError, match=f"the traced graph needs {name}"):
            graph(*arguments)


def test_dispatch_modes():
    module, arguments = Everything(), batch()
    wanted = outcome(module, *arguments)
    with Watching():
        assert_close(outcome(module, *arguments), wanted)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        values, gradients = outcome(module, *map(mode.from_tensor, arguments))
        from_real = fw.familywise_loss(*arguments[:2])
    assert (values.shape, gradients[0].shape) == (wanted[0].shape, (4, 300))
    assert from_real.fake_mode is mode


@pytest.mark.parametrize("function", [*LOSSES, fw.sparsemax, fw.support_size, fw.baselines.heaps])
def test_symbolic_trace_is_refused(function):
    with pytest.raises(TypeError, match="symbolic_trace cannot trace into pyfamilywise"):
        fx.symbolic_trace(lambda z, y: function(z, y))


@pytest.mark.parametrize("baseline", KERNEL_BASELINES)
def test_baselines_are_refused_or_left_out_of_the_graph(baseline):
    arguments = batch()[:2]
    for trace in (make_fx(baseline), func.grad(baseline), lambda *x: torch.jit.trace(baseline, x)):
        with pytest.raises(RuntimeError, match="only naive can be traced"):
            trace(*arguments)
    torch.compiler.reset()
    assert torch.compile(baseline, backend="aot_eager")(*arguments) == baseline(*arguments)


def live_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum(x.numel() * x.element_size() for x in tensors)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Watching])
def test_a_kept_loss_holds_no_memory(mode, path):
    def step(logits, labels):
        losses = [loss(logits, labels) for loss in LOSSES] + [fw.sparsemax(logits).sum()]
        if mode is contextlib.nullcontext:
            losses += [baseline(logits, labels) for baseline in KERNEL_BASELINES]
        kept = sum(losses)
        torch.autograd.grad(kept, logits)
        return kept

    logits, labels, _ = batch(3)
    hidden = logits.requires_grad_() * 1
    step(logits, labels)
    before = live_bytes()
    with mode():
        kept = step(hidden, labels)
    assert live_bytes() - before == kept.nbytes
    hidden = weakref.ref(hidden)
    assert hidden() is None


def test_importing_loads_no_compiled_module():
    code = """
import sys, torch, pyfamilywise
compiled = lambda: [n for n, m in sys.modules.items() if "pyfamilywise" in n and ".so" in m.__file__]
assert not compiled()
pyfamilywise.sparsemax(torch.ones(2))
assert compiled()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
