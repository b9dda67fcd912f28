"""Config values that no run could use, refused before one starts."""

from collections.abc import Callable
from typing import Any

from .config import Settings
from .errors import ExperimentError


def _count(value: Any) -> bool:
    return type(value) is int and value > 0


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(test, value))


_COUNTS = """epochs steps batch_size hidden width stem_stride context rows classes repeats decades
sigma_classes test_every tests_per_epoch held_out_windows search_iterations final_iterations"""
_RULES: list[tuple[str, Callable[[Any], bool], str]] = [
    (_COUNTS, _count, "a whole number above 0"),
    ("threads max_steps", lambda x: x is None or _count(x), "null or a whole number above 0"),
    ("seed padding", lambda x: type(x) is int and x >= 0, "a whole number from 0"),
    ("lr sigma tolerance", _positive, "a number above 0"),
    (
        "validation_share test_share held_out_share",
        lambda x: _positive(x) and x < 1,
        "between 0 and 1",
    ),
    ("iterations", _list_of(_count), "a list of whole numbers above 0, such as [100,300]"),
    ("strengths", _list_of(_positive), "a list of numbers above 0"),
    ("force download last_tanh compile", lambda x: type(x) is bool, "true or false"),
    ("precision", lambda x: x in ("auto", "float32", "bfloat16"), "auto, float32 or bfloat16"),
]


def check(settings: Settings) -> None:
    for keys, test, wanted in _RULES:
        for key in keys.split():
            if key in settings and not test(settings[key]):
                raise ExperimentError(f"{key} must be {wanted}, not {settings[key]!r}")
