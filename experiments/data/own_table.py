"""A user's own table, as a CSV file with a header, made ready for the UCI protocol."""

import csv
import functools
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from hydra.utils import to_absolute_path

from ..base.errors import ExperimentError, MissingDataError
from .decoding import read_text
from .scaling import standardised
from .uci import Samples, Table

MOST_CATEGORIES = 1000  # Of one column. Each takes a dense column of its own.
_LEAST_ROWS = 8
_NUMBERS_PER_WORD = 5  # Different ones. A column with more holds numbers.
_MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "null"}
_WITH_POINT = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_WITH_COMMA = _WITH_POINT.replace(r"\.", ",")
_GROUPED = r"[-+]?[1-9]\d{0,2}%s\d{3}"  # Such as 1,234, whose mark may set off thousands.
# A number with a unit, a currency or grouped digits, or a date.
_DRESSED = r"[-+(]?[$€£¥]?\s?[-+]?\d[\d.,'’\s/:-]*[%$€£¥)]?"


class _Column(NamedTuple):
    values: pd.Series  # Numbers or text, with NaN where a cell is missing.
    is_text: bool


def is_named(dataset: str) -> bool:
    """No set of the collection has a dot or a slash in its name."""
    return bool(re.search(r"[./]", dataset))


def files(dataset: str, label: str | None) -> list[Path]:
    """The file, once it is known to be readable."""
    _parsed(dataset, label)
    return [Path(to_absolute_path(dataset))]


def read(dataset: str, label: str | None) -> Table:
    """The table. Says how it read each column."""
    table, description = _parsed(dataset, label)
    _say_once(description)
    return table


@functools.cache
def _say_once(text: str) -> None:
    print(text, flush=True)


def _parsed(dataset: str, label: str | None) -> tuple[Table, str]:
    if not (path := Path(to_absolute_path(dataset))).is_file():
        raise MissingDataError(f"dataset={dataset} is not a file")
    try:
        return _prepared(path, label, path.stat().st_mtime_ns, path.stat().st_size)
    except _UnclearError as error:
        raise ExperimentError(f"{dataset}: {error}") from None


class _UnclearError(Exception):
    pass


def _plain(text: str) -> str:
    """One spelling of text that looks the same."""
    if not text.isprintable():  # What is invisible goes, and so cannot steer a terminal either.
        text = "".join(c for c in text if c.isprintable() or c.isspace())
    return " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split())


def _cells(text: str) -> tuple[pd.DataFrame, str]:
    """The cells as text, by line number and column name, and what separates them."""
    filled = [line for line in re.sub(r'"[^"]*"', "x", text).split("\n") if line.strip(",;\t ")]
    if not filled:
        raise _UnclearError("it is empty")
    # The separator is in every line, which a decimal comma is not. Under a title, it is in the last.
    mark = max(
        ";\t,|",
        key=lambda mark: (min(line.count(mark) for line in filled[:50]) > 0, mark in filled[-1]),
    )
    # Unlike pandas, csv tells a short row from one with empty cells, and knows each row's line.
    reader, rows = (
        csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True, strict=True),
        {},
    )
    line = 1
    try:
        for row in reader:
            if any(cells := list(map(_plain, row))):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _UnclearError(
            f"line {line} cannot be read, perhaps for a stray quote: {error}"
        ) from None
    if len(rows) < 2:
        raise _UnclearError("it has no rows under its header")
    first, names = next(iter(rows.items()))
    del rows[first]
    used = max(index + 1 for row in rows.values() for index, cell in enumerate(row) if cell)
    if sum(map(bool, names)) < 2 <= used:
        raise _UnclearError(f"line {first} must name the columns. If it is a title, delete it")
    for line, row in rows.items():
        if any(row[len(names) :]) or any(names[len(row) :]):
            raise _UnclearError(
                f"line {line} has {len(row)} cells, but the header in line {first} has {len(names)}"
            )
    table = pd.DataFrame.from_dict(rows, "index").reindex(columns=range(len(names))).fillna("")
    for index, name in enumerate(names):
        if not name and table[index].any():
            raise _UnclearError(
                f"line {first} gives column {index + 1} no name: name it or delete it"
            )
        if name and names.count(name) > 1:
            raise _UnclearError(f"line {first} names two columns '{name}'")
    table = table.set_axis(names, axis=1).loc[:, [bool(name) for name in names]]
    if len(again := table.index[(table == table.columns).all(axis=1)]):
        raise _UnclearError(f"line {again[0]} repeats the header")
    return table, mark


