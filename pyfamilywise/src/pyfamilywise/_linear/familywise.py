"""The output layer and the familywise loss, fused. It retrieves each row's support."""

import torch
from torch import Tensor

from .. import _checks
from .._losses.familywise import familywise_loss
from .arguments import check_softcap
from .loss import FusedLoss, checked_options
from .module import LinearLoss
from .records import Options


def linear_familywise_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`familywise_loss(F.linear(input, linear_weight, linear_bias), target)`, without the logits.

    It keeps only the logits that may lie in the support, and forms the gradients from those
    classes' rows of the weight. The result is that of float32 products of the given inputs (float64
    for float64). On a GPU, autocast and torch's TF32 setting round the factors, as they do for
    `F.linear`.

    Args:
        input: Features of shape (..., D).
        linear_weight: The layer's weight, of shape (K, D).
        target: Class indices of shape (...), or several for each row, of shape (..., L) and padded
            with `ignore_index`. A row's labels share 1 equally. Probabilities (..., K) are as large
            as the logits, so with them the layer is not fused.
        linear_bias: The layer's bias, of shape (K). `-inf` masks a class.
        weight, ignore_index, reduction, label_smoothing, temperature: As in `familywise_loss`.
        softcap: A number c that turns each logit z into `c * tanh(z / c)`, after the bias. With
            label smoothing as well, the layer is not fused.
        sparse_grad: Whether the gradient of `linear_weight` is sparse, as in `nn.Embedding`.

    Example:
        >>> features, table = torch.eye(2), torch.tensor([[1.0, 0.0], [0.5, 2.0], [-1.0, 0.0]])
        >>> linear_familywise_loss(features, table, torch.tensor([0, 1]), reduction="none")
        tensor([0.2500, 0.0000])
    """
    options = Options(
        ignore_index=ignore_index,
        smoothing=label_smoothing,
        softcap=check_softcap(softcap) or 0.0,
        sparse_grad=sparse_grad,
        temperature=_checks.check_temperature(temperature),
    )
    loss = FusedLoss(_on_logits, checked_options(reduction, options), reduction, weight)
    return loss(input, linear_weight, linear_bias, target)


def _on_logits(
    options: Options, logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    return familywise_loss(
        logits,
        target,
        weight,
        ignore_index=options.ignore_index,
        reduction=reduction,
        label_smoothing=options.smoothing,
        temperature=options.temperature,
    )


class LinearFamilywiseLoss(LinearLoss):
    """`linear_familywise_loss` as a module, which holds the layer as `linear`.

    Predict with `predict` or `topk`, and tie weights by assigning to `module.linear.weight`. With
    `sparse_grad=True` the bias's gradient is sparse too, so that `torch.optim.SparseAdam` and
    DistributedDataParallel can take the whole module. If `linear` is wrapped or has hooks, the
    module calls it, and is then not fused.
    """

    temperature = 1.0  # For modules that were pickled without one.

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        temperature: float = 1.0,
        softcap: float | None = None,
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(
            weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        self.temperature = _checks.check_temperature(temperature)
        self._add_layer(in_features, num_classes, bias, device, dtype, softcap, sparse_grad)

    def _loss(self) -> FusedLoss:
        options = self._options(temperature=_checks.check_temperature(self.temperature))
        return FusedLoss(_on_logits, options, self.reduction, self.weight)
