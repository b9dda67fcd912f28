"""The `trackexp` command."""

import argparse
import json
import signal
import sys
from typing import Any

from ._format import FormatError
from ._records import records
from ._tables import metrics_of, read_metrics, read_runs


def _printable(value: Any) -> Any:
    return repr(value) if isinstance(value, str) and not value.isprintable() else value


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if formula else value


def _ls(args: argparse.Namespace) -> None:
    runs = read_runs(args.root)
    if runs.empty:
        print(f"No runs in {args.root}")
        return
    # A key that never differs says nothing about which run is which.
    telling = [c for c in runs.columns[3:] if len(runs) == 1 or len(set(map(str, runs[c]))) > 1]
    shown = runs[[*runs.columns[:3], *telling]].map(_printable).rename(columns=_printable)
    print(shown.to_string(index=False, na_rep="", max_colwidth=60))


def _show(args: argparse.Namespace) -> None:
    found = [run for run in records(args.root) if args.run_id in run.run_id]
    if len(found) != 1:
        sys.exit(f"trackexp: {len(found)} runs in {args.root} match {args.run_id!r}")
    print(
        json.dumps(
            {"run_id": found[0].run_id, **found[0].meta, "status": found[0].status}, indent=2
        )
    )
    metrics = metrics_of(found).drop(columns="run_id").rename(columns=_printable)
    print("No metrics" if metrics.empty else metrics.to_string(index=False, max_rows=20))


def _export(args: argparse.Namespace) -> None:
    table = read_metrics(args.root)
    table = read_runs(args.root).merge(table, "left", "run_id", suffixes=(".config", ""))
    table["step"] = table["step"].astype("Int64")
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].map(_as_text)
    table.rename(columns=_as_text).to_csv(args.output or sys.stdout, index=False)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    parser = argparse.ArgumentParser(prog="trackexp", description="Look at stored runs.")
    commands = parser.add_subparsers(required=True)
    ls = commands.add_parser("ls", help="list the runs, with the config keys in which they differ")
    show = commands.add_parser("show", help="print one run's metadata and metrics")
    show.add_argument("run_id", help="a run's id, or a part that no other id has")
    export = commands.add_parser("export", help="write every run's config and metrics as CSV")
    export.add_argument("-o", "--output", help="the file to write (default: standard output)")
    for command, action in ((ls, _ls), (show, _show), (export, _export)):
        command.add_argument("root", nargs="?", default="runs", help="default: runs")
        command.set_defaults(action=action)
    args = parser.parse_args()
    try:
        args.action(args)
    except (OSError, FormatError) as error:
        sys.exit(f"trackexp: {error}")
