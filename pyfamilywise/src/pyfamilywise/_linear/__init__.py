"""The output layer and the familywise loss, fused."""

import torch
from torch import Tensor

from .. import _checks, _formulas, _losses, _private
from .._spec import Spec, compute_dtype
from .autograd import RowLosses

_MOST_CLASSES = 2**31 - 1  # Supports are listed in int32.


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
    sparse_grad: bool = False,
) -> Tensor:
    """`familywise_loss(F.linear(input, linear_weight, linear_bias), target)`, without the logits.

    It keeps only the logits that may lie in the support, and forms the gradients from those
    classes' rows of the weight. Rows with a large support switch to dense products, a tile at a
    time. The result is that of float32 products of the given inputs (float64 for float64). On a
    GPU, autocast first rounds the inputs, as it does for `F.linear`.

    Args:
        input: Features of shape (..., D).
        linear_weight: The layer's weight, of shape (K, D).
        target: Class indices of shape (...). Probabilities (..., K) are as large as the logits,
            so with them the layer is not fused.
        linear_bias: The layer's bias, of shape (K).
        weight, ignore_index, reduction, label_smoothing: As in `familywise_loss`.
        sparse_grad: Whether the gradient of `linear_weight` is sparse, as in `nn.Embedding`.

    Example:
        >>> features, table = torch.eye(2), torch.tensor([[1.0, 0.0], [0.5, 2.0], [-1.0, 0.0]])
        >>> linear_familywise_loss(features, table, torch.tensor([0, 1]), reduction="none")
        tensor([0.2500, 0.0000])
    """
    _check_layer(input, linear_weight, linear_bias)
    _checks.check_target(target, input)
    _checks.check_options(ignore_index, reduction, label_smoothing)
    proportions = target.is_floating_point()
    _checks.check_sparse_grad(sparse_grad, label_smoothing, proportions)
    rows, classes = tuple(input.shape[:-1]), linear_weight.shape[0]
    features = input.reshape(-1, input.shape[-1])

    if proportions:
        logits = torch.nn.functional.linear(input, linear_weight, linear_bias)
        _checks.check_proportions(target, logits, ignore_index)
        flat = logits.reshape(-1, classes), target.reshape(-1, classes)
        loss = _losses.familywise_loss(
            *flat,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        return loss.reshape(rows) if reduction == "none" else loss

    labels = _checks.checked_labels(target, rows, input).reshape(-1)
    dtype = compute_dtype(torch.promote_types(input.dtype, linear_weight.dtype))
    spec = Spec("familywise", dtype, ignore_index, label_smoothing, reduction, 1.0)
    if weight is not None:
        weight = _checks.checked_weight(weight, classes, input, dtype)
    autocast = _checks.autocasting(input)
    if autocast and input.is_cuda and dtype is torch.float32 and not sparse_grad:
        half = torch.get_autocast_dtype("cuda")
        features, linear_weight = features.to(half), linear_weight.to(half)

    if not torch.compiler.is_compiling() and _private.is_transformed():
        raise RuntimeError(
            "under torch.func, use familywise_loss(F.linear(...)), which is not fused"
        )
    apply = RowLosses.apply
    if sparse_grad and torch.compiler.is_compiling():  # The compiler has no sparse tensors.
        apply = torch.compiler.disable(apply)
    losses = apply(features, linear_weight, linear_bias, labels, weight, sparse_grad, tuple(spec))
    loss = (
        losses.reshape(rows)
        if reduction == "none"
        else _formulas.reduce(spec, losses, labels, weight)[0]
    )
    return loss if autocast else loss.to(input.dtype)


def _check_layer(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> None:
    _checks.check_floats("input", input)
    _checks.check_floats("linear_weight", linear_weight)
    _checks.check_device("linear_weight", linear_weight, input)
    if (
        linear_weight.ndim != 2
        or input.shape[-1:] != linear_weight.shape[1:]
        or not input.shape[-1]
    ):
        raise ValueError(
            "input (..., D) and linear_weight (K, D) must share a D above 0, but have shapes "
            f"{tuple(input.shape)} and {tuple(linear_weight.shape)}"
        )
    _checks.check_classes(linear_weight.shape[0], linear_weight.shape, _MOST_CLASSES)
    if bias is not None:
        _checks.check_per_class("linear_bias", bias, linear_weight.shape[0], input)
    if input.dtype != linear_weight.dtype and not _checks.autocasting(input):
        raise TypeError(f"input is {input.dtype}, but linear_weight is {linear_weight.dtype}")
