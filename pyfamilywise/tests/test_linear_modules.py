"""The fused modules: wrapped layers, sparse gradients, prediction, and tracing."""

import copy
import io
import pickle

import pytest
import torch
from fused import (
    all_logits,
    assert_all_near,
    counted_work,
    each_loss,
    each_module,
    nothing_is_tiny,  # noqa: F401
    oracle_of,
    problem,
    results,
    unsampled,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune

import pyfamilywise as fw


class Adapted(nn.Module):
    """As PEFT wraps a layer: `weight` and `bias` still answer, with the base's."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(8, 2), nn.Linear(2, 300)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def doubled(head):
    forward = head.linear.forward
    head.linear.forward = lambda x: 2 * forward(x)


WRAPPERS = {
    "adapter": lambda head: setattr(head, "linear", Adapted(head.linear)),
    "hook": lambda head: head.linear.register_forward_hook(lambda _, x, z: z * 3),
    "pre-hook": lambda head: head.linear.register_forward_pre_hook(lambda _, x: x[0].flip(-1)),
    "backward hook": lambda head: head.linear.register_full_backward_hook(lambda _, g, o: (-g[0],)),
    "forward": doubled,
    "weight norm": lambda head: parametrizations.weight_norm(head.linear),
    "pruning": lambda head: prune.random_unstructured(head.linear, "weight", 0.5),
}


@each_module
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("labels", [(), (2,)], ids=str)
def test_a_wrapped_layer_gives_its_true_loss(make, wrapper, sparse_grad, labels):
    head = make(8, 300, bias=True, sparse_grad=sparse_grad, softcap=5.0)
    WRAPPERS[wrapper](head)
    h, y = torch.randn(2, 3, 8, requires_grad=True), torch.randint(300, (2, 3, *labels))
    y[0, 1] = -100
    loss = fw.linear_familywise_loss if make is fw.LinearFamilywiseLoss else unsampled
    wanted = oracle_of(loss)(head.linear(h).double(), torch.eye(300).double(), y, softcap=5.0)
    got, leaves = head(h, y), [h, *head.parameters()]
    assert_all_near(*([value, *torch.autograd.grad(value, leaves)] for value in (got, wanted)))
    assert torch.equal(head.predict(h), head.linear(h).argmax(-1))


@each_module
def test_a_plain_or_parametrized_layer_is_fused(make):
    head = make(8, 300)
    for _ in range(2):
        with counted_work() as work:
            head(torch.randn(4, 8), torch.arange(4))
        assert work["exact"] == 4 * 300
        parametrizations.weight_norm(head.linear)


@each_module
@pytest.mark.parametrize("hooked", [False, True])
def test_sparse_adam(make, hooked):
    module, h = make(16, 500, bias=True, sparse_grad=True), torch.randn(8, 16)
    if hooked:
        module.linear.register_forward_hook(lambda *_: None)
    optimizer, y = torch.optim.SparseAdam(module.parameters(), lr=0.1), torch.arange(8)
    for _ in range(20):
        optimizer.zero_grad()
        module(h, y).backward()
        optimizer.step()
    assert torch.equal(module.linear(h).argmax(-1), y)
    make(16, 500, bias=True).load_state_dict(module.state_dict())


@each_module
def test_the_sparse_layer_is_a_linear_one(make):
    states = []
    for sparse_grad in (False, True):
        head = make(16, 500, bias=True, sparse_grad=sparse_grad, device="meta").to_empty(
            device="cpu"
        )
        torch.manual_seed(0)
        head.linear.reset_parameters()
        states.append(copy.deepcopy(head).state_dict())
        assert isinstance(head.linear, nn.Linear)
        assert not isinstance(head.linear, nn.Embedding)
        assert "in_features=16, out_features=500, bias=True" in repr(head)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_sparse_layer_pickled_by_the_first_release():
    head = fw.LinearFamilywiseLoss(16, 500, sparse_grad=True)
    state = vars(head.linear)
    state.update(embedding_dim=state.pop("in_features"), num_embeddings=state.pop("out_features"))
    assert "in_features=16, out_features=500" in repr(pickle.loads(pickle.dumps(head)))


@each_module
def test_prediction(make):
    head, h = make(8, 300, bias=True, softcap=0.5), torch.randn(2, 3, 8)
    wanted = all_logits(h, head.linear.weight, head.linear.bias, 0.5).topk(4)
    torch.testing.assert_close(tuple(head.topk(h, 4)), tuple(wanted))
    assert torch.equal(head.predict(h), wanted.indices[..., 0])
    assert torch.equal(head.predict(h, exclude=wanted.indices[..., :2]), wanted.indices[..., 2])


def test_the_module_passes_on_every_option():
    h, w, b, y = problem()
    shared = {"weight": torch.rand(400), "ignore_index": int(y[0]), "reduction": "sum"}
    for make, loss, own in [
        (fw.LinearFamilywiseLoss, fw.linear_familywise_loss, {"temperature": 3.0}),
        (fw.LinearRetrievalCrossEntropy, fw.linear_retrieval_cross_entropy, {"samples": 5}),
    ]:
        for options in ({"softcap": 2.0}, {"label_smoothing": 0.1}):
            head = make(20, 400, bias=True, **shared | own | options)
            head.linear.load_state_dict({"weight": w, "bias": b})
            torch.manual_seed(0)
            wanted = results(loss, h, w, b, y, **shared | own | options)[:2]
            torch.manual_seed(0)
            got = head(x := h.clone().requires_grad_(), y)
            torch.testing.assert_close([got, torch.autograd.grad(got / 2, x)[0]], wanted)


def exported(module, *arguments, strict=False):
    rows = torch.export.Dim("rows")
    program = torch.export.export(module, arguments, dynamic_shapes=[{0: rows}] * 2, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


def exported_for_inference(module, *arguments):
    with torch.no_grad():
        return exported(module, *arguments)


TRACERS = {
    "export": exported,
    "strict export": lambda *arguments: exported(*arguments, strict=True),
    "export without gradients": exported_for_inference,
    "make_fx": lambda module, *arguments: make_fx(module)(*arguments),
    "functionalize": lambda module, *_: torch.func.functionalize(module),
    "jit": lambda module, *arguments: torch.jit.trace(module, arguments, check_trace=False),
    "compile": lambda module, *_: torch.compile(
        module, backend="aot_eager", fullgraph=True, dynamic=True
    ),
}


@each_module
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_tracers(make, tracer):
    torch.compiler.reset()
    head = make(8, 300, bias=True, label_smoothing=0.1)
    traced = TRACERS[tracer](head, torch.randn(4, 8), torch.arange(8).view(4, 2))
    h, y = torch.randn(4, 8, requires_grad=True), torch.randint(300, (4, 2))
    y[1], y[2, 0] = -100, -100
    assert_all_near(*([value := f(h, y), *torch.autograd.grad(value, h)] for f in (traced, head)))


def test_a_traced_graph_checks_its_tensors():
    traced = make_fx(lambda h, w, y: fw.linear_familywise_loss(h, w, y))(
        *problem()[:2], problem()[3]
    )
    h, w, _, y = problem()
    for arguments in [(h[:, :5], w, y), (h, w, y[:3]), (h, w, y + 400)]:
        with pytest.raises(ValueError, match=r"shape|out of bounds"):
            traced(*arguments)


def test_compiled_topk():
    torch.compiler.reset()
    h, w, b, y = problem()

    def top(h):
        values, indices = fw.linear_topk(h, w, 3, linear_bias=b, exclude=y[:, None])
        return values.square().sum(), indices

    compiled = torch.compile(top, backend="aot_eager", fullgraph=True, dynamic=True)
    outcomes = [f(h.requires_grad_()) for f in (compiled, top)]
    torch.testing.assert_close(*([*out, torch.autograd.grad(out[0], h)] for out in outcomes))


@each_loss
def test_torch_func_takes_the_unfused_route(loss):
    h, w, _, y = problem()
    each = torch.func.vmap(torch.func.grad(loss), (0, None, 0))(h, w, y)
    assert_all_near([each / 2], results(loss, h, w, None, y, reduction="sum")[1:2])
    with pytest.raises(RuntimeError, match=r"sparse_grad=True cannot be used under torch\.func"):
        torch.func.grad(loss)(h, w, y, sparse_grad=True)


@each_loss
@pytest.mark.parametrize("option", ["create_graph", "vectorize"])
def test_derivatives_that_it_lacks_are_named(loss, option):
    h, w, _, y = problem()
    with pytest.raises(RuntimeError, match=f"{option}=True.*use familywise_loss"):
        torch.autograd.functional.jacobian(lambda x: loss(x, w, y), h, **{option: True})
