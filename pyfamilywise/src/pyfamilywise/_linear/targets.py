"""What a table of labels (N, L) means: a row's labels share 1 equally, and repeats add up."""

import torch
from torch import Tensor


def label_shares(
    labels: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """Each label's share times its class's weight, and 0 for padding."""
    shares = (labels != ignore_index).to(dtype)
    if labels.shape[1] != 1:
        shares = shares / shares.sum(1, keepdim=True).clamp_min(1)
    return shares if weight is None else shares * weight[labels.clamp(0, weight.shape[0] - 1)]


def reduced(
    losses: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if weight is None:
        kept = labels != ignore_index
        return losses.sum() / (kept if labels.shape[1] == 1 else kept.any(1)).sum()
    return losses.sum() / label_shares(labels, weight, ignore_index, losses.dtype).sum()
