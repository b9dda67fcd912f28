"""A file for each loss: its function, its module, its traits and its formulas."""

from .familywise import FamilywiseLoss, familywise_loss
from .fitzpatrick_logistic import FitzpatrickLogisticLoss, fitzpatrick_logistic_loss
from .fitzpatrick_sparsemax import FitzpatrickSparsemaxLoss, fitzpatrick_sparsemax_loss
from .logistic import LogisticLoss, logistic_loss
from .sparsemax import SparsemaxLoss, sparsemax_loss

__all__ = [
    "FamilywiseLoss",
    "FitzpatrickLogisticLoss",
    "FitzpatrickSparsemaxLoss",
    "LogisticLoss",
    "SparsemaxLoss",
    "familywise_loss",
    "fitzpatrick_logistic_loss",
    "fitzpatrick_sparsemax_loss",
    "logistic_loss",
    "sparsemax_loss",
]
