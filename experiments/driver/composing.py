"""From overrides to each run's settings, checked against the experiment's types."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

import hydra.version
import pydantic
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Glob
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..base import schema
from ..base.errors import ExperimentError
from . import overrides

CONFIGS = Path(__file__).parents[2] / "configs"
DECLARATION = ("sweeps", "stages", "plan", "results")  # The keys that speak of all runs together.
_UNSET = "(unset)"
Settings = dict[str, Any]  # One run's resolved config.


def _as_node(value: Any) -> Any:
    """`--resolve` stores what a resolver returns, and cannot store a plain list."""
    return OmegaConf.create(value) if isinstance(value, list | dict) else value


def _by_profile(values: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    if _root_.profile not in values:
        raise ValueError(
            f"{_root_.experiment} has no profile={_root_.profile}: choose from {', '.join(values)}"
        )
    return _as_node(values[_root_.profile])


def _by(key: str, values: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    """The value for another key's value, or for `other`. With neither, the key is left out."""
    return _as_node(values.get(_root_[key], values.get("other", _UNSET)))


OmegaConf.register_new_resolver("by_profile", _by_profile)
OmegaConf.register_new_resolver("by", _by)
OmegaConf.register_new_resolver("range", lambda count: _as_node(list(range(count))))
OmegaConf.register_new_resolver("keys", lambda mapping: _as_node(list(mapping)))


def names() -> list[str]:
    """The experiments, in the order of their `plan.position`: each has a module and a config."""
    modules = Path(__file__).parents[1]
    found = [path.stem for path in CONFIGS.glob("*.yaml") if (modules / f"{path.stem}.py").exists()]
    return sorted(found, key=lambda name: (written(name).plan.position, name))


def written(experiment: str) -> DictConfig:
    """An experiment's config as its file has it, without its groups."""
    files = (OmegaConf.load(CONFIGS / f"{name}.yaml") for name in ("base", experiment))
    return cast(DictConfig, OmegaConf.merge(*files))


def module(experiment: str) -> ModuleType:
    return importlib.import_module(f"experiments.{experiment}")


@functools.cache
def _types(experiment: str) -> type[schema.Config]:
    """The experiment's `Config`. Without one, the keys in its config may hold anything."""
    if hasattr(module(experiment), "Config"):
        return module(experiment).Config
    keys = {*Composer(experiment).composed([])} - {*DECLARATION, "each", "hydra"}
    base = schema.Trained if "stepper" in keys else schema.Config
    fields: dict[Any, Any] = dict.fromkeys(keys - base.model_fields.keys(), (schema.Tree, ...))
    return pydantic.create_model("Config", __base__=base, **fields)


def typed(settings: Settings) -> schema.Config:
    try:
        return _types(settings["experiment"]).model_validate(settings)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "extra_forbidden":
            raise ExperimentError(f"{settings['experiment']} does not read the key {key}") from None
        given = "" if error["type"] == "missing" else f"={error['input']!r}"
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise ExperimentError(f"{key}{given} is refused: {cause}") from None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise ExperimentError(str(error).splitlines()[0].split("interpolation: ")[-1]) from None
    except HydraException as error:
        message = str(error).partition("Config search path")[0].partition("To append to your")[0]
        raise ExperimentError(message.strip()) from None


def resolved(node: Any) -> Any:
    def pruned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: pruned(item) for key, item in value.items() if item != _UNSET}

    with _explained():
        return pruned(OmegaConf.to_container(node, resolve=True, throw_on_missing=True))


class Job(NamedTuple):
    """What a launcher starts: one run, or one for each point of its `each`."""

    overrides: list[str]
    runs: list[Settings]


