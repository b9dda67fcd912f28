"""Hydra's overrides as text, and the one place where a grid is expanded."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from ..base.errors import ExperimentError

# The options of a loss or an optimizer are set without "+", whether or not its file lists them.
_OPEN = ("criterion.", "stepper.", "schedule.", "averager.", "each.")


@functools.cache
def parsed(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise ExperimentError(f"{override} is not of the form key=value: {cause}") from None


def key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def root(override: str) -> str:
    """The top-level key or the group, such as `criterion` or `hydra`."""
    return re.split(r"[./@]", key(override))[0]


def literal(value: Any) -> str:
    """A value as Hydra's command line spells it."""
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if re.fullmatch(r"(?ai)(?!(true|false|null|inf|nan)$)[a-z_][\w-]*", value):
        return value
    return QuotedString(value, Quote.single).with_quotes()


def standard(override: str) -> str:
    """The one spelling of an override."""
    name, equals, value = key(override), *override.partition("=")[1:]
    if not equals or override.startswith("~") or root(override) == "hydra":
        return parsed(override).input_line or override
    if (path := value.strip("'\"")).startswith("~/"):  # Not every shell expands it after "=".
        value = literal(str(Path(path).expanduser()))
    if not value.isascii() and not set(value) & set("'\",[]{}"):  # Hydra reads it only in quotes.
        value = literal(value)
    prefix = "++" if f"{name}.".startswith(_OPEN) else ""
    if not prefix and "." in name:
        prefix = override[: len(override) - len(override.lstrip("+"))]
    return parsed(f"{prefix}{name}={value}").input_line or override


def flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of a nested config, by their dotted keys."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def of_grid(grid: Mapping[str, Any]) -> list[str]:
    """An override for each key, which sweeps over its values."""
    grid = dict(flat(grid))
    for name, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ExperimentError(
                f"the values of {name} to sweep over must be a list, not {values}"
            )
    return [standard(f"{name}={','.join(map(literal, values))}") for name, values in grid.items()]


def points(overrides: Iterable[str]) -> list[list[str]]:
    """Each combination of the swept values. Of two overrides of one key, the later stands."""
    choices = []
    for override in {key(override): override for override in overrides}.values():
        own = parsed(override)
        if not own.is_sweep_override():
            choices.append([override])
        elif own.is_discrete_sweep() and root(override) != "hydra":
            if not (values := dict.fromkeys(own.sweep_string_iterator())):
                raise ExperimentError(f"{override} has no values to sweep over")
            choices.append([f"{own.get_key_element()}={value}" for value in values])
        else:
            raise ExperimentError(f"{override} cannot be swept: list values of an experiment's key")
    return [list(point) for point in itertools.product(*choices)]
