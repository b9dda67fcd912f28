"""A bad argument gets an exception that names it."""

import re

import pytest
import torch

import pyfamilywise as fw

Z, Y = torch.zeros(2, 3), torch.zeros(2, dtype=torch.long)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Z, Y[:1]), {}, "needs class indices of shape (2,), but target has shape (1,)"),
        ((Z, Y[:, None]), {}, "target has shape (2, 1)"),
        ((Z, Y.float()), {}, "must have input's shape (2, 3), not (2,)"),
        ((Z, Y.bool()), {}, "target is torch.bool"),
        ((Z, [0, 1]), {}, "target must be a tensor, not list"),
        ((Z.long(), Y), {}, "not torch.int64"),
        ((Z.numpy(), Y), {}, "input must be a tensor, not ndarray"),
        ((Z[:, :0], Y), {}, "shape (2, 0) has 0"),
        ((Z[0, 0], Y), {}, "has shape ()"),
        ((Z, Y.to("meta")), {}, "target is on meta, but input is on cpu"),
        ((Z, Y, torch.ones(4)), {}, "weight must have shape (3,), not (4,)"),
        ((Z, Y, torch.ones(3, device="meta")), {}, "weight is on meta"),
        ((Z, Y, torch.ones(3, requires_grad=True)), {}, "not differentiable"),
        ((Z, Y), {"ignore_index": None}, "ignore_index must be an integer, not None"),
        ((Z, Z.to_sparse()), {}, "target must be a dense tensor"),
        ((Z, Y), {"reduction": "avg"}, "not 'avg'"),
        ((Z, Y), {"label_smoothing": 1.5}, "not 1.5"),
        ((Z, Z), {"ignore_index": 1}, "ignore_index=1 needs class indices"),
        ((Z[:1, :1].expand(2, 2**32), Y), {}, "has 4294967296"),
    ],
)
def test_loss(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        fw.familywise_loss(*arguments, **options)


@pytest.mark.parametrize("function", [fw.sparsemax, fw.support_size, fw.estimate_support_size])
def test_dim(function):
    with pytest.raises(
        IndexError, match=re.escape("dim=2 is out of range for input of shape (2, 3)")
    ):
        function(Z, 2)


def test_method():
    with pytest.raises(ValueError, match="not 'guess'"):
        fw.estimate_support_size(Z, method="guess")
