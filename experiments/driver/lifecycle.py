"""A run from start to end: its identity, and whether to skip, resume or make it."""

import functools
import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import filelock
import torch

import trackexp

from ..base import training
from ..base.errors import ExperimentError
from . import code, composing, released, turns
from .composing import Settings

# How and where a run is made, which changes none of its numbers.
NOT_IDENTITY = {"runs_dir", "data_dir", "download", "force", "reuse", "sources", "alone"}
_DEFAULT_THREADS = torch.get_num_threads()


@functools.cache
def _file_hash(path: Path, _size: int, _modified: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def device_of(settings: Settings) -> torch.device:
    return torch.device(settings.get("device", "cpu"))


def require_device(settings: Settings) -> None:
    device = device_of(settings)
    try:
        backend = torch.get_device_module(device.type)
        count = backend.device_count() if backend.is_available() else 0
    except RuntimeError:
        count = 0
    if (device.index or 0) >= count:
        kind = "CUDA GPU" if device.type == "cuda" else f"{device.type} device"
        raise ExperimentError(
            f"device={device} needs a {kind} that this machine lacks: torch finds {count or 'none'}."
            " Use device=cpu, or a smaller profile."
        )


def code_of(record: trackexp.Record) -> str:
    return record.meta["notes"].get("code", released.CODE)


class Planned:
    """A run that may or may not have been made. Making this fetches its data."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.config = settings, composing.typed(settings)
        self._module = composing.module(self.config.experiment)
        files = self._module.files(self.config)
        hashes = [_file_hash(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        self.identity = {key: x for key, x in settings.items() if key not in NOT_IDENTITY}
        if "device" in settings:  # Which of a machine's GPUs it ran on makes no other run.
            self.identity["device"] = device_of(settings).type
        self.identity["data_hash"] = hashlib.sha256(b"".join(hashes)).hexdigest()[:16]
        self.code = code.of(self.identity)

    @property
    def key(self) -> str:
        """A name for this config and data."""
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:16]

    def _stored(self) -> list[trackexp.Record]:
        """The runs of this config and data, by any code, the newest first."""
        name, root, threads = self.config.experiment, self.config.runs_dir, self.config.threads
        former = released.config_of(self.identity)
        try:
            found = trackexp.find(name, self.identity, root)
            earlier = trackexp.find(name, former, root) if former else []
        except trackexp.FormatError as error:
            raise ExperimentError(
                f"{error}. Move that run's folder away to make it again."
            ) from None
        earlier = [r for r in earlier if threads in (None, r.meta["attempts"][-1]["threads"])]
        return [*earlier, *found][::-1]

    def _objection(self, record: trackexp.Record) -> str:
        """Why a stored run cannot stand for this one, if it cannot."""
        notes = record.meta["notes"]
        if self.config.alone and notes.get("shared"):
            return "shared the machine, so its clock cannot be reported"
        if self.config.reuse or code_of(record) == self.code.digest:
            return ""
        changed = self.code.changes(notes["code_parts"]) if "code_parts" in notes else []
        which = f"{', '.join(changed)} changed" if changed else code_of(record)
        return f"was made by other code ({which}); reuse=true would accept it"

    def finished(self) -> trackexp.Record | None:
        """The newest finished run that can stand for this one. One by this code comes first."""
        usable = [r for r in self._stored() if r.status == "finished" and not self._objection(r)]
        return min(usable, key=lambda run: code_of(run) != self.code.digest, default=None)

    def why_again(self) -> str:
        """What is wrong with the newest stored run that has logged something, if anything is."""
        begun = (run for run in self._stored() if run.status == "finished" or run.rows())
        return next(map(self._objection, begun), "")

    def make(self, command: Sequence[str] = (), crowded: bool = False) -> tuple[Path, bool]:
        """The run's folder, and whether it was made now. If `crowded`, it takes one thread."""
        config = self.config
        require_device(self.settings)
        # Another command may be making the same run. Then it has finished once we have the lock.
        with filelock.FileLock(Path(config.runs_dir, "sweeps", "locks", f"{self.key}.lock")):
            if not config.force and (record := self.finished()):
                return record.path, False
            with turns.machine(config.alone, config.stand_in) as had_company:
                most = 1 if crowded else min(_DEFAULT_THREADS, turns.cores())
                torch.set_num_threads(config.threads or most)
                training.begin(config.seed, str(device_of(self.settings)))
                cut = self._cut()
                with trackexp.init(
                    config.experiment,
                    cut.config if cut else self.identity,
                    config.runs_dir,
                    resume=cut is not None,
                    command=list(command or sys.orig_argv),
                ) as run:
                    makers = [*(code_of(cut).split("+") if cut else []), self.code.digest]
                    was_shared = crowded or bool(cut and cut.meta["notes"].get("shared"))
                    # Until it ends, nothing shows that a run had no company.
                    run.note(
                        code="+".join(dict.fromkeys(makers)),
                        code_parts=self.code.parts,
                        shared=was_shared or not config.alone,
                    )
                    self._module.run(config, run)
                    if not config.alone and not (was_shared or had_company()):
                        run.note(shared=False)
        return run.path, True

    def _cut(self) -> trackexp.Record | None:
        """The unfinished run to continue, if there is one."""
        if self.config.force or not getattr(self._module, "RESUMES", False):
            return None
        newest = next((run for run in self._stored() if run.status in ("killed", "failed")), None)
        return newest if newest and not self._objection(newest) else None
