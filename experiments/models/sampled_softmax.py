"""Sampled softmax (Bengio and Senécal, 2008; Jean et al., 2015), a peer in the race."""

import torch
from torch import Tensor
from torch.nn import functional


def linear_sampled_softmax(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    negatives: int = 1024,
    linear_bias: Tensor | None = None,
    class_counts: Tensor | None = None,
) -> Tensor:
    """Cross entropy over each row's target and `negatives` classes that the whole batch shares.

    They are drawn with replacement, in proportion to `class_counts` or else uniformly. Each logit is
    lowered by the logarithm of its class's chance, and a draw of a row's own target is masked.
    """
    if isinstance(negatives, bool) or not isinstance(negatives, int) or negatives < 1:
        raise ValueError(f"negatives must be a positive integer, not {negatives!r}")
    input = input.to(linear_weight.dtype)
    if class_counts is None:
        drawn = torch.randint(len(linear_weight), (negatives,), device=target.device)
    else:
        drawn = torch.multinomial(class_counts, negatives, replacement=True)
    # A class that was drawn n times is one column, raised by log n.
    drawn, times = drawn.unique(return_counts=True)
    classes, sizes = torch.cat([target, drawn]), [len(target), len(drawn)]
    offsets = functional.pad(times.to(input.dtype).log(), (len(target), 0))
    if class_counts is not None:
        offsets = offsets - class_counts[classes].log()
    if linear_bias is not None:
        offsets = offsets + linear_bias[classes]
    own_rows, other_rows = linear_weight.index_select(0, classes).split(sizes)
    own_offsets, other_offsets = offsets.split(sizes)
    own = (input * own_rows).sum(1) + own_offsets
    # The columns differ from step to step, and oneDNN would compile a bfloat16 kernel for each shape.
    with torch.autocast("cpu", enabled=False):
        others = functional.linear(input, other_rows, other_offsets)

    column = torch.searchsorted(drawn, target.contiguous()).clamp(max=len(drawn) - 1)
    (hits,) = (drawn[column] == target).nonzero(as_tuple=True)
    # The mask needs no derivative, since a class whose probability is 0 gets no gradient.
    others.detach()[hits, column[hits]] = -torch.inf
    return -torch.cat([own[:, None], others], 1).log_softmax(1)[:, 0].mean()
