"""The readers on files made here, and downloads from a server started here."""

import bz2
import functools
import gzip
import hashlib
import http.server
import tarfile
import threading

import numpy as np
import pytest
from omegaconf import OmegaConf

from experiments.base.errors import DamagedDataError, ExperimentError, MissingDataError
from experiments.data import images, multilabel, uci
from experiments.data.fetch import fetch

UCI = {
    "toy.txt": "n_entradas= 2\nn_clases= 3\nn_patrons1= 3\nn_patrons2= 3\n",
    "train.dat": "\tf1\tf2\tclase\n1\t-1\t0\t0\n2\t0\t0\t1\n3\t1\t0\t2\n",
    "test.dat": "\tf1\tf2\tclase\n1\t100\t0.1\t0\n2\t200\t0.1\t0\n3\t300\t0.1\t1\n",
    "conxuntos_kfold.dat": "2 0\n1\n" * 4,
}
HEADER = """% A comment
@relation toy
@attribute 'it\\'s' numeric
@attribute colour {red,green,blue}
@attribute a {0,1}
@attribute b {0,1}
@data
"""
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: text + "\n \n\t\n",
    "no last newline": str.rstrip,
}
as_saved = pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)


def read_uci(folder, second="test.dat", saved=str, **changes):
    for name, text in UCI.items():
        (folder / name).write_bytes(saved(changes.get(name.partition(".")[0], text)).encode())
    return uci.read(folder / "toy.txt", folder / "train.dat", folder / second)


@as_saved
def test_uci_files_on_different_scales(tmp_path, saved):
    table = read_uci(tmp_path, saved=saved)
    assert (
        table.train.features.tolist() == table.test.features.tolist() == [[-1, 0], [0, 0], [1, 0]]
    )
    assert (table.test.labels.tolist(), table.classes) == ([0, 0, 1], 3)
    folded = read_uci(tmp_path, "conxuntos_kfold.dat", saved)
    assert (folded.train.labels.tolist(), folded.test.labels.tolist()) == ([2, 0], [1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": UCI["train.dat"][:-8]}, "train.dat is damaged: it has 2 rows"),
        ({"train": UCI["train.dat"][:-3]}, "line 4 has 3 fields"),
        ({"train": UCI["train.dat"].replace("-1", "1,5")}, "line 2: could not convert .*1,5"),
        (
            {"train": UCI["train.dat"].replace("-1", "nan")},
            "line 2 has a number that is not finite",
        ),
        ({"train": UCI["train.dat"].replace("0\t2", "0\t3")}, "line 4 has a class that is not"),
        ({"toy": ""}, "no line 'n_entradas="),
        ({"conxuntos_kfold": "0 1\n2\n"}, "it has 2 lines"),
        ({"conxuntos_kfold": "0 1\n1\n" * 4}, "distinct rows"),
    ],
)
def test_damaged_uci_files(tmp_path, change, message):
    with pytest.raises(DamagedDataError, match=message):
        read_uci(tmp_path, "conxuntos_kfold.dat", **change)


def test_a_misspelt_set_gets_the_nearest_names(planned):
    with pytest.raises(ExperimentError, match="no dataset=Irish: the nearest names are iris"):
        planned("uci", "profile=paper", "dataset=Irish")


@as_saved
@pytest.mark.parametrize(
    "rows", ["1.5,blue,1,0\n0,red,0,0\n", "{0 1.5,1 blue,2 1}\n{}\n"], ids=["dense", "sparse"]
)
def test_arff(tmp_path, saved, rows):
    (path := tmp_path / "toy.arff").write_bytes(saved(HEADER + rows).encode())
    features, labels = multilabel.read_arff(path, 2, 2)
    assert isinstance(features, np.ndarray) == ("{" not in rows)
    assert (features @ np.eye(4)).tolist() == [[1.5, 0, 0, 1], [0, 1, 0, 0]]
    assert labels.tolist() == [[True, False], [False, False]]
    coded = multilabel.read_arff(path, 2, 2, one_hot=False).features
    assert (coded @ np.eye(2)).tolist() == [[1.5, 2], [0, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,red,1,0\n", "it has 1 rows"),
        (HEADER + "1,red,1,0\n\n1,re", "line 10"),
        (HEADER + "?,red,1,0\n" * 2, "missing"),
        ("", "it is empty"),
    ],
)
def test_damaged_arff(tmp_path, text, message):
    (path := tmp_path / "toy.arff").write_text(text)
    with pytest.raises(DamagedDataError, match=message):
        multilabel.read_arff(path, 2, 2)