class Composer:
    """Composes one experiment's config, as Hydra's command line does."""

    def __init__(self, experiment: str, name: str | None = None, folder: str | None = None) -> None:
        hydra.version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(CONFIGS))
        if folder is not None:
            if not Path(folder).is_dir():
                raise ExperimentError(f"--config-dir {folder} is not a folder")
            search_path.prepend("command-line", f"file://{Path(folder).absolute()}")
        self.experiment, self._name = experiment, name or experiment
        self.loader = ConfigLoaderImpl(search_path)
        self._groups = set(self.loader.list_groups(""))
        self._unresolved = functools.cache(self._compose_once)
        self._settings = functools.cache(self._resolve_once)

    def composed(self, given: Sequence[str]) -> DictConfig:
        """The whole config, with Hydra's own node."""
        with _explained():
            return self.loader.load_configuration(self._name, list(given), RunMode.RUN)

    def _compose_once(self, *given: str) -> Any:
        composed = self.composed(given)
        resolved(composed.sweeps)  # Refuses a profile that the experiment does not have.
        config: Any = OmegaConf.to_container(composed)
        return {key: config[key] for key in config if key not in (*DECLARATION, "hydra")}

    def _resolve_once(self, *given: str) -> Settings:
        # Composing takes a tenth of a second, so the runs that differ in plain values share it.
        values = {}
        for own in map(overrides.parsed, given):
            name, value = own.key_or_group, own.value()
            plain = name.isidentifier() and name not in self._groups and not own.is_delete()
            if plain and not isinstance(value, dict):
                values[name] = value
        config = self._unresolved(*(own for own in given if overrides.key(own) not in values))
        settings = resolved(OmegaConf.create(config | values))
        return settings | {
            key: str(Path(str(settings[key])).expanduser().absolute())
            for key in ("runs_dir", "data_dir")
        }

    def jobs(self, given: Sequence[str]) -> list[Job]:
        """A job for each point of the overrides. Any run that could not work refuses them all."""
        given = [self.in_full(own) for own in given]
        self._check_keys(given)
        jobs = []
        for point in overrides.points(own for own in given if overrides.root(own) != "hydra"):
            each = [self.in_full(own) for own in overrides.of_grid(self._settings(*point)["each"])]
            self._check_keys(each)
            if twice := {*map(overrides.key, each)} & {*map(overrides.key, point)}:
                raise ExperimentError(f"{twice.pop()} is set both by itself and under each")
            jobs.append(Job(point, [self._run([*point, *more]) for more in overrides.points(each)]))
        return jobs

    def in_full(self, override: str) -> str:
        """`lr`, `hyper_lr` and `optimizer.NAME` are short for options of the stepper.

        A `glob` is short for the entries of a group that it matches.
        """
        keys, name = _types(self.experiment).model_fields, overrides.key(override)
        if isinstance(glob := overrides.parsed(override).value(), Glob):
            if not (entries := glob.filter(self.loader.get_group_options(name))):
                raise ExperimentError(f"{override} matches no file in configs/{name}/")
            return f"{name}={','.join(entries)}"
        short = name in ("lr", "hyper_lr") or name.startswith("optimizer.")
        if (
            short
            and "stepper" in keys
            and name not in keys
            and override.lstrip("+").startswith(name)
        ):
            return overrides.standard(f"stepper.{override.lstrip('+').removeprefix('optimizer.')}")
        return override

    def _check_keys(self, given: Sequence[str]) -> None:
        types = _types(self.experiment)
        known = [key for key in types.model_fields if key != "experiment"]
        for name in map(overrides.root, given):
            if name not in (*known, *DECLARATION, *self._groups - {"loss", "optimizer"}, "each"):
                about = f"{types.__doc__} " if types.__doc__ else ""
                raise ExperimentError(
                    f"{self.experiment} does not read the key {name}. {about}Its keys are {', '.join(known)}."
                )

    def _run(self, given: list[str]) -> Settings:
        settings = {key: x for key, x in self._settings(*given).items() if key != "each"}
        if settings["experiment"] != self.experiment:
            raise ExperimentError(f"{self._name}.yaml must say `experiment: {self.experiment}`")
        values = dict(
            overrides.flat({overrides.key(o): overrides.parsed(o).value() for o in given})
        )
        for group in ("loss", "optimizer"):  # Or a copied file's runs would bear the other's name.
            if isinstance(entry := values.get(group), str) and settings.get(group) != entry:
                raise ExperimentError(
                    f"{group}/{entry}.yaml must start with `# @package _global_`"
                    f" and say `{group}: {entry}`"
                )
        for unread, reason in typed(settings).unread().items():
            for name, value in values.items():
                if f"{name}.".startswith(f"{unread}.") and value is not None:
                    raise ExperimentError(f"this run would not read {name}: {reason}")
        return settings
