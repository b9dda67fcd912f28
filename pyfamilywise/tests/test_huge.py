"""More than 2^31 logits. It needs 5 GB of memory, so only `make test-huge` runs it."""

import pytest
import torch

import pyfamilywise as fw


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2200, 1_000_000), (1, 2**31 + 1000)], ids=str)
def test_offsets_are_64_bit(shape):
    logits = torch.full(shape, -8.0, dtype=torch.bfloat16)
    logits[:, :2], logits[-1, -2:] = torch.tensor([-2.0, -2.0]), torch.tensor([1.0, 0.5])
    labels = torch.zeros(shape[0], dtype=torch.long)
    labels[-1] = shape[1] - 1
    losses = fw.familywise_loss(logits.requires_grad_(), labels, reduction="none")
    losses.sum().backward()
    assert losses.tolist() == [0.5] * (shape[0] - 1) + [0.75]
    assert logits.grad[-1, -3:].tolist() == [0, 0.5, -0.5]
    assert logits.grad.count_nonzero() == 2 * shape[0]


@pytest.mark.huge
def test_more_draws_than_float32_can_count():
    weight, bias = torch.rand(2**25, 1) / 100, torch.zeros(2**25, requires_grad=True)
    fw.linear_retrieval_cross_entropy(
        torch.ones(1, 1), weight, torch.tensor([0]), linear_bias=bias, samples=30_000_001
    ).backward()
    assert abs(bias.grad.double().sum()) < 1e-2
    assert bias.grad.count_nonzero() <= 30_000_003
