"""trackexp's writing and reading, and the time to import pyfamilywise."""

import itertools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import trackexp

from .measure import Result, median_ms

_METRICS = {"loss": 0.3141592653, "accuracy": 0.9182736, "step_size": 1.25e-3}
_IMPORT = "import time, torch; t = time.perf_counter(); import pyfamilywise; print(time.perf_counter() - t)"


def overheads() -> Iterator[Result]:
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as scratch:
        steps = itertools.count()
        with trackexp.init("log", root=scratch) as run, SummaryWriter(scratch) as board:

            def to_board() -> None:
                step = next(steps)
                for name, value in _METRICS.items():
                    board.add_scalar(name, value, step)

            ms = median_ms({"ours": lambda: run.log(_METRICS, next(steps)), "board": to_board}, 51)
        yield Result("run.log", "three numbers", "TensorBoard", "ms", ms["ours"], ms["board"], 2)
        yield Result("run.log", "three numbers", "the limit", "ms", ms["ours"], 0.02, 1)

        for runs, rows, limit in ((1, 1_000_000, 3000), (1200, 10, 2000)):
            root = Path(scratch, str(runs))
            for seed in range(runs):
                with trackexp.init("read", {"seed": seed}, root) as run:
                    for _ in range(rows):
                        run.log(_METRICS)
            ms = median_ms({"ours": lambda root=root: trackexp.read_metrics(root)}, 3)  # type: ignore[misc]
            yield Result(
                "read_metrics",
                f"{runs} runs of {rows} rows",
                "the limit",
                "ms",
                ms["ours"],
                limit,
                1,
            )

    # With -E the first import always stores the bytecode, as an install does.
    command = [sys.executable, "-E", "-c", _IMPORT]
    seconds = [float(subprocess.check_output(command)) for _ in range(4)][1:]
    yield Result(
        "import pyfamilywise",
        "after torch",
        "the limit",
        "ms",
        1e3 * statistics.median(seconds),
        50,
        1,
    )
