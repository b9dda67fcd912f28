"""The fused layer's time against a linear layer with cross entropy, or with `topk`."""

import functools
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional

import pyfamilywise as fw

from . import inputs, layers
from .layers import CATALOGUE, LANGUAGE, MOST_SAMPLES, Case, gaussian, unfused
from .measure import Result, median_ms

familywise, retrieval = fw.linear_familywise_loss, fw.linear_retrieval_cross_entropy
_SHARES = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1)  # Of K, as supports.


class Entry(NamedTuple):
    """One of our calls, and the least ratio that is wanted against each peer."""

    function: str
    case: str
    call: Callable[[], object]
    targets: dict[str, float]


def _peers(case: Case, bfloat16: bool) -> dict[str, Callable[[], object]]:
    """A peer's name, then after a colon its form."""
    torch.compiler.reset()
    forms = {"eager": unfused, "compiled": torch.compile(unfused, dynamic=False)}
    peers = {f"float32: {form}": case.step(loss) for form, loss in forms.items()}
    if bfloat16:
        autocast = torch.autocast(case.weight.device.type, torch.bfloat16)
        peers |= {f"bfloat16: {form}": case.step(autocast(loss)) for form, loss in forms.items()}
    if hasattr(functional, "linear_cross_entropy") and case.weight.shape[1] <= 64:
        options = torch.nn.LinearCrossEntropyOptions()  # Without options, it is the unfused pair.
        chunked = functools.partial(functional.linear_cross_entropy, options=options)
        peers["float32: F.linear_cross_entropy"] = case.step(chunked)
    return peers | {"topk: eager": lambda: functional.linear(*case[:2]).topk(10)}


def _race(case: Case, entries: list[Entry], bfloat16: bool = True) -> Iterator[Result]:
    """All take turns. Each entry is compared with the fastest form of each of its peers."""
    peers = _peers(case, bfloat16)
    ours = {str(i): entry.call for i, entry in enumerate(entries)}
    ms = median_ms(peers | ours, 9 if case.weight.numel() < 2**22 else 3)
    for i, entry in enumerate(entries):
        for peer, target in entry.targets.items():
            if forms := [name for name in peers if name.startswith(f"{peer}:")]:
                best, name = min(forms, key=ms.__getitem__), f"{case.name}, {entry.case}"
                yield Result(entry.function, name, best, "ms", ms[str(i)], ms[best], target)


def _familywise(case: Case, label: str = "", temperature: float = 1, **options: object) -> Entry:
    logits = case.features[:64].float() @ case.weight.float().T
    size = float(fw.support_size(logits, temperature=temperature).float().mean())
    share = size / len(case.weight)
    target = 10 if size < 22 else 5 if share < 0.011 else 1.5 if share < 0.11 else 0.85
    loss = functools.partial(familywise, temperature=temperature, **options)  # type: ignore[arg-type]
    targets = {"float32": target, "bfloat16": math.nan}
    return Entry(familywise.__name__, f"{label}support {size:.0f}", case.step(loss), targets)


def _retrieval(case: Case, label: str, **options: object) -> Entry:
    narrow = case.weight.shape[1] <= 64
    targets = {"float32": 8 if narrow else 6, "bfloat16": 3 if narrow else 2.3}
    loss = functools.partial(retrieval, samples=MOST_SAMPLES, **options)  # type: ignore[arg-type]
    return Entry(retrieval.__name__, label, case.step(loss), targets)


def _topk(case: Case, label: str) -> Entry:
    target = {"topk": 6.0 if case.weight.shape[1] <= 64 else 2.0}
    return Entry("linear_topk", label, lambda: fw.linear_topk(*case[:2], 10), target)


def _steepest_step(sweep: list[Result]) -> Result:
    """The most that the time grows when the support doubles."""
    points = [(int(result.case.split()[-1]), result.ours) for result in sweep]
    growth = max(
        (later / earlier) ** (1 / math.log2(more / fewer))
        for (fewer, earlier), (more, later) in pairwise(points)
        if more > 1.5 * fewer
    )
    name = f"{sweep[0].case.split(',')[0]}, twice the support"
    return Result(familywise.__name__, name, "the limit", "times", growth, 2, 1)