def _column(cells: pd.Series, mark: str, is_label: bool = False) -> _Column:
    lowered = cells.str.casefold()
    cells = lowered[~lowered.isin(_MISSING)]
    point, comma = (cells.str.fullmatch(pattern) for pattern in (_WITH_POINT, _WITH_COMMA))
    numeric = point | comma

    def refuse(odd: pd.Series, cause: str) -> None:
        if odd.any():
            line = odd.idxmax()
            raise _UnclearError(
                f"column '{cells.name}' has '{cells[line]}' in line {line}, {cause}"
            )

    if is_label and not numeric.all():
        return _Column(cells.reindex(lowered.index), True)
    if not numeric.all():
        like = numeric | cells.str.fullmatch(_DRESSED)
        # A word such as "unknown" may fill most rows of a column of measurements.
        varied = cells[like].nunique() > _NUMBERS_PER_WORD * cells[~like].nunique()
        if like.mean() <= 0.5 and not varied:
            return _Column(cells.reindex(lowered.index), True)
        refuse(~numeric, "among numbers. Write plain numbers, and leave a missing one empty")
    if not point.all():
        refuse(~comma, "and other numbers with a decimal comma")
    # Between semicolons the decimal mark is usually a comma, and elsewhere a point.
    unusual = "." if mark == ";" else ","
    marked = cells[cells.str.contains(unusual, regex=False)]
    if (grouped := marked.str.fullmatch(_GROUPED % re.escape(unusual))).all():
        refuse(grouped, f"whose '{unusual}' may mark decimals or thousands. Save it another way")
    cells = cells.str.replace(",", ".")
    numbers = cells.astype(float)
    # As numbers, the codes 1.1 and 1.10 would be one class, and so would two long ids.
    if is_label and not ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all():
        return _Column(cells.reindex(lowered.index), True)
    refuse(~np.isfinite(numbers), "which is too large")
    return _Column(numbers.reindex(lowered.index), False)


def _label_column(names: pd.Index, label: str | None) -> str:
    wanted = _plain(label or "")
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    if wanted in names or len(alike) == 1:
        return wanted if wanted in names else alike[0]
    problem = (
        "label= must name the column of classes" if label is None else f"it has no column '{label}'"
    )
    raise _UnclearError(f"{problem}. Its first line has {', '.join(map(repr, names))}")


def _for_test(labels: np.ndarray) -> np.ndarray:
    """A quarter of the rows of each class, as a fold of the collection is. No seed changes it."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    chosen = shuffled[np.argsort(labels[shuffled], kind="stable")][3::4]
    return np.isin(np.arange(len(labels)), chosen)


def _features(name: str, column: _Column, train: np.ndarray) -> tuple[np.ndarray, str]:
    """A column's features, fitted on the training rows alone, and what was done to it."""
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    values, seen = column.values.to_frame(), column.values[train]
    missing = int(column.values.isna().sum())
    if seen.isna().all():
        return np.empty((len(values), 0)), "left out, since it has no value to train on"
    if not column.is_text:
        imputer = SimpleImputer(strategy="median", add_indicator=True).fit(values[train])
        return imputer.transform(
            values
        ), "numbers" + f", {missing} missing and filled with the median" * bool(missing)
    if column.values.dropna().is_unique:
        return np.empty((len(values), 0)), "left out, since it is text that differs in every row"
    if (count := seen.nunique()) > MOST_CATEGORIES:
        raise _UnclearError(
            f"column '{name}' has {count} different texts, and at most {MOST_CATEGORIES} can be encoded"
        )
    values = values.fillna("")
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(values[train])
    return encoder.transform(
        values
    ), f"text, one-hot with {count} values" + f" and one for its {missing} missing" * bool(missing)


@functools.lru_cache(1)
def _prepared(path: Path, label: str | None, _modified: int, _size: int) -> tuple[Table, str]:
    cells, mark = _cells(read_text(path))
    label = _label_column(cells.columns, label)
    target = _column(cells[label], mark, is_label=True).values
    unlabelled, target = target.index[target.isna()], target.dropna()
    cells = cells.loc[target.index]
    spellings = cells.pop(label)
    labels, classes = pd.factorize(target, sort=True)
    if len(labels) < _LEAST_ROWS:
        raise _UnclearError(f"it has {len(labels)} rows, and needs {_LEAST_ROWS}")
    if not 2 <= len(classes) <= len(labels) / 2:
        raise _UnclearError(
            f"column '{label}' has {len(classes)} different values in {len(labels)} rows. "
            "Classes must be at least two, with two rows each on average"
        )
    test = _for_test(labels)
    blocks = {name: _features(name, _column(cells[name], mark), ~test) for name in cells}
    if not any(block.shape[1] for block, _ in blocks.values()):
        raise _UnclearError(f"it has no column beside '{label}' to learn from")
    features = np.hstack([block for block, _ in blocks.values()])
    features = standardised(features, features[~test])
    parts = (Samples(features[rows], labels[rows].astype(np.int64)) for rows in (~test, test))
    names = [f"{name:.0f}" if isinstance(name, float) else name for name in classes[:10]]
    shown = ", ".join(f"{name}: {n}" for name, n in zip(names, np.bincount(labels), strict=False))
    lines = [
        f"Read {len(labels)} rows, of which {test.sum()} are for testing.",
        f"  {label}: {len(classes)} classes ({shown}{', ...' * (len(classes) > 10)})",
        *(f"  {name}: {how}" for name, (_, how) in blocks.items()),
    ]
    if spellings.nunique() > len(classes):
        lines[1] += f", in {spellings.nunique()} spellings"
    if len(unlabelled):
        lines[0] += f" Left out {len(unlabelled)} with no class, the first in line {unlabelled[0]}."
    return Table(next(parts), next(parts), len(classes), len(labels), False), "\n".join(lines)
