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