def targets() -> Iterator[Result]:
    for shape in (CATALOGUE, LANGUAGE):
        case = gaussian(*shape)
        several = case._replace(labels=torch.randint(shape[2], (shape[0], 8)))
        sizes = [1, 5, 20, *(share * shape[2] for share in _SHARES)]
        entries = [_familywise(case.with_support(size)) for size in sizes]
        entries += [
            _familywise(several, "8 labels, "),
            _familywise(several, "8 labels, sparse_grad, ", sparse_grad=True),
            _familywise(case, "softcap, ", softcap=30.0),
            *(_retrieval(case.scaled(std), f"std {std}") for std in (0.001, 1, 3, 10)),
            _retrieval(several, "std 1, 8 labels"),
            _retrieval(case, "std 1, softcap", softcap=30.0),
            _topk(case, "std 1"),
        ]
        results = list(_race(case, entries))
        yield from results
        yield _steepest_step([r for r in results if r.peer.startswith("float32")][: len(sizes)])
    for shape in [(8, 16, 10), (32, 16, 100), (128, 64, 100), (32, 16, 1000)]:
        yield from _tiny(gaussian(*shape))


def _tiny(case: Case) -> Iterator[Result]:
    pairs = {
        familywise.__name__: (
            case.step(familywise),
            case.step(lambda h, w, y: fw.familywise_loss(functional.linear(h, w), y)),
        ),
        retrieval.__name__: (case.step(retrieval), case.step(unfused)),
        "linear_topk": (
            lambda: fw.linear_topk(case.features, case.weight, 5),
            lambda: functional.linear(case.features, case.weight).topk(5),
        ),
    }
    for name, (ours, theirs) in pairs.items():
        ms = median_ms({"ours": ours, "theirs": theirs})
        yield Result(name, case.name, "its unfused form", "ms", ms["ours"], ms["theirs"], 1 / 1.3)


def _brief(case: Case) -> list[Entry]:
    sizes = (20, 0.01 * len(case.weight), 0.1 * len(case.weight))
    entries = [_familywise(case.with_support(size)) for size in sizes]
    return [*entries, _retrieval(case.scaled(3), "std 3"), _topk(case, "std 1")]


def other_shapes() -> Iterator[Result]:
    """Shapes that nothing was tuned to, held to the targets of the nearer of the two that were."""
    for shape in [(777, 48, 100_003), (1501, 200, 20_011), (300, 1024, 32_000)]:
        case = gaussian(*shape)
        yield from _race(case, _brief(case))


def real_activations() -> Iterator[Result]:
    saved = {"ComplEx": dict(layers.from_training())}
    saved["distilgpt2"] = {"pretrained": Case(*inputs.real_layer())}
    for model, cases in saved.items():
        entries = []
        for when, case in cases.items():
            label = f"{model}, {when}"
            entries += [_familywise(case, f"{label}, T = {t}, ", t) for t in (1, 16)]
            entries += [_retrieval(case, label), _topk(case, label)]
        yield from _race(case, entries)


def _without_bfloat16() -> list[Result]:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    assert torch.backends.cpu.get_cpu_capability() == "AVX2"
    results: list[Result] = []
    for case in (gaussian(*CATALOGUE), gaussian(*LANGUAGE)):
        small, larger, _, sampled, top = _brief(case)
        losses = [entry._replace(targets={"float32": 3}) for entry in (small, larger, sampled)]
        results += _race(case, [*losses, top._replace(targets={"topk": math.nan})], bfloat16=False)
    return results


def with_avx2_alone() -> Iterator[Result]:
    """In a process in which torch, its matrix libraries and our kernels are all held to AVX2."""
    with tempfile.TemporaryDirectory() as cache:  # Inductor's cache does not tell the two apart.
        limits = dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")
        limits |= {"ATEN_CPU_CAPABILITY": "avx2", "TORCHINDUCTOR_CACHE_DIR": cache}
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, limits), ProcessPoolExecutor(1, context) as pool:
            yield from pool.submit(_without_bfloat16).result()


def on_gpu() -> Iterator[Result]:
    for shape, target in [((8192, 2304, 256_000), 2.5), (LANGUAGE, 1.0)]:
        case = gaussian(*shape, dtype=torch.bfloat16, device="cuda")
        steps = {loss.__name__: case.step(loss) for loss in (familywise, retrieval)}
        torch.compiler.reset()
        ms = median_ms(steps | {"peer": case.step(torch.compile(unfused, dynamic=False))}, 5)
        for name in steps:
            yield Result(name, case.name, "bfloat16: compiled", "ms", ms[name], ms["peer"], target)
