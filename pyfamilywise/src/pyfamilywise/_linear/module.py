"""The fused layer as an `nn.Module`."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks
from .._modules import WeightedLoss
from . import linear_familywise_loss


class _SparseLinear(nn.Embedding):
    """A linear layer's parameters, in the one kind of module whose gradients
    DistributedDataParallel expects to be sparse."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(
            linear.out_features, linear.in_features, sparse=True, _weight=linear.weight
        )
        self.register_parameter("bias", linear.bias)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight, self.bias)  # type: ignore[arg-type]


class _SparseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor) -> Tensor:
        return vector.view_as(vector)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream.to_sparse()


class LinearFamilywiseLoss(WeightedLoss):
    """`linear_familywise_loss` as a module, which holds the layer as `linear`.

    Predict with `module.linear(features).argmax(-1)`, and tie weights by assigning to
    `module.linear.weight`. With `sparse_grad=True` the bias's gradient is sparse too, so that
    `torch.optim.SparseAdam` and DistributedDataParallel can take the whole module.
    """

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
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(
            weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        _checks.check_sparse_grad(sparse_grad, label_smoothing)
        self.to(device)
        linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.linear: Any = _SparseLinear(linear) if sparse_grad else linear
        self.sparse_grad = sparse_grad

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        # The compiler has no sparse tensors.
        if self.sparse_grad and torch.compiler.is_compiling():
            return torch.compiler.disable(self._loss)(input, target)
        return self._loss(input, target)

    def _loss(self, input: Tensor, target: Tensor) -> Tensor:
        bias = self.linear.bias
        if self.sparse_grad and bias is not None:
            bias = _SparseGradient.apply(bias)
        return linear_familywise_loss(
            input,
            self.linear.weight,
            target,
            linear_bias=bias,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            sparse_grad=self.sparse_grad,
        )
