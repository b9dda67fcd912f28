"""The paper's implementations against the oracle."""

import pytest
import torch
from oracle import assert_near, expected, sorted_threshold, value_and_gradient

import pyfamilywise as fw
from pyfamilywise import baselines

pytestmark = [
    pytest.mark.usefixtures("build"),
    pytest.mark.parametrize("baseline", [getattr(baselines, name) for name in baselines.__all__]),
]


@pytest.mark.parametrize("classes", [1, 2, 13, 1500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_against_oracle(baseline, classes, dtype):
    logits = torch.randn(6, classes, dtype=dtype) * torch.logspace(-4, 1, 6, dtype=dtype)[:, None]
    labels = torch.randint(classes, (6,))
    value, gradient = value_and_gradient(baseline, logits, labels)
    wanted = expected(fw.familywise_loss, logits, labels)
    assert_near(value, wanted[0].mean())
    assert_near(gradient, wanted[1] / 6)


def test_supports_that_outgrow_each_truncation(baseline):
    logits = torch.randn(4, 30_000, dtype=torch.float64) * torch.tensor(
        [[1], [1e-3], [1e-7], [1e-2]]
    )
    logits[3] = logits[3].sort().values
    labels, tau = torch.zeros(4, dtype=torch.long), sorted_threshold(logits)
    value, gradient = value_and_gradient(baseline, logits, labels)
    assert_near(value, (1 + tau[:, 0] - logits[:, 0]).mean())
    assert torch.equal(gradient[:, 1:] > 0, logits[:, 1:] > tau)


def test_bad_arguments(baseline):
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        baseline(torch.zeros(1, 3), torch.tensor([3]))
    with pytest.raises(ValueError, match=r"shape \(N, K\), not \(3,\)"):
        baseline(torch.zeros(3), torch.tensor(0))
