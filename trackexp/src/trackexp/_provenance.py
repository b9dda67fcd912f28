"""What a run records about where it ran. No environment variable is among it."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any


def describe() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {
        "git": _git(),
        "python": platform.python_version(),
        "packages": _packages(),
        "hardware": hardware(),
        "threads": torch.get_num_threads() if torch else None,
    }


def hardware() -> dict[str, Any]:
    """The processor, its cores, the memory, and the GPU if torch has begun to use one."""
    torch = sys.modules.get("torch")
    return {
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "gpu": torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


@functools.cache
def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info.read_text() if info.exists() else ""))
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # In a virtual machine the name is often too vague to tell generations apart.
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


@functools.cache
def _packages() -> dict[str, str]:
    headers = (package.metadata for package in metadata.distributions())
    return dict(sorted((h["Name"], h["Version"]) for h in headers if h and "Name" in h))


def _git() -> dict[str, Any] | None:
    if shutil.which("git") is None:
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    lines = subprocess.run(command, capture_output=True, check=False).stdout.splitlines()
    if not lines:
        return None
    return {
        "commit": lines[0].split()[-1].decode(),
        "dirty": any(not line.startswith(b"#") for line in lines),
    }
