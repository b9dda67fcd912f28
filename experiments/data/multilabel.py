"""Multi-label data sets: Mulan's in ARFF, and LIBSVM's."""

import bz2
import functools
import io
from pathlib import Path
from typing import Any, NamedTuple

import arff
import numpy as np
from scipy import sparse
from sklearn import datasets
from sklearn.preprocessing import MultiLabelBinarizer

from ..base.errors import DamagedDataError
from ..base.schema import Config
from .decoding import read_lines
from .fetch import fetch, pinned_hashes, unknown_name


class Samples(NamedTuple):
    features: Any  # An array, or a CSR matrix where the file is sparse.
    labels: np.ndarray  # Boolean, (rows, labels).

    def subset(self, rows: np.ndarray) -> "Samples":
        return Samples(self.features[rows], self.labels[rows])


def files(name: str, config: Config) -> list[Path]:
    known: Any = ("dense", "sparse") if config.stand_in else config.sources.datasets
    if name not in known:
        raise unknown_name(name, known)
    if config.stand_in:
        return []
    found = []
    for remote in known[name].files:
        path = f"{name}/{Path(remote).name}"
        optional = not remote.endswith(".arff")
        found += fetch(
            [Path(config.data_dir, "multilabel", path)],
            f"{config.sources.libsvm_url if optional else config.sources.mulan_url}/{remote}",
            pinned_hashes("multilabel").get(path),
            allowed=config.download,
            optional=optional,
        )
    return found


def read(name: str, config: Config, one_hot: bool = True) -> list[Samples]:
    """The training and test samples, or all samples where the set has no split."""
    if config.stand_in:
        shape = {"n_features": 30, "n_classes": 6, "sparse": name == "sparse"}
        features, labels = datasets.make_multilabel_classification(200, **shape, random_state=0)
        return [Samples(features, labels.astype(bool))]
    paths, entry = files(name, config), config.sources.datasets[name]
    if paths[0].suffix != ".arff":
        return read_libsvm(paths)
    return [
        read_arff(path, entry.labels, rows, one_hot)
        for path, rows in zip(paths, entry.rows, strict=True)
    ]


@functools.lru_cache(2)
def read_arff(path: Path, labels: int, rows: int, one_hot: bool = True) -> Samples:
    """The labels are the last attributes.

    A nominal feature becomes its value's place in the header's list, or, with `one_hot` and more
    than two values, a feature for each.
    """
    if not (numbered := read_lines(path)):
        raise DamagedDataError(path, "it is empty")
    is_sparse = any(line.startswith("{") for _, line in numbered)
    try:
        layout = arff.COO if is_sparse else arff.DENSE
        content = arff.load((line for _, line in numbered), encode_nominal=True, return_type=layout)
    except arff.ArffException as error:
        error.line = numbered[min(error.line, len(numbered)) - 1][0]
        raise DamagedDataError(path, str(error)[:200]) from None
    kinds = [kind for _, kind in content["attributes"]]
    if len(kinds) <= labels or any(sorted(kind) != ["0", "1"] for kind in kinds[-labels:]):
        raise DamagedDataError(
            path, f"its last {labels} attributes must be labels, of type {{0,1}}"
        )
    if "STRING" in kinds:
        raise DamagedDataError(path, "it has an attribute of type string, which is no feature")
    found = sum(line.startswith("{") for _, line in numbered) if is_sparse else len(content["data"])
    if found != rows:
        raise DamagedDataError(path, f"it has {found} rows, and should have {rows}")

    if is_sparse:
        values, *places = content["data"]
        table = sparse.csc_array((np.array(values, float), places), (rows, len(kinds)))
    else:
        table = sparse.csc_array(np.array(content["data"], float))
    if not np.isfinite(table.data).all():
        raise DamagedDataError(path, "it has a value that is missing or not finite")
    present = table[:, -labels:].toarray() == [kind.index("1") for kind in kinds[-labels:]]
    several = [
        i
        for i, kind in enumerate(kinds[:-labels])
        if one_hot and isinstance(kind, list) and len(kind) > 2
    ]
    blocks = [table[:, np.setdiff1d(range(len(kinds) - labels), several)]]
    blocks += [sparse.csc_array(table[:, [i]].toarray() == range(len(kinds[i]))) for i in several]
    features = sparse.hstack(blocks, "csr")
    return Samples(features if is_sparse else features.toarray(), present)


def read_libsvm(paths: list[Path]) -> list[Samples]:
    parts = []
    for path in paths:
        try:
            with bz2.open(path, "rt", encoding="utf-8-sig") as file:
                content = io.BytesIO(file.read().encode())
            # Read as 0-based: if the files count from 1, that only adds an empty column.
            parts.append(datasets.load_svmlight_file(content, multilabel=True, zero_based=True))
        except (ValueError, OSError, EOFError) as error:
            raise DamagedDataError(path, error) from None
        if not any(parts[-1][1]) or not np.isfinite(parts[-1][0].data).all():
            raise DamagedDataError(path, "it has no labelled row, or a value that is not finite")
    width = max(features.shape[1] for features, _ in parts)
    binarizer = MultiLabelBinarizer().fit(row for _, labels in parts for row in labels)
    dense = parts[0][0].nnz > parts[0][0].shape[0] * width / 2
    samples = []
    for features, labels in parts:
        features.resize(features.shape[0], width)
        samples.append(
            Samples(features.toarray() if dense else features, binarizer.transform(labels) > 0)
        )
    return samples
