"""Fast familywise, sparsemax and Fitzpatrick losses for PyTorch."""

from . import baselines, hf
from ._linear.cross_entropy import LinearRetrievalCrossEntropy, linear_retrieval_cross_entropy
from ._linear.familywise import LinearFamilywiseLoss, linear_familywise_loss
from ._linear.topk import linear_topk
from ._losses import (
    FamilywiseLoss,
    FitzpatrickLogisticLoss,
    FitzpatrickSparsemaxLoss,
    LogisticLoss,
    SparsemaxLoss,
    familywise_loss,
    fitzpatrick_logistic_loss,
    fitzpatrick_sparsemax_loss,
    logistic_loss,
    sparsemax_loss,
)
from ._sparsemax import sparsemax
from ._support import estimate_support_size, support_size

__all__ = [
    "FamilywiseLoss",
    "FitzpatrickLogisticLoss",
    "FitzpatrickSparsemaxLoss",
    "LinearFamilywiseLoss",
    "LinearRetrievalCrossEntropy",
    "LogisticLoss",
    "SparsemaxLoss",
    "baselines",
    "estimate_support_size",
    "familywise_loss",
    "fitzpatrick_logistic_loss",
    "fitzpatrick_sparsemax_loss",
    "hf",
    "linear_familywise_loss",
    "linear_retrieval_cross_entropy",
    "linear_topk",
    "logistic_loss",
    "sparsemax",
    "sparsemax_loss",
    "support_size",
]
