"""The public losses."""

import torch
from torch import Tensor

from . import _autograd, _checks, _spec
from ._spec import Method, Spec


def familywise_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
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

    Example:
        >>> logits = torch.tensor([[1.0, 0.8, 0.1, -1.0]], requires_grad=True)
        >>> loss = familywise_loss(logits, torch.tensor([0]))
        >>> loss.backward()
        >>> round(loss.item(), 6), logits.grad.tolist()
        (0.4, [[-0.5, 0.5, 0.0, 0.0]])
    """
    return compute(
        _spec.FAMILYWISE, input, target, ignore_index, reduction, weight, label_smoothing
    )


def sparsemax_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fenchel-Young sparsemax loss (Martins and Astudillo, 2016).

    It is `|y - z|^2 / 2 - |P(z) - z|^2 / 2`, with gradient `P(z) - y`, where P is `sparsemax`,
    which also makes the predictions. `target` holds class indices, or proportions that are
    non-negative and sum to 1. Shapes and options are those of `familywise_loss`.

    Example:
        >>> sparsemax_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(1.)
    """
    return compute(_spec.SPARSEMAX, input, target, ignore_index, reduction)


def fitzpatrick_sparsemax_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fitzpatrick sparsemax loss (Rakotomandimby, Chancelier, De Lara and Blondel, 2024).

    With `m = (y + z) / 2` it is `|y - m|^2 - |P(m) - m|^2`, with gradient `P(m) - y`. It never
    exceeds `sparsemax_loss`, takes the same arguments and also predicts with P, `sparsemax`.

    Example:
        >>> fitzpatrick_sparsemax_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(0.5000)
    """
    return compute(_spec.FITZPATRICK_SPARSEMAX, input, target, ignore_index, reduction)


def logistic_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fenchel-Young logistic loss (Blondel, Martins and Niculae, 2020).

    It is `logsumexp(z) + <y, log y> - <y, z>`, with gradient `softmax(z) - y`: cross entropy less
    the target's entropy. Predict with softmax. The arguments are those of `sparsemax_loss`.

    Example:
        >>> logistic_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(1.4902)
    """
    return compute(_spec.LOGISTIC, input, target, ignore_index, reduction)


def fitzpatrick_logistic_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fitzpatrick logistic loss (Rakotomandimby, Chancelier, De Lara and Blondel, 2024).

    It is the maximum over distributions y* of `<y* - y, z - log y*>`, with gradient `y* - y`. It
    never exceeds `logistic_loss`, takes the same arguments and also predicts with softmax.

    Example:
        >>> fitzpatrick_logistic_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(0.6562)
    """
    return compute(_spec.FITZPATRICK_LOGISTIC, input, target, ignore_index, reduction)


def compute(
    kind: int,
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Tensor | None = None,
    smoothing: float = 0.0,
    method: Method | None = None,
) -> Tensor:
    """Check the arguments, bring them to rank 2 or 3, and give the result cross entropy's form."""
    _checks.check_floats("input", input)
    _checks.check_target(target, input)
    _checks.check_options(ignore_index, reduction, smoothing)
    shape, dtype = input.shape, input.dtype
    rank = len(shape)
    if rank == 0:
        raise ValueError("input must have a dimension of classes, but has shape ()")
    classes = shape[1] if rank > 1 else shape[0]
    _checks.check_classes(classes, shape)
    rows = (shape[0],) if rank == 2 else () if rank == 1 else (shape[0], *shape[2:])

    proportions = target.is_floating_point()
    if proportions:
        _checks.check_proportions(target, input, ignore_index)
        dtype = torch.promote_types(dtype, target.dtype)
    else:
        one_label = rank == 1 and target.shape == (1,)  # Cross entropy allows this.
        target = _checks.checked_labels(target[0] if one_label else target, rows, input)
    spec = Spec(kind, _spec.compute_dtype(dtype), ignore_index, smoothing, reduction)
    if weight is not None:
        weight = _checks.checked_weight(weight, classes, input, spec.dtype)

    if rank == 1:
        input, target = input[None], target[None]
    elif rank > 3:
        input, target = input.flatten(2), target.flatten(2 if proportions else 1)
    loss = _autograd.loss(spec, input, target, weight, method)
    if reduction == "none" and rank != 2:
        loss = loss.reshape(rows)
    return loss if dtype is spec.dtype or autocasting(input) else loss.to(dtype)


def autocasting(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)
