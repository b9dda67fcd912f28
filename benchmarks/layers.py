"""Output layers to measure: Gaussian ones, and ones saved from real training."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyfamilywise import linear_retrieval_cross_entropy

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
MOST_SAMPLES = 256  # The costliest value that the race tries.
CATALOGUE, LANGUAGE = (1024, 64, 40_000), (1024, 768, 50_257)


class Case(NamedTuple):
    features: Tensor
    weight: Tensor
    labels: Tensor

    @property
    def name(self) -> str:
        return " x ".join(map(str, (len(self.features), *self.weight.shape[::-1])))

    def leaves(self) -> list[Tensor]:
        return [self.features.detach().requires_grad_(), self.weight.detach().requires_grad_()]

    def step(self, loss: Loss) -> Callable[[], object]:
        """A call that computes the loss, and fresh gradients of the features and the weight."""
        features, weight = self.leaves()
        return lambda: torch.autograd.grad(loss(features, weight, self.labels), [features, weight])

    def scaled(self, factor: float) -> "Case":
        return self._replace(features=self.features * factor)

    def with_support(self, size: float) -> "Case":
        """Scaled so that a row's support has about that many classes."""
        ordered = (self.features[:16] @ self.weight.T).sort(descending=True).values
        size = max(1, round(size))
        if size >= len(self.weight):
            return self.scaled(1e-8)
        mass = (ordered[:, :size] - ordered[:, size - 1 : size + 1].mean(1, keepdim=True)).sum(1)
        return self.scaled(1 / float(mass.mean()))


def gaussian(rows: int, features: int, classes: int, **like: object) -> Case:
    """Its logits have a standard deviation of 1. `like` gives a dtype or a device."""
    randn = functools.partial(torch.randn, **like)  # type: ignore[call-overload]
    weight = randn(classes, features).div_(features**0.5)
    return Case(randn(rows, features), weight, torch.randint(classes, (rows,)).to(weight.device))


def unfused(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(features, weight), labels)


def from_training(epochs: int = 6) -> Iterator[tuple[str, Case]]:
    """ComplEx on WN18RR with the race's recipe, at the start, in the middle and at the end."""
    from experiments.data import catalogues
    from experiments.models.complex import ComplEx, both_ways

    folder = Path(os.environ.get("DATA_DIR", "data"), "catalogues", "wn18rr")
    paths = [folder / f"{part}.txt" for part in ("train", "valid", "test")]
    if not all(path.is_file() for path in paths):
        raise SystemExit(f"this suite needs WN18RR in {folder}: run `make data`")
    graph = catalogues.read_graph(paths, [86_835, 3034, 3134], 40_943, 11)
    facts, model = both_ways(graph.train, graph.relations), ComplEx(graph.entities, 11, 32)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, fused=True)
    order = torch.cat([torch.randperm(len(facts)) for _ in range(epochs)])
    batches = order.unfold(0, 1024, 1024)
    saved = {0: "start", len(batches) // 2: "middle", len(batches) - 1: "end"}
    for step, rows in enumerate(batches):
        (features, penalty), weight = model(facts[rows]), model.head.weight
        if step in saved:
            yield saved[step], Case(features.detach(), weight.detach().clone(), facts[rows, 2])
        loss = linear_retrieval_cross_entropy(
            features, weight, facts[rows, 2], samples=MOST_SAMPLES
        )
        (loss + 0.1 * penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
