"""Downloads that appear only when they are whole."""

import difflib
import functools
import hashlib
import sys
import tarfile
import tempfile
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import pooch

from ..base.errors import ExperimentError, MissingDataError

pooch.get_logger().setLevel("WARNING")
_RETRIES = 2
_PATIENCE = 120  # Seconds without a byte. The host of CIFAR-100 is slow.
# Until one answers again it gets no retries, whose pauses would add up over hundreds of files.
_failing_hosts: set[str] = set()


def fetch(
    wanted: Sequence[Path],
    url: str,
    known_hash: str | None,
    *,
    allowed: bool,
    optional: bool = False,
    unpack: Callable[..., object] | None = None,
) -> list[Path]:
    """Make sure that the `wanted` files, which share a folder, exist.

    `known_hash` is one that pooch checks, or "git:" and a blob's. `unpack` is a pooch processor.
    """
    if not (missing := [path for path in wanted if not path.exists()]):
        return list(wanted)
    folder = wanted[0].parent

    def failure(cause: str) -> MissingDataError:
        files = " and ".join(path.name for path in missing)
        advice = f"Get it from {url}{', unpack it,' if unpack else ''} and put it in {folder}."
        return MissingDataError(f"{files}: {cause}. {advice}", optional)

    if not allowed:
        raise failure("not found")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            filelock.FileLock(folder / ".download.lock"),
            tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch,
        ):
            if missing := [path for path in missing if not path.exists()]:
                name = "archive" if unpack else wanted[0].name
                blob = known_hash[4:] if known_hash and known_hash.startswith("git:") else None
                _download(url, None if blob else known_hash, Path(scratch, name), unpack)
                if blob:
                    _check_git_blob(Path(scratch, name), blob)
                arrived = {path.name: path for path in Path(scratch).rglob("*")}
                for path in missing:
                    arrived[path.name].replace(path)
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError) as error:
        raise failure(f"the download failed ({' '.join(str(error).split())[:200]})") from None
    return list(wanted)


def _download(url: str, known_hash: str | None, path: Path, unpack: Any) -> None:
    registry, urls = {path.name: known_hash}, {path.name: url}
    host = urllib.parse.urlsplit(url).netloc
    retries = 0 if host in _failing_hosts else _RETRIES
    source = pooch.Pooch(path.parent, "", registry, urls, retry_if_failed=retries)
    _failing_hosts.add(host)
    source.fetch(path.name, unpack, pooch.HTTPDownloader(sys.stderr.isatty(), timeout=_PATIENCE))
    _failing_hosts.remove(host)


@functools.cache
def pinned_hashes(collection: str) -> dict[str, str]:
    """The hash of each file of a collection, by its path there."""
    lines = Path(__file__).with_name(f"{collection}.sha256").read_text().splitlines()
    return {path: f"sha256:{digest}" for digest, path in map(str.split, lines)}


def unknown_name(name: str, known: Iterable[str]) -> ExperimentError:
    by_lower_case = {other.lower(): other for other in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, cutoff=0.3)
    hint = (
        f": the nearest names are {', '.join(map(by_lower_case.__getitem__, nearest))}"
        if nearest
        else ""
    )
    return ExperimentError(f"there is no dataset={name}{hint}")


def _check_git_blob(path: Path, digest: str) -> None:
    data = path.read_bytes()
    if hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() != digest:
        raise ValueError(f"its git blob hash is not {digest}")
