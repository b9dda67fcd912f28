"""Familywise is cross entropy with `z - 1 - tau` as its log-probabilities, under every option."""

import pytest
import torch
from oracle import LOSSES, assert_near, make_target, sorted_threshold, value_and_gradient
from torch.nn import functional

import pyfamilywise as fw

pytestmark = pytest.mark.usefixtures("path")


def through_torch(z, target, weight=None, *, label_smoothing=0.0, **options):
    """Cross entropy is linear in its log-probabilities, so torch itself supplies their factors."""
    rows = z if z.ndim > 1 else z[None]
    scores = (rows - 1 - sorted_threshold(rows)).reshape(z.shape)
    options |= {"weight": weight, "label_smoothing": label_smoothing}
    zeros = torch.zeros_like(z)
    uniform = functional.cross_entropy(zeros, target, **options)
    # At zeros, the derivative of cross entropy along v is (mean v - v) times those factors.
    along = torch.func.jvp(
        lambda x: functional.cross_entropy(x, target, **options), (zeros,), (scores,)
    )[1]
    share = uniform / torch.tensor(rows.shape[1], dtype=z.dtype).log()
    if options.get("reduction") == "none":
        return along - share * scores.mean(min(1, z.ndim - 1))
    each = functional.cross_entropy(zeros, target, **options | {"reduction": "none"})
    return along - share * (each * scores.mean(min(1, z.ndim - 1))).sum() / each.sum()


@pytest.mark.parametrize("shape", [(11,), (3, 300), (19, 5), (2, 40, 9), (2, 3, 2, 3)], ids=str)
@pytest.mark.parametrize("kind", ["labels", "probabilities"])
@pytest.mark.parametrize(
    ("weighted", "smoothing", "reduction"),
    [
        (False, 0.0, "none"),
        (True, 0.0, "mean"),
        (False, 0.2, "sum"),
        (True, 0.3, "mean"),
        (True, 1.0, "none"),
    ],
)
def test_options(shape, kind, weighted, smoothing, reduction):
    logits, dim = torch.randn(shape, dtype=torch.float64), min(1, len(shape) - 1)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    if kind == "labels":
        target = torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :])
        if target.ndim:
            target.view(-1)[1::3] = options["ignore_index"] = 2
    else:
        target = torch.rand_like(logits)  # Cross entropy does not ask for a sum of 1.
    weight = torch.rand(shape[dim], dtype=torch.float64) if weighted else None
    upstream = torch.rand_like(through_torch(logits, target, weight, **options))
    wanted = value_and_gradient(through_torch, logits, target, weight, upstream=upstream, **options)
    for loss in (
        lambda z, y: fw.familywise_loss(z, y, weight, **options),
        fw.FamilywiseLoss(weight, **options),
    ):
        actual = value_and_gradient(loss, logits, target, upstream=upstream)
        assert_near(actual[0], wanted[0])
        assert_near(actual[1], wanted[1])


def spaced(x):
    return torch.stack([x, x], -1)[..., 0]


def reversed_in_memory(x):
    order = list(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


def classes_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 1 else x


def expanded(x):
    return x[:1].expand_as(x)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["labels", "proportions"])
@pytest.mark.parametrize("layout", [spaced, reversed_in_memory, classes_last, expanded])
@pytest.mark.parametrize("shape", [(9, 270), (2, 6, 9)], ids=str)
def test_any_strides(loss, kind, layout, shape):
    logits = layout(torch.randn(shape))
    rows = logits[:, 0].shape
    target = make_target(kind, rows.numel(), shape[1]).unflatten(0, rows)
    target = layout(target if kind == "labels" else target.movedim(-1, 1))
    upstream, before = layout(torch.rand(rows)), (logits.clone(), target.clone())
    value, gradient = value_and_gradient(loss, logits, target, reduction="none", upstream=upstream)

    def flat(x):
        return x.movedim(1, -1).flatten(0, -2).contiguous()

    flat_target = target.flatten() if kind == "labels" else flat(target)
    wanted = value_and_gradient(
        loss, flat(logits), flat_target, reduction="none", upstream=upstream.flatten()
    )
    assert_near(value.flatten(), wanted[0])
    assert_near(flat(gradient), wanted[1])
    assert torch.equal(logits, before[0])
    assert torch.equal(target, before[1])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "target_dtype", [torch.int64, torch.uint8, torch.float32, torch.float64], ids=str
)
def test_dtypes_come_out_as_in_cross_entropy(loss, autocast, dtype, target_dtype):
    logits = torch.randn(2, 4).to(dtype)
    target = make_target("proportions" if target_dtype.is_floating_point else "labels", 2, 4)
    with torch.autocast(logits.device.type, torch.bfloat16, enabled=autocast):
        wanted = functional.cross_entropy(logits, target.to(target_dtype))
        value, gradient = value_and_gradient(loss, logits, target.to(target_dtype))
    assert (value.dtype, gradient.dtype) == (wanted.dtype, dtype)
    assert_near(value, loss(logits.double(), target), torch.float32 if autocast else dtype)


@pytest.mark.parametrize(
    ("module", "loss"),
    list(
        zip(
            [
                fw.FamilywiseLoss,
                fw.SparsemaxLoss,
                fw.FitzpatrickSparsemaxLoss,
                fw.LogisticLoss,
                fw.FitzpatrickLogisticLoss,
            ],
            LOSSES,
            strict=True,
        )
    ),
)
def test_modules_and_reductions(module, loss):
    logits, labels = torch.randn(4, 5), torch.tensor([0, 1, 4, 1])
    kept = loss(logits, labels, reduction="none")[[0, 2]]
    assert_near(module(ignore_index=1)(logits, labels), kept.mean())
    assert_near(module(ignore_index=1, reduction="sum")(logits, labels), kept.sum())
