"""What a sweep asks of Slurm, and which of its runs an earlier command left in the queue."""

import json
import secrets
from pathlib import Path

import submitit
from omegaconf import DictConfig, open_dict

from ..base import drafts

_IN_QUEUE = {"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "RESIZING"}


def is_used(launcher: DictConfig) -> bool:
    return launcher._target_.endswith("SlurmLauncher")


def request(launcher: DictConfig, alone: bool, gpu: bool) -> None:
    """Ask for a whole node for timed runs, and for a GPU where one is needed and none is named."""
    with open_dict(launcher):
        if alone:
            launcher.additional_parameters.exclusive = True
        named = [launcher.gpus_per_node, launcher.gpus_per_task, launcher.gres]
        if gpu and not any([*named, *("gpu" in key for key in launcher.additional_parameters)]):
            launcher.gpus_per_node = 1


def _registry(runs_dir: str) -> Path:
    return Path(runs_dir, "sweeps", "slurm")


def register(launcher: DictConfig, runs_dir: str, keys: list[list[str]]) -> None:
    """Note the runs of each job of an array that is about to be submitted."""
    name = secrets.token_hex(6)
    folder = Path(launcher.submitit_folder.partition("%j")[0], name).absolute()
    launcher.submitit_folder = str(folder / "%j")
    with drafts.replacing(_registry(runs_dir) / f"{name}.json") as file:
        file.write(json.dumps({"folder": str(folder), "keys": keys}).encode())


def queued(runs_dir: str) -> dict[str, str]:
    """The id of the job for each run that is waiting or running, by the run's key."""
    jobs = []
    for path in _registry(runs_dir).glob("*.json"):
        array = json.loads(path.read_text())
        for submitted in Path(array["folder"]).glob("*/*_submitted.pkl"):
            job_id = submitted.parent.name
            job: submitit.Job = submitit.SlurmJob(Path(array["folder"], "%j"), job_id)
            if not job.paths.result_pickle.exists():
                jobs.append((job, array["keys"][int(job_id.partition("_")[2] or 0)]))
    if jobs:
        jobs[0][0].get_info()  # One call to sacct, which answers for them all.
    return {key: job.job_id for job, keys in jobs if job.state in _IN_QUEUE for key in keys}
