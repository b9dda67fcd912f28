"""Checkpoints that appear whole or not at all, and that run no code when loaded."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from . import drafts
from .errors import DamagedDataError

_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    with drafts.replacing(path) as file:
        torch.save(state | {"format_version": _VERSION}, file)


def load(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums.
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{member} fails its checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(state, dict) or state.get("format_version") != _VERSION:
            raise ValueError(f"it is not a checkpoint of format {_VERSION}")
    except Exception as error:  # Damage surfaces as nearly any kind of exception.
        cause = (str(error) or repr(error)).splitlines()[0]
        raise DamagedDataError(
            path, f"{cause}. Restore it, or start afresh with force=true."
        ) from None
    return state
