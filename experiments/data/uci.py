"""The UCI collection of Fernández-Delgado, Cernadas, Barro and Amorim (2014).

A set's folder has NAME.txt, which describes it, and either a training and a test file, or one file
and the folds in conxuntos_kfold.dat. In 11 sets only one of the two files is standardised, so each
file is standardised here by its own mean and deviation, as the others already are.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base.errors import DamagedDataError
from ..base.schema import Config
from .decoding import read_lines
from .fetch import fetch, pinned_hashes, unknown_name
from .scaling import standardised

_FOLDS = "conxuntos_kfold.dat"
# The one set that is not pinned by SHA-256. A sweep succeeds without it.
_OPTIONAL = {
    "miniboone/miniboone.txt": None,
    "miniboone/miniboone_R.dat": "git:ffa95ce649bcae4b5d980dff35b2ebc94b8b0b12",
    f"miniboone/{_FOLDS}": None,
}


class Samples(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


class Table(NamedTuple):
    train: Samples
    test: Samples
    classes: int
    rows: int
    has_test_file: bool


def files(name: str, config: Config) -> list[Path]:
    """The set's description, its first data file, and its test file or its folds."""
    hashes = pinned_hashes("uci") | _OPTIONAL
    if f"{name}/{name}.txt" not in hashes:
        raise unknown_name(name, {path.partition("/")[0] for path in hashes})
    split = f"{name}/{name}_test_R.dat" in hashes
    data = [f"{name}_train_R.dat", f"{name}_test_R.dat"] if split else [f"{name}_R.dat", _FOLDS]
    found = []
    for path in (f"{name}/{file}" for file in (f"{name}.txt", *data)):
        found += fetch(
            [Path(config.data_dir, "uci", path)],
            f"{config.sources.url}/{path}",
            hashes[path],
            allowed=config.download,
            optional=path in _OPTIONAL,
        )
    return found


@functools.lru_cache(1)
def read(description: Path, first: Path, second: Path) -> Table:
    has_test_file = second.name != _FOLDS
    keys = ["n_entradas", "n_clases", "n_patrons1", "n_patrons2"][: 3 + has_test_file]
    features, classes, *rows = _read_description(description, keys)
    samples = _read_samples(first, rows[0], features, classes)
    if has_test_file:
        train, test = samples, _read_samples(second, rows[1], features, classes)
    else:
        train, test = (_subset(samples, part) for part in _read_first_fold(second, rows[0]))
    return Table(train, test, classes, sum(rows), has_test_file)


def stand_in(name: str) -> Table:
    """A set that scikit-learn bundles, with every fourth row for testing."""
    from sklearn import datasets

    if name not in (known := ["iris", "wine", "breast_cancer", "digits"]):
        raise unknown_name(name, known)
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    samples, for_test = (
        Samples(standardised(features, features), labels),
        np.arange(len(labels)) % 4 == 0,
    )
    classes = int(labels.max()) + 1
    return Table(
        _subset(samples, ~for_test), _subset(samples, for_test), classes, len(labels), False
    )


def _subset(samples: Samples, rows: np.ndarray) -> Samples:
    return Samples(samples.features[rows], samples.labels[rows])


def _read_description(path: Path, keys: list[str]) -> list[int]:
    pairs = (line.partition("=") for _, line in read_lines(path))
    values = {key.strip().lower(): value.strip() for key, _, value in pairs}
    for key in keys:
        if not values.get(key, "").isdecimal() or not int(values[key]):
            raise DamagedDataError(path, f"it has no line '{key}= <positive number>'")
    return [int(values[key]) for key in keys]


def _numbers(path: Path, number: int, line: str) -> np.ndarray:
    try:
        return np.array(line.split(), float)
    except ValueError as error:
        raise DamagedDataError(path, f"line {number}: {error}") from None


def _read_samples(path: Path, rows: int, features: int, classes: int) -> Samples:
    """After a header, each line holds an index, the features and the class."""
    lines = read_lines(path)[1:]
    if len(lines) != rows:
        raise DamagedDataError(
            path, f"it has {len(lines)} rows under its header, and should have {rows}"
        )
    table = np.empty((rows, features + 2))
    for row, (number, line) in zip(table, lines, strict=True):
        if len(values := _numbers(path, number, line)) != len(row):
            raise DamagedDataError(
                path, f"line {number} has {len(values)} fields, and should have {len(row)}"
            )
        row[:] = values
    for bad, cause in (
        (~np.isfinite(table).all(1), "a number that is not finite"),
        (~np.isin(table[:, -1], range(classes)), f"a class that is not one of 0 to {classes - 1}"),
    ):
        if bad.any():
            raise DamagedDataError(path, f"line {lines[bad.argmax()][0]} has {cause}")
    return Samples(standardised(table[:, 1:-1], table[:, 1:-1]), table[:, -1].astype(np.int64))


def _read_first_fold(path: Path, rows: int) -> list[np.ndarray]:
    if len(lines := read_lines(path)) != 8:
        raise DamagedDataError(path, f"it has {len(lines)} lines, and should have 8")
    train, test = (_numbers(path, *line) for line in lines[:2])
    both = np.concatenate([train, test])
    if not np.isin(both, range(rows)).all() or len(np.unique(both)) < len(both):
        raise DamagedDataError(
            path, f"its first two lines must list distinct rows from 0 to {rows - 1}"
        )
    return [train.astype(np.int64), test.astype(np.int64)]
