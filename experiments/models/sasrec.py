"""SASRec (Kang and McAuley, 2018), on histories that are laid end to end without padding."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def places(lengths: Tensor) -> Tensor:
    """0, 1, ..., n - 1 for each length n, end to end."""
    firsts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    return torch.arange(len(firsts), device=lengths.device) - firsts


class _Block(nn.Module):
    """Attention with one head, and two dense layers. As published, only queries are normalised."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.before_attention, self.before_dense = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.output, self.inner, self.outer = (
            nn.Linear(width, width) for _ in range(6)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, later: Tensor, earlier: Tensor) -> Tensor:
        """Row `later[i]` attends to row `earlier[i]`."""
        normed = self.before_attention(x)
        queries = self.query(normed) * x.shape[1] ** -0.5
        scores = (queries.index_select(0, later) * self.key(x).index_select(0, earlier)).sum(1)
        zeros = scores.new_zeros(len(x))
        largest = zeros.scatter_reduce(0, later, scores.detach(), "amax", include_self=False)
        weights = (scores - largest.index_select(0, later)).exp()
        values = self.dropout(weights)[:, None] * self.value(x).index_select(0, earlier)
        mixed = torch.zeros_like(x).index_add(0, later, values)
        x = self.before_dense(
            normed + self.output(mixed / zeros.index_add(0, later, weights)[:, None])
        )
        return x + self.dropout(self.outer(self.dropout(self.inner(x)).relu()))


class SASRec(nn.Module):
    def __init__(self, items: int, length: int, width: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self.head = nn.Linear(width, items, bias=False)  # Its weight also embeds the inputs.
        self.position = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(blocks))
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        """A row of features for each of `items`, from it and those before it in its history."""
        place = places(lengths)
        later = torch.repeat_interleave(place + 1)
        earlier = later - places(place + 1)
        # A sparse gradient is added into the output layer's, where a dense one would be a second table.
        x = functional.embedding(items, self.head.weight, sparse=True)
        x = self.dropout(x * x.shape[1] ** 0.5 + self.position(place))
        for block in self.blocks:
            x = block(x, later, earlier)
        return self.norm(x)