@as_saved
def test_libsvm_stays_sparse(tmp_path, saved):
    paths = [tmp_path / "train.svm.bz2", tmp_path / "test.svm.bz2"]
    for path, text in zip(paths, ("0,2 1:0.5\n 3:1\n", "1 99999:2\n"), strict=True):
        path.write_bytes(bz2.compress(saved(text).encode()))
    train, test = multilabel.read_libsvm(paths)
    assert (train.features.shape, train.features.nnz, test.features[0, 99999]) == (
        (2, 100_000),
        2,
        2,
    )
    assert train.labels.tolist() == [[True, False, True], [False] * 3]
    paths[1].write_bytes(paths[1].read_bytes()[:-9])
    with pytest.raises(DamagedDataError, match=r"test\.svm\.bz2"):
        multilabel.read_libsvm(paths)


def test_image_files_of_the_wrong_size(tmp_path):
    (path := tmp_path / "train.bin").write_bytes(bytes(3074))
    with pytest.raises(DamagedDataError, match="it has 3,074 bytes, and should have 153,700,000"):
        images.read_cifar100(path, path)
    with pytest.raises(DamagedDataError, match="should have 47,040,016"):
        images.read_mnist(*[path] * 4)


class Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        cut = "cut" in self.path or ("flaky" in self.path and self.server.failures.pop())
        output.write(source.read()[: 3 if cut else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and its address on this machine."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
    monkeypatch.setattr("experiments.data.fetch._failing_hosts", set())
    (folder := tmp_path / "served").mkdir()
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as server:
        server.failures = [False, True, True]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "known_hash", "arrives"),
    [
        ("file", f"sha256:{hashlib.sha256(b'hello' + bytes([10])).hexdigest()}", True),
        ("file", "git:ce013625030ba8dba906f756967f9e9ca394464a", True),
        ("file", None, True),
        ("file", "md5:" + "0" * 32, False),
        ("file", "git:" + "0" * 40, False),
        ("flaky", None, True),
        ("cut", None, False),
        ("absent", None, False),
    ],
)
def test_a_download_appears_only_when_whole(tmp_path, served, name, known_hash, arrives):
    folder, url = served
    for file in ("file", "cut", "flaky"):
        (folder / file).write_bytes(b"hello\n")
    wanted = tmp_path / "data" / name
    if arrives:
        assert (
            fetch([wanted], f"{url}/{name}", known_hash, allowed=True)[0].read_bytes() == b"hello\n"
        )
    else:
        with pytest.raises(
            MissingDataError, match=f"{name}: the download failed.* from {url}.*{wanted.parent}"
        ):
            fetch([wanted], f"{url}/{name}", known_hash, allowed=True)
    assert {path.name for path in wanted.parent.iterdir()} - {".download.lock"} == (
        {name} if arrives else set()
    )


def test_archives_are_unpacked_into_place(tmp_path, served):
    folder, url = served
    (folder / "labels.gz").write_bytes(gzip.compress(b"mnist"))
    with tarfile.open(folder / "cifar.tar.gz", "w:gz") as archive:
        for name in ("train.bin", "test.bin"):
            (folder / name).write_text(name)
            archive.add(folder / name, f"cifar-100-binary/{name}")

    def config(**sources):
        return OmegaConf.create(
            {"data_dir": str(tmp_path / "data"), "download": True, "sources": sources}
        )

    files = images.mnist_files(config(url=url, hashes={"labels": None}))
    files += images.cifar100_files(config(url=f"{url}/cifar.tar.gz", hash=None))
    assert [path.read_text() for path in files] == ["mnist", "train.bin", "test.bin"]
