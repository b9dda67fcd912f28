"""Downloads that appear only when they are whole."""

import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import pooch

from ..base.errors import MissingDataError

pooch.get_logger().setLevel("WARNING")


def fetch(
    wanted: Sequence[Path],
    url: str,
    known_hash: str | None,
    *,
    allowed: bool,
    optional: bool = False,
    unpack: Callable[..., object] | None = None,
) -> list[Path]:
    """Make sure that the `wanted` files, which share a folder, exist. `unpack` is a pooch processor."""
    if not (missing := [path for path in wanted if not path.exists()]):
        return list(wanted)
    folder = wanted[0].parent
    try:
        if not allowed:
            raise ValueError("download=false")
        folder.mkdir(parents=True, exist_ok=True)
        with (
            filelock.FileLock(folder / ".download.lock"),
            tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch,
        ):
            if missing := [path for path in missing if not path.exists()]:
                name = "archive" if unpack else wanted[0].name
                pooch.retrieve(
                    url, known_hash, name, scratch, unpack, progressbar=sys.stderr.isatty()
                )
                arrived = {path.name: path for path in Path(scratch).rglob("*")}
                for path in missing:
                    arrived[path.name].replace(path)
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError) as error:
        names = " and ".join(path.name for path in missing)
        raise MissingDataError(
            f"{names} could not be fetched from {url} ({str(error).splitlines()[0][:200]}). "
            f"Put {'it' if len(missing) == 1 else 'them'}{', unpacked,' if unpack else ''} in {folder}.",
            optional,
        ) from None
    return list(wanted)
