"""The classes and functions that a config names."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hydra.utils import instantiate

from .errors import ExperimentError


def locate(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ExperimentError(f"{name} cannot be imported: {error}") from None


def options(node: Mapping[str, Any]) -> dict[str, Any]:
    """A node without Hydra's own keys, such as `_target_`."""
    return {key: value for key, value in node.items() if not key.startswith("_")}


def check_options(key: str, name: str, given: Iterable[str], supplied: int = 0) -> None:
    """Refuse an option that `name` does not take after the `supplied` arguments that we pass."""
    parameters = list(inspect.signature(locate(name)).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters[supplied:]]
    for option in given:
        if option not in known:
            raise ExperimentError(
                f"{key}.{option} is not an option of {name}, which takes {', '.join(known) or 'none'}"
            )


def partial(key: str, node: Mapping[str, Any]) -> Callable[..., Any]:
    """A node's `_target_` with its options. A value that it refuses is reported by its key."""
    target = instantiate(node, _partial_=True, _convert_="all")

    def call(*arguments: Any, **more: Any) -> Any:
        try:
            return target(*arguments, **more)
        except (ValueError, TypeError) as error:
            raise ExperimentError(f"{key}: {error}") from None

    return call
