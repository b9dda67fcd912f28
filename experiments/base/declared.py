"""An experiment's declared sweep: the `sweeps` key of its config."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig

from . import config
from .config import Settings


def _literal(value: Any) -> str:
    return f"'{value}'" if isinstance(value, str) else str(value)


def arguments(stage: Settings) -> list[str]:
    """A stage as Hydra's command line."""

    def listed(key: str, values: Sequence[Any]) -> str:
        return ",".join(map(str if config.is_group(key) else _literal, values))

    grid = [f"{key}={listed(key, values)}" for key, values in stage["grid"].items()]
    each = [f"+each.{key}=[{listed(key, values)}]" for key, values in stage.get("each", {}).items()]
    return [*grid, *each, f"alone={stage.get('alone', False)}"]


def runs(experiment: str, overrides: Sequence[str]) -> Iterator[tuple[str, Settings]]:
    """Each run of each stage, with the stage's name."""

    @functools.cache
    def composed(*choices: str) -> DictConfig:
        job = config.compose(experiment, [*overrides, *choices])
        job.sweeps = job.stages = None
        return job

    for name, stage in config.resolved(config.compose(experiment, overrides))["sweeps"].items():
        for point in config.points(stage["grid"]):
            job = copy.deepcopy(
                composed(*(f"{k}={v}" for k, v in point.items() if config.is_group(k)))
            )
            job.merge_with(point, {"each": {}, "alone": stage.get("alone", False)})
            for settings in config.runs_of(config.resolved(job) | {"each": stage.get("each", {})}):
                yield name, settings
