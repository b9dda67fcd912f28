"""`linear_topk` against a sort of all the logits."""

import math

import pytest
import torch
from fused import all_logits, assert_all_near, gaussian, nothing_is_tiny, problem, route  # noqa: F401

import pyfamilywise as fw


def check(h, w, b, k, exclude=None):
    values, indices = fw.linear_topk(h, w, k, linear_bias=b, exclude=exclude)
    z = all_logits(h.double(), w.double(), b if b is None else b.double()).reshape(-1, len(w))
    assert values.shape == indices.shape == (*h.shape[:-1], k)
    for i, (row, found) in enumerate(zip(z, indices.reshape(-1, k).tolist(), strict=True)):
        barred = set() if exclude is None else set(exclude.reshape(len(z), -1)[i].tolist())
        assert len(set(found) - barred) == k
        allowed = row[[j for j in range(len(w)) if j not in barred]]
        wanted = allowed.sort(descending=True).values[:k]
        torch.testing.assert_close(row[found], wanted, rtol=1e-6, atol=1e-6, equal_nan=True)
    eps = 4 * max(torch.finfo(h.dtype).eps, 1e-6)
    got, wanted = values.double().reshape(-1, k), z.gather(1, indices.reshape(-1, k))
    torch.testing.assert_close(got, wanted, rtol=eps, atol=eps, equal_nan=True)
    assert values.dtype == h.dtype


@pytest.mark.parametrize("k", [1, 10, 400])
def test_k(path, k):
    check(*problem()[:3], k)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes(path, dtype):
    check(*(x.to(dtype) for x in problem()[:3]), 5)


@pytest.mark.usefixtures("route")
def test_exclusions(path):
    h, w, b, _ = problem()
    best = all_logits(h, w, b).topk(6).indices
    exclude = torch.cat([best[:, ::2], best[:, :1], torch.full((6, 2), -1)], 1).flip(1)
    exclude[2] = -1
    check(h, w, b, 4, exclude)
    check(h.view(2, 3, 20), w, b, 397, exclude.view(2, 3, 6).int())
    check(h[0], w, b, 2, exclude[0])
    check(h, w, b, 2, exclude[:, :0])


@pytest.mark.usefixtures("route")
def test_ties_masks_and_nan(path):
    h, w, b, _ = problem()
    exclude = torch.arange(4).expand(6, 4)
    check(h, w * 0, None, 5, exclude)
    b[6:] = -math.inf  # Masked classes fill the list before an excluded one does.
    check(h, w, b, 5, exclude)
    b[300] = math.nan
    check(h, w, b, 5, exclude)


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize(("rows", "k"), [(1, 3), (30, 1), (30, 20), (30, 1500)])
def test_many_panels(rows, k):
    h, w, _, _ = gaussian(rows, 33, 5001)
    check(h, w, None, k, all_logits(h, w).topk(40).indices[:, ::2])
    check(h, w, torch.linspace(0, 50, 5001), k)


def test_no_rows(path):
    assert fw.linear_topk(torch.zeros(0, 3), torch.zeros(5, 3), 2).indices.shape == (0, 2)


def test_the_values_are_differentiable(path):
    leaves, upstream = [x.requires_grad_() for x in problem()[:3]], torch.randn(6, 4)
    got = fw.linear_topk(*leaves[:2], 4, linear_bias=leaves[2]).values
    wanted = all_logits(*leaves).topk(4).values
    assert_all_near(*(torch.autograd.grad(x, leaves, upstream) for x in (got, wanted)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must be from 1 to the 5 classes, not 0"),
        ({"k": 6}, "k must be from 1 to the 5 classes, not 6"),
        ({"k": 2.0}, "k must be an integer, not 2.0"),
        ({"exclude": [[0], [1]]}, "exclude must be a tensor"),
        ({"exclude": torch.tensor([0, 1])}, r"shape \(2, L\), but exclude has shape \(2,\)"),
        ({"exclude": torch.zeros(2, 5).bool()}, "exclude is torch.bool"),
        ({"exclude": torch.tensor([[0], [5]])}, r"Excluded class 5 is out of bounds.*row 1"),
        ({"exclude": torch.tensor([[-100], [1]])}, "Excluded class -100 is out of bounds"),
        (
            {"exclude": torch.tensor([[0, 0, 0, -1], [3, 1, 2, 3]])},
            "k=3 is more than the 2 classes that exclude leaves in row 1",
        ),
    ],
)
@pytest.mark.usefixtures("route")
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fw.linear_topk(torch.zeros(2, 3), torch.zeros(5, 3), **{"k": 3} | change)
