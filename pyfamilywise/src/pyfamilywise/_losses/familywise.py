"""The familywise loss."""

import torch
from torch import Tensor

from .. import _checks, _formulas
from .._modules import WeightedLoss
from .._spec import COUNT, Loss, Spec, Summary
from .compute import compute


def familywise_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
) -> Tensor:
    """The familywise loss, a drop-in for `torch.nn.functional.cross_entropy`.

    For logits z and class y the loss is `1 + tau - z[y]`, where the threshold tau solves
    `sum(max(z - tau, 0)) = 1`. Its gradient spreads 1 evenly over the logits above tau, and takes 1
    from class y. Each option does what it does in cross entropy, with `z - 1 - tau` in place of the
    log-probabilities. Predict with `argmax`: the softmax of these logits is not a probability.

    From Duchi, Khosravi and Ruan (2018), as studied in "Gradient-as-retrieval: classification
    beyond cross entropy".

    Args:
        input: Logits of shape (K), (N, K) or (N, K, d1, ...). `-inf` masks a class.
        target: Class indices of shape (), (N) or (N, d1, ...), or probabilities shaped as `input`.
        weight: A weight for each class, of shape (K).
        ignore_index: The class index of rows that give no loss and no gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target that is spread evenly over the classes.
        temperature: A number T from 1e-30 to 1e30. The loss is `T * familywise_loss(input / T)`:
            the margin is T in place of 1, and the gradient keeps its scale.

    Example:
        >>> logits = torch.tensor([[1.0, 0.8, 0.1, -1.0]], requires_grad=True)
        >>> loss = familywise_loss(logits, torch.tensor([0]))
        >>> loss.backward()
        >>> round(loss.item(), 6), logits.grad.tolist()
        (0.4, [[-0.5, 0.5, 0.0, 0.0]])
    """
    return compute(
        Familywise.name,
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        smoothing=label_smoothing,
        temperature=temperature,
    )


class FamilywiseLoss(WeightedLoss):
    """`familywise_loss` as a module: a drop-in for `nn.CrossEntropyLoss`."""

    temperature = 1.0  # For modules that were pickled without one.

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        temperature: float = 1.0,
    ) -> None:
        super().__init__(
            weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        self.temperature = _checks.check_temperature(temperature)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return familywise_loss(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            temperature=self.temperature,
        )


class Familywise(Loss):
    name = "familywise"
    uniform = True

    def value(
        self, spec: Spec, logits: Tensor, target: Tensor, row: Summary
    ) -> tuple[Tensor, Tensor]:
        return row.share * (spec.temperature + row.tau) + row.gap, row.tau

    def prediction(
        self, spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
    ) -> Tensor:
        even = _formulas.in_support(logits, state) / state[COUNT].unsqueeze(1).nan_to_num(1.0)
        # The derivative is 0, but autograd must find a path to the logits to say so.
        return torch.where(logits.new_ones((), dtype=torch.bool), even, logits)

    def slope(self, spec: Spec, logits: Tensor, target: Tensor, state: Tensor) -> Tensor:
        x, inside = _formulas.centred(logits, state), _formulas.in_support(logits, state)
        return spec.temperature + _formulas.threshold(x, inside, spec.mass)
