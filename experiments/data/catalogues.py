"""Amazon Beauty's histories and WN18RR's facts, with generated stand-ins for both."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pooch
import torch
from torch import Tensor

from ..base.errors import DamagedDataError
from ..base.schema import Config
from .decoding import read_lines
from .fetch import fetch

_LEAST_EVENTS = 4  # An input and a target to train on, and one event each to validate and to test.


class Histories(NamedTuple):
    events: Tensor  # The items, from 0: user after user, and each user's in time order.
    lengths: Tensor  # How many events each user has.
    items: int


class Graph(NamedTuple):
    train: Tensor  # Rows of head, relation and tail, each from 0.
    validation: Tensor
    test: Tensor
    entities: int
    relations: int


def files(config: Config, name: str) -> list[Path]:
    source = config.sources[name]
    wanted = [Path(config.data_dir, "catalogues", name, file) for file in source.lines]
    unpack = pooch.Untar() if len(wanted) > 1 else None
    return fetch(wanted, source.url, source.hash, allowed=config.download, unpack=unpack)


def histories(config: Config) -> Histories:
    if config.stand_in:
        return generated_histories()
    (path,), source = files(config, "beauty"), config.sources.beauty
    return read_histories(path, source.lines[path.name], source.distinct_items)


def graph(config: Config) -> Graph:
    if config.stand_in:
        return generated_graph()
    source = config.sources.wn18rr
    lines = [*source.lines.values()]
    return read_graph(files(config, "wn18rr"), lines, source.entities, source.relations)


def _rows(path: Path, form: str, count: int) -> list[tuple[int, list[str]]]:
    """The words of each line, with its number. `form` names them, and `count` lines must be there."""
    rows = [(number, line.lower().split()) for number, line in read_lines(path)]
    for number, words in rows:
        if len(words) != len(form.split()):
            raise DamagedDataError(
                path, f"line {number} is not `{form}`, with spaces or tabs between"
            )
    _require(path, "lines", len(rows), count)
    return rows


def _require(path: Path, things: str, found: int, expected: int) -> None:
    if found != expected:
        raise DamagedDataError(path, f"it has {found:,} {things}, and should have {expected:,}")


def read_histories(path: Path, lines: int, items: int) -> Histories:
    rows = _rows(path, "user item", lines)
    for number, words in rows:
        if not all(word.isdecimal() and len(word) < 19 for word in words):
            raise DamagedDataError(path, f"line {number} needs two whole numbers")
    lengths: dict[int, int] = {}
    for user, own in itertools.groupby(rows, lambda row: int(row[1][0])):
        numbers = [number for number, _ in own]
        if user in lengths or len(numbers) < _LEAST_EVENTS:
            raise DamagedDataError(
                path,
                f"line {numbers[0]}: user {user} needs {_LEAST_EVENTS} or more events, all together",
            )
        lengths[user] = len(numbers)
    names, events = torch.tensor([int(item) for _, (_, item) in rows]).unique(return_inverse=True)
    _require(path, "items", len(names), items)
    return Histories(events, torch.tensor([*lengths.values()]), items)


def read_graph(paths: Sequence[Path], lines: Sequence[int], entities: int, relations: int) -> Graph:
    """From the files of training, validation and test facts."""
    entity: dict[str, int] = {}
    relation: dict[str, int] = {}
    parts = []
    for path, count in zip(paths, lines, strict=True):
        facts = [
            (
                entity.setdefault(head, len(entity)),
                relation.setdefault(link, len(relation)),
                entity.setdefault(tail, len(entity)),
            )
            for _, (head, link, tail) in _rows(path, "head relation tail", count)
        ]
        _require(path, "distinct facts", len(set(facts)), count)
        parts.append(torch.tensor(facts))
    _require(paths[0].parent, "relations", len(relation), relations)
    _require(paths[0].parent, "entities (whose leading zeros count)", len(entity), entities)
    return Graph(parts[0], parts[1], parts[2], entities, relations)


def generated_histories(users: int = 600, items: int = 400) -> Histories:
    """Each user walks along the items in short strides, so the next item can be learned."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(5, 13, (users,), generator=generator)
    strides = torch.randint(1, 4, (int(lengths.sum()),), generator=generator)
    return Histories(strides.cumsum(0) % items, lengths, items)


def generated_graph(entities: int = 400, relations: int = 2) -> Graph:
    """Each relation links the entities within groups of five, so a missing fact can be learned."""
    generator, facts = torch.Generator().manual_seed(0), []
    for relation in range(relations):
        for group in torch.randperm(entities, generator=generator).view(-1, 5).tolist():
            facts += [(head, relation, tail) for head, tail in itertools.permutations(group, 2)]
    shuffled, held = torch.tensor(facts)[torch.randperm(len(facts), generator=generator)], 150
    return Graph(
        shuffled[2 * held :], shuffled[:held], shuffled[held : 2 * held], entities, relations
    )
