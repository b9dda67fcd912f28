import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trackexp._cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the `trackexp` command in this process."""

    def call(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["trackexp", *map(str, arguments)])
            patch.setattr(signal, "signal", lambda *_: None)
            try:
                failed = bool(main())
            except SystemExit as stop:
                failed = bool(stop.code)
        out, err = capsys.readouterr()
        return SimpleNamespace(out=out, err=err, failed=failed)

    return call


@pytest.fixture
def program(tmp_path):
    """Runs code in a new process, where `root` is `tmp_path`. Returns what it printed."""

    def call(code, *arguments):
        start = f"import os, signal, sys, trackexp; root = {str(tmp_path)!r}\n"
        command = [sys.executable, "-c", start + code, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    return call
