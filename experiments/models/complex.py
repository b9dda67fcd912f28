"""ComplEx with reciprocal relations and the N3 penalty (Lacroix, Usunier and Obozinski, 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def both_ways(facts: Tensor, relations: int) -> Tensor:
    """Each fact, and each from its tail to its head under a relation of its own."""
    return torch.cat([facts, facts.flip(1) + torch.tensor([0, relations, 0])])


class ComplEx(nn.Module):
    """An embedding is `rank` real parts, then as many imaginary parts."""

    def __init__(self, entities: int, relations: int, rank: int) -> None:
        super().__init__()
        self.head = nn.Linear(2 * rank, entities, bias=False)  # Its weight embeds the entities.
        self.relation = nn.Embedding(2 * relations, 2 * rank)
        for weight in self.parameters():
            nn.init.normal_(weight, std=1e-3)

    def forward(self, facts: Tensor) -> tuple[Tensor, Tensor]:
        """The features from which `head` scores each fact's tail, and the mean N3 penalty."""
        # A sparse gradient is added into the output layer's, where a dense one would be a second table.
        ends = functional.embedding(facts.T[::2].flatten(), self.head.weight, sparse=True)
        factors = torch.cat([ends, self.relation(facts[:, 1])]).view(3, len(facts), 2, -1)
        source, _, relation = factors.unbind()
        (a, b), (c, d) = source.unbind(1), relation.unbind(1)
        squared_moduli = factors.square().sum(2)
        penalty = (squared_moduli * (squared_moduli + 1e-30).sqrt()).sum() / len(facts)
        return torch.cat([a * c - b * d, a * d + b * c], 1), penalty
