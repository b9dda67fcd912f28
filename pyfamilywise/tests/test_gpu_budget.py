"""What a step would cost on a GPU, and which devices get which kernels. No GPU is needed."""

import contextlib
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pyfamilywise as fw
from pyfamilywise import _backends, _checks, _private
from pyfamilywise._backends import portable
from pyfamilywise._backends.portable.linear_gradients import products
from pyfamilywise._linear import arguments

backend = pytest.importorskip("pyfamilywise._backends.triton")
each_loss = pytest.mark.parametrize(
    "loss", [fw.linear_familywise_loss, fw.linear_retrieval_cross_entropy]
)


def _on_device(x):
    return isinstance(x, torch.Tensor) and x.is_meta


class Ledger(TorchDispatchMode):
    """Counts launches, waits and bytes. Whatever the host reads from the device is `answer`.

    The gradients are known by their sizes, `returned`, and are no part of the peak.
    """

    def __init__(self, answer, returned):
        super().__init__()
        self.answer, self.launches, self.waits = answer, [], 0
        self.returned, self.peak, self._live = returned, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        name = operator.overloadpacket.__name__
        if name == "_to_copy" and named.get("device") == torch.device("cpu"):
            self.waits += 1
            return torch.full(arguments[0].shape, self.answer)
        # Any other operator that waits needs numbers, and raises on these tensors, which have none.
        result = operator(*arguments, **named or {})
        if not operator.is_view and any(map(_on_device, tree_leaves([arguments, result]))):
            self.launches += [name] * ("empty" not in name)
            self._live.update(x.untyped_storage() for x in tree_leaves(result) if x is not None)
            sizes = [storage.nbytes() for storage in self._live]
            self.peak = max(self.peak, sum(size for size in sizes if size not in self.returned))
        return result


@pytest.fixture
def step(monkeypatch):
    """Takes a training step on tensors that have only shapes, and pass for CUDA's."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(_backends, "select", lambda _: backend)
    monkeypatch.setattr(_private, "is_traced", lambda *_: False)
    monkeypatch.setattr(backend.launching, "has_tensor_cores", lambda _: True)

    def take(loss, rows, features, classes, hot_groups, autocast=False):
        monkeypatch.setattr(_checks, "autocasting", lambda _: autocast)
        monkeypatch.setattr(arguments, "full_precision", lambda _: contextlib.nullcontext())
        dtype = torch.float32 if autocast else torch.bfloat16
        with torch.device("meta"):
            h, w = (
                torch.empty(n, features, dtype=dtype, requires_grad=True) for n in (rows, classes)
            )
            y = torch.empty(rows, dtype=torch.int64)
        ledger = Ledger(hot_groups, {h.nbytes, w.nbytes})
        monkeypatch.setattr(
            backend.launching, "run", lambda kernel, *_: ledger.launches.append(kernel.__name__)
        )
        with ledger:
            loss(h, w, y).backward()
        assert {"scan_layer", "weight_gradient", "_assert_async"} <= set(ledger.launches)
        return ledger, ledger.peak

    return take


@each_loss
@pytest.mark.parametrize("hot_groups", [5, 50_257 // 32 + 1])
@pytest.mark.parametrize("autocast", [False, True])
def test_launches_and_waits(step, loss, hot_groups, autocast):
    ledger, _ = step(loss, 1024, 768, 50_257, hot_groups, autocast)
    assert len(ledger.launches) <= 30, ledger.launches
    assert ledger.waits == (loss is fw.linear_familywise_loss)


@each_loss
@pytest.mark.parametrize("hot_groups", [5, 256_000 // 32])
def test_working_memory(step, loss, hot_groups):
    _, working = step(loss, 8192, 2304, 256_000, hot_groups)
    assert 1e8 < working < 1e9


@pytest.mark.parametrize("capability", [(6, 1), (7, 5)], ids=["old_card", "no_compiler"])
def test_where_triton_cannot_run(monkeypatch, capability):
    from pyfamilywise._backends.triton import probe

    class Unbuildable:
        def __getitem__(self, _grid):
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    choose, device = _backends._cuda_backend.__wrapped__, -1  # torch.cuda.device(-1) does nothing.
    if capability == (7, 5):
        assert choose(device) is backend
        monkeypatch.setattr(probe, "nothing", Unbuildable())
    with pytest.warns(UserWarning, match="C compiler" if capability == (7, 5) else "capability"):
        assert choose(device) is portable


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulation", "direct"),
    [
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
    ],
)
def test_half_products_without_triton(monkeypatch, dtype, capability, accumulation, direct):
    h, w, calls = torch.randn(3, 8).to(dtype), torch.randn(5, 8).to(dtype), []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    settings = SimpleNamespace(allow_fp16_accumulation=accumulation)
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    monkeypatch.setattr(torch, "mm", lambda a, b, **_: calls.append(1) or a.float() @ b.float())
    torch.testing.assert_close(products(h, w, torch.float32), h.float() @ w.float().T)
    assert bool(calls) == direct


@pytest.mark.parametrize(
    ("dtype", "capability", "setting", "wanted"),
    [
        (torch.float32, (9, 0), "highest", "ieee"),
        (torch.float32, (9, 0), "high", "tf32"),
        (torch.float32, (7, 5), "high", "ieee"),
        (torch.bfloat16, (7, 5), "high", "ieee"),
        (torch.bfloat16, (8, 0), "highest", "half"),
    ],
)
def test_products_follow_the_card_and_torch(monkeypatch, dtype, capability, setting, wanted):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    torch.set_float32_matmul_precision(setting)
    try:
        assert backend.linear.operands._precision(torch.empty(0, dtype=dtype)) == wanted
    finally:
        torch.set_float32_matmul_precision("highest")
