"""Our race on large catalogues: SASRec on Amazon Beauty, and ComplEx on WN18RR."""

import collections
import math
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import trackexp

from .base import app, criterion, race, training
from .data import catalogues
from .models.complex import ComplEx, both_ways
from .models.sasrec import SASRec, places

OWN_PROCESS = True
_ROWS_AT_ONCE = 1024  # In evaluation.
_OWN_KEYS = {
    "beauty": ("width", "blocks", "length", "dropout", "validation_users"),
    "wn18rr": ("rank", "n3_weight"),
}


class Config(race.Config):
    task: Literal["beauty", "wn18rr"]
    epochs: PositiveInt
    batch_size: PositiveInt
    validations: PositiveInt
    width: PositiveInt
    blocks: PositiveInt
    length: PositiveInt
    dropout: Annotated[float, Field(ge=0, lt=1)]
    validation_users: PositiveInt
    rank: PositiveInt
    n3_weight: NonNegativeFloat

    def unread(self) -> dict[str, str]:
        others = {key: task for task, keys in _OWN_KEYS.items() for key in keys}
        return super().unread() | {
            key: f"it belongs to task={task}" for key, task in others.items() if task != self.task
        }


def files(config: Config) -> list[Path]:
    return [] if config.stand_in else catalogues.files(config, config.task)


def _schedule(config: Config, rows: int) -> tuple[Tensor, set[int]]:
    """The batches, and the steps to validate after, which are closest where scores rise fastest."""
    steps, count = math.ceil(config.epochs * rows / config.batch_size), config.validations
    batches = race.batches(rows, config.batch_size, steps, config.seed).to(config.device)
    return batches, {round(steps * (i / count) ** 1.5) for i in range(1, count + 1)}


def _padded(lists: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return pad_sequence([*lists], batch_first=True, padding_value=-1)


def beauty(config: Config, run: trackexp.Run) -> None:
    """Predict each user's next item. The last is the test, and the one before it the validation."""
    data = catalogues.histories(config)
    events, lengths = data.events.to(config.device), data.lengths.to(config.device)
    starts = lengths.cumsum(0) - lengths
    model = SASRec(data.items, config.length, config.width, config.blocks, config.dropout)
    model.to(config.device)
    layer_loss = race.autocast(config)(criterion.on_features(config))

    def history(users: Tensor, left_out: int, most: int) -> tuple[Tensor, Tensor]:
        """Where the users' latest events are, without their last few, and how many each has."""
        known = lengths[users] - left_out
        counts = known.clamp(max=most)
        return (starts[users] + known - counts).repeat_interleave(counts) + places(counts), counts

    def loss_of(users: Tensor) -> Tensor:
        inputs, counts = history(users, 3, config.length)
        return layer_loss(model(events[inputs], counts), model.head, events[inputs + 1])

    def last_features(users: Tensor, left_out: int) -> Tensor:
        inputs, counts = history(users, left_out, config.length)
        return model(events[inputs], counts)[counts.cumsum(0) - 1]

    @torch.no_grad()
    def ranks(users: Tensor, from_end: int) -> Tensor:
        found = []
        for part in users.split(_ROWS_AT_ONCE):
            features = torch.cat([last_features(few, from_end) for few in part.split(256)])
            seen, counts = history(part, from_end, len(events))
            exclude = _padded(events[seen].split(counts.tolist()))
            target = events[starts[part] + lengths[part] - from_end]
            found.append(race.ranks(features, model.head, target, 10, exclude))
        return torch.cat(found)

    def ndcg(ranks: Tensor) -> float:
        return float((1 / (ranks + 1).log2()).mean())

    everyone = torch.randperm(len(lengths), generator=training.generator(0)).to(config.device)
    some = everyone[: config.validation_users]
    batches, checks = _schedule(config, len(lengths))
    race.train(config, run, model, batches, loss_of, lambda: ndcg(ranks(some, 2)), checks)
    test = ranks(everyone, 1)
    hits = {"test_top1": race.share(test, 1), "test_top10": race.share(test, 10)}
    run.log({"test_score": ndcg(test), **hits}, len(batches))


def wn18rr(config: Config, run: trackexp.Run) -> None:
    """Predict each fact's tail from its head, and its head from its tail."""
    data = catalogues.graph(config)
    train, validation, test = (both_ways(p, data.relations).to(config.device) for p in data[:3])
    model = ComplEx(data.entities, data.relations, config.rank).to(config.device)
    layer_loss = race.autocast(config)(criterion.on_features(config))
    answers = collections.defaultdict(set)
    for source, relation, answer in torch.cat([train, validation, test]).tolist():
        answers[source, relation].add(answer)

    def loss_of(rows: Tensor) -> Tensor:
        features, penalty = model(train[rows])
        return layer_loss(features, model.head, train[rows, 2]) + config.n3_weight * penalty

    def filtered(facts: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Batches of facts, each with its other known answers. Alike counts need little padding."""
        others = [facts.new_tensor([*answers[s, r] - {a}]) for s, r, a in facts.tolist()]
        parts = torch.tensor([*map(len, others)]).argsort().split(_ROWS_AT_ONCE)
        return [(facts[part], _padded([others[i] for i in part.tolist()])) for part in parts]

    @torch.no_grad()
    def ranks(parts: list[tuple[Tensor, Tensor]], k: int) -> Tensor:
        return torch.cat(
            [race.ranks(model(f)[0], model.head, f[:, 2], k, others) for f, others in parts]
        )

    held_out, (batches, checks) = filtered(validation), _schedule(config, len(train))
    race.train(
        config, run, model, batches, loss_of, lambda: race.share(ranks(held_out, 1), 1), checks
    )
    found = ranks(filtered(test), 100)
    hits = {"test_top1": race.share(found, 1), "test_top10": race.share(found, 10)}
    mrr = float((1 / found).mean())
    run.log({"test_score": hits["test_top1"], **hits, "test_mrr": mrr}, len(batches))


def run(config: Config, run: trackexp.Run) -> None:
    (beauty if config.task == "beauty" else wn18rr)(config, run)


if __name__ == "__main__":
    app.main("catalogues")
