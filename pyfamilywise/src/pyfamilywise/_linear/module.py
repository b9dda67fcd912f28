"""What the fused losses' modules share: the layer, and predicting with it."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _checks, _private
from .._modules import WeightedLoss
from .._sharded import is_dtensor
from .arguments import check_softcap
from .logits import capped
from .loss import FusedLoss, checked_options
from .records import Options
from .topk import TopK, linear_topk, topk_through


def __getattr__(name: str) -> Any:
    """Modules that release 0.1.0 pickled name this file as the home of their class."""
    if name != "LinearFamilywiseLoss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".familywise", __package__), name)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling it does nothing but `F.linear` with its `weight` and `bias`."""
    return (
        type(module).forward is nn.Linear.forward
        and type(module).__call__ is nn.Module.__call__
        and "forward" not in module.__dict__
        and not _private.has_hooks(module)
    )


def _holds_dtensors(module: nn.Module) -> bool:
    if type(module) is nn.Linear:  # The usual case, in a tenth of the time.
        return is_dtensor(module.weight)
    return any(is_dtensor(parameter) for parameter in module.parameters())


class _SparseLinear(nn.Linear, nn.EmbeddingBag):  # type: ignore[misc]
    """An `nn.Linear` in every way. DistributedDataParallel expects sparse gradients only of the two
    kinds of embedding, hence the second base."""

    sparse = True

    def __init__(self, linear: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled the sizes under an embedding's names."""
        nn.Module.__setstate__(self, state)
        if "embedding_dim" in state:
            self.in_features, self.out_features = state["embedding_dim"], state["num_embeddings"]


class _SparseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream.to_sparse(1)


class LinearLoss(WeightedLoss):
    linear: Any
    softcap: float | None = None  # For modules that were pickled without one.

    def _add_layer(
        self,
        in_features: int,
        num_classes: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        softcap: float | None,
        sparse_grad: bool,
    ) -> None:
        _checks.check_sparse_grad(sparse_grad, self.label_smoothing)
        self.softcap, self.sparse_grad = check_softcap(softcap), sparse_grad
        self.to(device)
        linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.linear = _SparseLinear(linear) if sparse_grad else linear

    def _options(self, **own: Any) -> Options:
        options = Options(
            ignore_index=self.ignore_index,
            smoothing=self.label_smoothing,
            softcap=check_softcap(self.softcap) or 0.0,
            sparse_grad=self.sparse_grad,
            **own,
        )
        return checked_options(self.reduction, options)

    def _loss(self) -> FusedLoss:
        raise NotImplementedError

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.sparse_grad:
            sparse = self._with_sparse_gradients
            if torch.compiler.is_dynamo_compiling():
                sparse = torch.compiler.disable(sparse)  # It has no sparse tensors.
            return sparse(input, target)
        if is_plain_linear(self.linear):
            return self._loss()(input, self.linear.weight, self.linear.bias, target)
        if _holds_dtensors(self.linear):
            from .._sharded import modules

            return modules.forward(self._loss(), self.linear, input, target)
        return self._loss().through(self.linear, input, target)

    def _with_sparse_gradients(self, input: Tensor, target: Tensor) -> Tensor:
        linear = self.linear
        if _private.is_fully_sharded(linear) or _holds_dtensors(linear):
            raise ValueError(
                "sparse_grad=True cannot be used under fully_shard or with DTensors, "
                "which store and exchange only dense gradients"
            )
        if is_plain_linear(linear) and not parametrize.is_parametrized(linear):
            bias = None if linear.bias is None else _SparseGradient.apply(linear.bias)
            return self._loss()(input, linear.weight, bias, target)
        # The layer's own parameters keep their sparse gradients. Those of a wrapper are dense.
        own = {
            name: _SparseGradient.apply(parameter)
            for prefix, part in linear.named_modules()
            if isinstance(part, _SparseLinear)
            for name, parameter in part.named_parameters(prefix, recurse=False)
        }
        return self._loss().through(
            lambda rows: torch.func.functional_call(linear, own, rows), input, target
        )

    def topk(self, input: Tensor, k: int, *, exclude: Tensor | None = None) -> TopK:
        """`linear_topk` of the layer. The values are the logits after any `softcap`."""
        linear = self.linear
        if _holds_dtensors(linear):
            from .._sharded import modules

            top = modules.topk(linear, input, k, exclude)
        elif is_plain_linear(linear):
            top = linear_topk(input, linear.weight, k, linear_bias=linear.bias, exclude=exclude)
        else:
            top = topk_through(linear, input, k, exclude)
        return TopK(capped(top.values, self.softcap), top.indices)

    @torch.no_grad()
    def predict(self, input: Tensor, *, exclude: Tensor | None = None) -> Tensor:
        """Each row's best class, of shape (...)."""
        return self.topk(input, 1, exclude=exclude).indices.squeeze(-1)
