"""Run benchmark suites, print each ratio beside its target, and write a CSV file for each suite."""

import argparse
import csv
import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import torch

import trackexp

from . import familywise, linear, linear_memory, other_losses, overheads, trainer
from .measure import Result

SUITES: dict[str, Callable[[], Iterator[Result]]] = {
    "familywise": familywise.targets,
    "shapes": familywise.shapes,
    "other_losses": other_losses.sparsemax_and_fitzpatrick,
    "pure_pytorch": other_losses.pure_pytorch,
    "linear": linear.targets,
    "linear_shapes": linear.other_shapes,
    "linear_real": linear.real_activations,
    "linear_avx2": linear.with_avx2_alone,
    "linear_memory": linear_memory.targets,
    "real_model": familywise.real_model,
    "overheads": overheads.overheads,
    "trainer": trainer.fine_tuning,
    "gpu": lambda: chain(
        familywise.on_gpu(),
        linear.on_gpu(),
        linear_memory.on_gpu(),
        other_losses.pure_pytorch("cuda"),
    ),
}


def _line(result: Result) -> str:
    verdict = "met" if result.ratio >= result.target else "MISSED"
    target = "" if math.isnan(result.target) else f"target {result.target:.2f}: {verdict}"
    return (
        f"{result.function:26} {result.case:42} {result.ours:9.3f} {result.unit} "
        f"{result.ratio:7.2f} x {result.peer:30} {target}"
    )


def _cell(value: str | float) -> str:
    return value if isinstance(value, str) else "" if math.isnan(value) else f"{value:.4g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all but gpu)")
    parser.add_argument("--output", type=Path, default=Path("results/bench"))
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()}")
    if "gpu" in args.suites and not torch.cuda.is_available():
        parser.error("the gpu suite needs a CUDA GPU, and torch finds none")
    torch.set_num_threads(2)
    args.output.mkdir(parents=True, exist_ok=True)

    for suite in args.suites or [name for name in SUITES if name != "gpu"]:
        torch.manual_seed(0)
        rows = []
        for result in SUITES[suite]():
            print(_line(result), flush=True)
            rows.append(result._asdict() | {"ratio": result.ratio})
        machine = trackexp.hardware()
        origin = {
            "hardware": machine["gpu"] if suite == "gpu" else machine["cpu"],
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
        }
        with (args.output / f"{suite}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, [*rows[0], *origin], lineterminator="\n")
            writer.writeheader()
            writer.writerows(
                {key: _cell(value) for key, value in row.items()} | origin for row in rows
            )


if __name__ == "__main__":
    main()
