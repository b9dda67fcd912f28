"""The fused layer's oracle: the definitions in float64 on all the logits, with no code of ours."""

import contextlib
import functools
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import pyfamilywise as fw
from pyfamilywise._backends import cpu
from pyfamilywise._backends.cpu import linear
from pyfamilywise._linear import logits

# With as many samples as classes, the gradient is cross entropy's own.
unsampled = functools.partial(fw.linear_retrieval_cross_entropy, samples=10**6)
each_loss = pytest.mark.parametrize(
    "loss", [fw.linear_familywise_loss, unsampled], ids=["familywise", "cross_entropy"]
)
each_module = pytest.mark.parametrize(
    "make",
    [fw.LinearFamilywiseLoss, functools.partial(fw.LinearRetrievalCrossEntropy, samples=10**6)],
    ids=["familywise", "cross_entropy"],
)


@pytest.fixture(autouse=True)
def nothing_is_tiny(monkeypatch):
    """So that small test layers are fused too."""
    monkeypatch.setattr(logits, "_TINY_ON_CPU", 0)
    monkeypatch.setattr(logits, "_TINY_ELSEWHERE", 0)
    monkeypatch.setattr(logits, "_FEW_CLASSES", 0)


@pytest.fixture(params=["fused", "tiny"])
def route(request, monkeypatch):
    if request.param == "tiny":
        monkeypatch.setattr(logits, "_TINY_ON_CPU", 2**35)
        monkeypatch.setattr(logits, "_TINY_ELSEWHERE", 2**35)


def all_logits(h, w, b=None, softcap=None):
    z = functional.linear(h, w, b)
    return z if softcap is None else torch.where(z.isinf(), z, softcap * torch.tanh(z / softcap))


def familywise_normaliser(z, temperature=1.0):
    ordered = z.detach().sort(descending=True).values
    h = (ordered.cumsum(-1) - temperature) / torch.arange(1, z.shape[1] + 1)
    size = (ordered > h).sum(1, keepdim=True)
    inside = z >= ordered.gather(1, size - 1)
    return temperature + (torch.where(inside, z, 0).sum(1, keepdim=True) - temperature) / size


def oracle_of(loss):
    def oracle(h, w, y, linear_bias=None, weight=None, ignore_index=-100, **options):
        z = all_logits(h, w, linear_bias, options.get("softcap")).reshape(-1, len(w))
        if loss is fw.linear_familywise_loss:
            normaliser = familywise_normaliser(z, options.get("temperature", 1.0))
        else:
            normaliser = z.logsumexp(1, keepdim=True)
        weight = torch.ones(len(w)).double() if weight is None else weight.double()
        if y.is_floating_point():
            shares, divisor = y.double().reshape(z.shape), len(z)
        else:
            shares = torch.zeros_like(z)
            for row, labels in zip(shares, y.reshape(len(z), -1).tolist(), strict=True):
                own = [label for label in labels if label != ignore_index]
                for label in own:
                    row[label] += 1 / len(own)
            divisor = (shares * weight).sum()
        smoothing = options.get("label_smoothing", 0.0)
        shares = ((1 - smoothing) * shares + smoothing / len(w) * shares.sum(1)[:, None]) * weight
        losses = (shares * torch.where(shares != 0, normaliser - z, 0)).sum(1)
        reduced = {"none": losses.reshape(h.shape[:-1]), "sum": losses.sum()}
        return reduced.get(options.get("reduction"), losses.sum() / divisor)

    return oracle


def results(loss, h, w, b, y, dtype=None, **options):
    leaves = [x.to(dtype or x.dtype).detach().requires_grad_() for x in (h, w, b) if x is not None]
    value = loss(*leaves[:2], y, linear_bias=None if b is None else leaves[2], **options)
    upstream = torch.arange(1, value.numel() + 1).reshape(value.shape) % 3 / 2
    return [value, *torch.autograd.grad(value, leaves, upstream.to(value.dtype))]


def assert_all_near(actual, expected, tolerance=2e-5):
    """Each within `tolerance` of its largest number."""
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(float(wanted.detach().nan_to_num(0, 0, 0).abs().max()), 1e-3)
        torch.testing.assert_close(
            got.to_dense().double(), wanted.double(), rtol=0, atol=tolerance * scale, equal_nan=True
        )


def check(loss, h, w, b, y, tolerance=2e-5, **options):
    actual = results(loss, h, w, b, y, **options)
    wanted = results(oracle_of(loss), h, w, b, y, torch.float64, **options)
    assert_all_near(actual, wanted, tolerance)
    return actual


def problem(rows=6, features=20, classes=400):
    """Rows from peaked to flat, so that some supports are listed and some are kept as bits."""
    h = torch.randn(rows, features) * torch.logspace(0, -4, rows)[:, None]
    y = torch.randint(classes, (rows,))
    return h, torch.randn(classes, features) / 2, torch.randn(classes) * 1e-4, y


def gaussian(rows, features, classes, std=1.0):
    w = torch.randn(classes, features) * (std / math.sqrt(features))
    return torch.randn(rows, features), w, None, torch.randint(classes, (rows,))


@contextlib.contextmanager
def counted_work():
    """Adds up what the C++ retrievals inside say that they did."""
    work, kernels = Counter(), linear.kernels()

    class Counting:
        def __getattr__(self, name):
            return lambda *arguments: work.update(getattr(kernels, name)(*arguments) or {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "kernels", Counting)
        yield work


def rounds():
    """Whether this build of the kernels has integer products."""
    return "_default" not in Path(cpu.kernels().__file__).name
