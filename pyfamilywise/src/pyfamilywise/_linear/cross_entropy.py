"""The output layer and cross entropy, fused. It retrieves a sample of each row's softmax."""

import torch
from torch import Tensor
from torch.nn import functional

from .arguments import check_count, check_softcap
from .loss import FusedLoss, checked_options
from .module import LinearLoss
from .records import Options

SAMPLES = 64
_MOST_SAMPLES = 2**31  # More than there can be classes.


def linear_retrieval_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    samples: int = SAMPLES,
    generator: torch.Generator | None = None,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, with a sparse gradient.

    The value is cross entropy's, with no sampling in it. **The gradient is random**, and its mean is
    cross entropy's. In each row, the classes with a probability of `1 / samples` or more keep it,
    and the others are drawn from the model's own softmax. So at most `samples + 1` classes and the
    labels get a gradient, and two of the layer's three matrix products are skipped.

    This loss is not from the paper "Gradient-as-retrieval". It applies that paper's idea to cross
    entropy, with the sampling distribution that Blanc and Rendle (2018) showed to be unbiased.

    Args:
        samples: About how many classes a row's gradient may touch. With K or more nothing is
            sampled. Nor is anything where the layer is not fused, or is tiny and has at
            most 16 classes for each of 64 or more samples.
        generator: Gives the one number that seeds a call's draws, in place of torch's own
            generator. Nothing is taken from either if no gradient is needed.
        The others: As in `linear_familywise_loss`.

    Example:
        >>> features, table = torch.eye(2), torch.tensor([[1.0, 0.0], [0.5, 2.0], [-1.0, 0.0]])
        >>> linear_retrieval_cross_entropy(features, table, torch.tensor([0, 1]), reduction="none")
        tensor([0.5550, 0.2395])
    """
    options = Options(
        ignore_index=ignore_index,
        smoothing=label_smoothing,
        softcap=check_softcap(softcap) or 0.0,
        sparse_grad=sparse_grad,
        sampled=True,
        samples=_checked_samples(samples),
    )
    options, generator = checked_options(reduction, options), _checked_generator(generator)
    loss = FusedLoss(_on_logits, options, reduction, weight, generator)
    return loss(input, linear_weight, linear_bias, target)


def _checked_samples(samples: int) -> int:
    return min(check_count("samples", samples), _MOST_SAMPLES)


def _checked_generator(generator: torch.Generator | None) -> torch.Generator | None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {generator!r}")
    return generator


def _on_logits(
    options: Options, logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    """`F.cross_entropy`, except that a masked class with no share adds nothing, in place of NaN."""
    if target.is_floating_point():
        shares = target * (1 - options.smoothing) + options.smoothing / logits.shape[1]
        shares, log_p = shares if weight is None else shares * weight, logits.log_softmax(1)
        losses = (shares * -log_p.masked_fill((shares == 0) & (log_p == -torch.inf), 0)).sum(1)
        return (
            losses
            if reduction == "none"
            else losses.mean()
            if reduction == "mean"
            else losses.sum()
        )
    if weight is not None:
        masked = logits == -torch.inf
        weightless = (weight == 0) & masked & ~masked.all(1, keepdim=True)
        logits = logits.masked_fill(weightless, torch.finfo(logits.dtype).min / 2)
    return functional.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=options.ignore_index,
        reduction=reduction,
        label_smoothing=min(options.smoothing, 1 - 1e-15),  # At 1, a masked label gives 0 * inf.
    )


class LinearRetrievalCrossEntropy(LinearLoss):
    """`linear_retrieval_cross_entropy` as a module, which is used as `LinearFamilywiseLoss` is.

    The softmax of `module.linear(features)`, after any `softcap`, gives probabilities.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        samples: int = SAMPLES,
        generator: torch.Generator | None = None,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(
            weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        self.samples, self.generator = _checked_samples(samples), _checked_generator(generator)
        self._add_layer(in_features, num_classes, bias, device, dtype, softcap, sparse_grad)

    def _loss(self) -> FusedLoss:
        options = self._options(sampled=True, samples=_checked_samples(self.samples))
        return FusedLoss(_on_logits, options, self.reduction, self.weight, self.generator)
