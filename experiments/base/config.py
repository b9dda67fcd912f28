"""Composing configs, and turning a job's config into its runs'."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .errors import ExperimentError

CONFIGS = Path(__file__).parents[2] / "configs"
Settings = dict[str, Any]  # One run's resolved config.


def _by_profile(values: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    if _root_.profile not in values:
        raise ValueError(
            f"{_root_.experiment} has no profile={_root_.profile}: choose from {', '.join(values)}"
        )
    return values[_root_.profile]


OmegaConf.register_new_resolver("by_profile", _by_profile)
OmegaConf.register_new_resolver("devices", lambda: ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
OmegaConf.register_new_resolver("range", lambda count: list(range(count)))


def compose(experiment: str, overrides: Sequence[str] = ()) -> DictConfig:
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return hydra.compose(experiment, list(overrides))


def is_group(key: str) -> bool:
    return (CONFIGS / key).is_dir()


def points(grid: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def resolved(config: DictConfig) -> Settings:
    try:
        return cast(Settings, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise ExperimentError(str(error).splitlines()[0].split("interpolation: ")[-1]) from None


def _loss_settings(name: str) -> Settings:
    known = sorted(path.stem for path in (CONFIGS / "loss").glob("*.yaml"))
    if name not in known:
        raise ExperimentError(f"there is no loss={name}: choose from {', '.join(known)}")
    return resolved(cast(DictConfig, OmegaConf.load(CONFIGS / "loss" / f"{name}.yaml")))


def runs_of(job: Settings) -> list[Settings]:
    """A job's runs: one for each point of its `each`, which spares them Hydra's cost per job."""
    if unknown := job["each"].keys() - (job.keys() & {"loss", "seed"}):
        raise ExperimentError(f"`each` takes only loss and seed, not {', '.join(unknown)}")
    losses = {name: _loss_settings(name) for name in job["each"].get("loss", [])}
    return [job | point | losses.get(point.get("loss"), {}) for point in points(job["each"])]
