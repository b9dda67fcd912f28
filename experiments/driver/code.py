"""The code that decides a run's result.

It is the experiment's module and the modules that its config names, with all that they import from
this project or from the user's own files, and the versions of torch and of the packages that the
config leads to.
"""

import ast
import functools
import hashlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

# These start, show and record runs, or fetch data whose hash is in a run's identity.
_BYSTANDERS = (
    "trackexp",
    "experiments.driver",
    "experiments.base.app",
    "experiments.base.progress",
    "experiments.data.fetch",
)
_KERNELS = (".so", ".cpp", ".h")


class Code(NamedTuple):
    digest: str
    parts: dict[str, str]  # The hash of each module, or the version of each package.

    def changes(self, parts: dict[str, str]) -> list[str]:
        return sorted({name for name, _ in self.parts.items() ^ parts.items()})


def of(config: dict[str, Any]) -> Code:
    return _code(config["experiment"], frozenset(_dotted_names(config)))


def _dotted_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _dotted_names(item)
    elif isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*(\.\w+)+", value):
        yield value


@functools.cache
def _code(experiment: str, named: frozenset[str]) -> Code:
    parts = {"torch": metadata.version("torch")}
    seen = set()
    waiting = [(name, False) for name in (f"experiments.{experiment}", "experiments.base.training")]
    waiting += [(name, True) for name in named]
    while waiting:
        name, with_versions = entry = waiting.pop()
        package = name.partition(".")[0]
        if entry in seen or package in sys.stdlib_module_names or name.startswith(_BYSTANDERS):
            continue
        seen.add(entry)
        if package == "pyfamilywise":
            parts[package] = _package_hash(package)
        elif package == "experiments" or _is_users(package):
            for module, path in _files(name):
                parts[module], imported = _source(module, path)
                waiting += [(other, with_versions) for other in imported]
        elif with_versions and package != "torch":
            parts |= {own: metadata.version(own) for own in _distributions().get(package, [])}
    return Code(_hash(json.dumps(parts, sort_keys=True).encode()), dict(sorted(parts.items())))


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


_distributions = functools.cache(metadata.packages_distributions)


@functools.cache
def _places(package: str) -> list[Path]:
    """A top-level package's folders, or a module's file. Nothing is imported."""
    if package == "__main__" or (spec := importlib.util.find_spec(package)) is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]


def _is_users(package: str) -> bool:
    return not any({"site-packages", "dist-packages"} & {*p.parts} for p in _places(package))


def _files(name: str) -> Iterator[tuple[str, Path]]:
    """The modules along a dotted name, which may end in a function or a class."""
    package, *inner = name.split(".")
    for place in _places(package):
        for depth in range(len(inner) + 1):
            stem = place.joinpath(*inner[:depth])
            for path in (stem / "__init__.py", stem.with_suffix(".py") if depth else stem):
                if path.suffix == ".py" and path.is_file():
                    yield ".".join([package, *inner[:depth]]), path


@functools.cache
def _source(module: str, path: Path) -> tuple[str, list[str]]:
    """A file's hash, and the names that it imports, at its top or inside a function."""
    source = path.read_bytes().replace(b"\r\n", b"\n")
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    imported = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported += [f"{origin}.{alias.name}" for alias in node.names]
    return _hash(source), imported


@functools.cache
def _package_hash(package: str) -> str:
    """Of all its Python, its built kernels and, in a checkout, their sources."""
    # An editable install keeps the built files in a second folder, which __path__ lists.
    folders = [Path(folder) for folder in importlib.import_module(package).__path__]
    folders += [folder.parents[1] / "csrc" for folder in folders if folder.parent.name == "src"]
    files = {
        (path.relative_to(folder).as_posix(), _hash(path.read_bytes()))
        for folder in folders
        for path in folder.rglob("*")
        if path.suffix in (".py", *_KERNELS)
    }
    return _hash(json.dumps(sorted(files)).encode())
