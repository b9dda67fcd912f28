"""The `trackexp` command."""

import argparse
import importlib.util
import itertools
import shutil
import signal
import sys
import textwrap
import warnings
from pathlib import Path

from . import _export, _text
from ._compare import Estimate, final
from ._filter import where
from ._groups import Group, expand, groups_of, hidden_differences
from ._listing import listing
from ._records import Record, path_of, records
from ._summary import summary


def _width() -> int:
    return shutil.get_terminal_size((100, 24)).columns


def _chosen(args: argparse.Namespace) -> list[Record]:
    runs = records(args.root)
    return where(runs, args.where) if runs and args.where else runs


def _groups(args: argparse.Namespace) -> list[Group]:
    if not (runs := _chosen(args)):
        raise ValueError(f"there are no runs in {args.root}")
    return groups_of(runs, _keys(args.by), args.metric, args.over and _keys(args.over))


def _keys(arguments: list[str]) -> list[str]:
    return [key for argument in arguments for key in argument.split(",")]


def _ls(args: argparse.Namespace) -> None:
    tables = listing(_chosen(args), None if args.wide else _width())
    print("\n\n".join(tables) or _text.printable(f"No runs in {args.root}"))


def _show(args: argparse.Namespace) -> None:
    path = path_of(args.run_id)
    if path.parent != Path() and path.is_dir():
        args.root = path.parent
    runs, part = records(args.root), path.name
    found = [r for r in runs if part == r.run_id] or [r for r in runs if part in r.run_id]
    if len(found) != 1:
        some = "".join(f" {run.run_id}" for run in found[:3]) + " ..." * (len(found) > 3)
        raise ValueError(f"{len(found)} runs in {args.root} match {part!r}{some and ':'}{some}")
    print(summary(found[0], _width()))


def _write_csv(args: argparse.Namespace) -> None:
    lines = _export.lines_of(_chosen(args))
    lines = itertools.chain([next(lines)], lines)  # Read the runs before replacing a file.
    if args.output is None:
        _export.write(lines, sys.stdout, escape=True)
        return
    with args.output.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        _export.write(lines, file, escape=file.isatty())


def _compare(args: argparse.Namespace) -> None:
    groups = _groups(args)
    keys, finals = list(groups[0].label), [final(group) for group in groups]
    columns = [[k, *(_text.exact(g.label[k]) if g.has(k) else "" for g in groups)] for k in keys]
    columns.append(["runs", *(str(own.runs) for own in finals)])
    columns.append([args.metric, *_text.rounded([own.mean for own in finals])])
    columns.append(["95% interval", *map(_interval, finals)])
    print(_text.table(columns))
    if others := hidden_differences(groups, expand(_keys(args.by), keys)):
        named = ", ".join(others[:8]) + f" and {len(others) - 8} more" * (len(others) > 8)
        print(textwrap.fill(_text.printable(f"The groups also differ in {named}."), _width()))


def _interval(own: Estimate) -> str:
    return " to ".join(_text.rounded([own.low, own.high])) if own.low <= own.high else ""


def _plot(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plot needs matplotlib: pip install matplotlib")
    from ._plot import plot

    groups = _groups(args)
    plot(groups, expand(_keys(args.by), list(groups[0].label)), args.metric, args.output)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trackexp", description="Look at stored runs.")
    commands = parser.add_subparsers(required=True)
    ls, show, export, compare, plot = (
        commands.add_parser(name, help=text, description=text)
        for name, text in {
            "ls": "list the runs, with the config keys in which they differ and their last metrics",
            "show": "summarise one run",
            "export": "write every run's config and metrics as CSV",
            "compare": "print each group's final value, with its 95 percent interval over seeds",
            "plot": "draw each group's mean curve, with its 95 percent interval over seeds",
        }.items()
    )
    show.add_argument("run_id", help="a run's folder or id, or a part that no other id has")
    actions = {ls: _ls, show: _show, export: _write_csv, compare: _compare, plot: _plot}
    for command, action in actions.items():
        command.add_argument("root", nargs="?", default="runs", help="default: runs")
        command.set_defaults(action=action)

    def add_list(command: argparse.ArgumentParser, flag: str, item: str, text: str) -> None:
        required = flag == "--by"
        command.add_argument(
            flag, nargs="+", action="extend", metavar=item, required=required, help=text
        )

    for command in (compare, plot):
        add_list(command, "--by", "KEY", "the config keys to compare")
        command.add_argument("--metric", required=True, metavar="NAME", help="a logged metric")
        add_list(command, "--over", "KEY", "the config keys to average over (default: seed)")
    for command in (ls, export, compare, plot):
        add_list(command, "--where", "KEY=VALUE", "only these runs; commas allow several values")
    ls.add_argument("--wide", action="store_true", help="every column, however wide")
    export.add_argument("-o", "--output", type=path_of, help="default: standard output")
    plot.add_argument("-o", "--output", type=path_of, required=True, help="a .png, .pdf or .svg")
    return parser


def _say(message: object, *_where: object) -> None:
    print(_text.printable(f"trackexp: {message}"), file=sys.stderr)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    args = _parser().parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _say  # type: ignore[assignment]
        try:
            args.action(args)
        except (OSError, ValueError) as error:
            _say(error)
            sys.exit(1)
