"""`trackexp plot`: each group's mean curve, with its interval over seeds."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from . import _text
from ._compare import estimate
from ._groups import Group

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_STYLES = list(itertools.product(["-", "--", ":", "-."], _COLOURS))
_MOST_PANELS = 24
_TEXT_LINE = 0.17  # Inches.


def plot(groups: Sequence[Group], by: Sequence[str], metric: str, path: Path) -> None:
    if not path.suffix:
        raise ValueError(f"{path} needs an ending that names its format, such as .png or .pdf")
    with mpl.rc_context({"text.parse_math": False, "text.usetex": False}):  # Names stay text.
        draw(groups, by, metric).savefig(path, dpi=150, bbox_inches="tight")


def draw(groups: Sequence[Group], by: Sequence[str], metric: str) -> Figure:
    """A line for each value of the keys `by`, in a panel for each value of the labels' others."""
    panels: dict[str, list[Group]] = {}
    others = [key for key in groups[0].label if key not in by]
    for group in groups:
        panels.setdefault(_name(group, others), []).append(group)
    names = list(dict.fromkeys(_name(group, by) for group in groups))
    for count, most, kind, keys in (
        (len(panels), _MOST_PANELS, "panels", others),
        (len(names), len(_STYLES), "lines", by),
    ):
        if count > most:
            raise ValueError(
                f"the runs differ in {', '.join(keys)}, which takes {count} {kind}, and a plot "
                f"has at most {most}. Choose some with --where."
            )
    styles = dict(zip(names, _STYLES, strict=False))

    across = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    down = math.ceil(len(panels) / across)
    # Text never takes room from the curves: the picture grows with it.
    titles, ylabel = (
        [_wrapped(title, 45) for title in panels],
        _wrapped(_text.printable(metric), 35),
    )
    wide = 4 + _TEXT_LINE * ylabel.count("\n")
    high = 2.8 + _TEXT_LINE * max(title.count("\n") for title in titles)
    figure = Figure((1 + wide * across, 1 + high * down), layout="constrained")
    for index, (title, own) in enumerate(zip(titles, panels.values(), strict=True), 1):
        axes = figure.add_subplot(down, across, index, xlabel="step")
        axes.set_ylabel(ylabel)
        axes.set_title(title, fontsize="medium")
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        for group in own:
            _draw_group(axes, group, *styles[_name(group, by)])
    handles = [Line2D([], [], ls=dashes, color=colour) for dashes, colour in styles.values()]
    # Older Matplotlib hides a label that starts with an underscore.
    labels = [f" {name}" if name.startswith("_") else name or "not set" for name in names]
    # Below the figure's edge, so that saving adds room for it.
    labels = [_wrapped(label, 60) for label in labels]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.065 * longest)))
    below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
    figure.legend(handles, labels, ncols=columns, fontsize="small", **below)
    fewest, most = (end(len(group.curves) for group in groups) for end in (min, max))
    runs = f"{fewest} to {most}" if fewest < most else str(most)
    note = f"Mean of {runs} runs, with its 95% interval" if most > 1 else "One run each"
    if any(map(_is_ragged, groups)):
        note += ". Thin lines are single runs."
    figure.supxlabel(note, fontsize="small", color="dimgray")
    return figure


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def _name(group: Group, keys: Sequence[str]) -> str:
    pairs = (f"{key}={_text.exact(group.label[key])}" for key in keys if group.has(key))
    return _text.printable(", ".join(pairs))


def _draw_group(axes: Axes, group: Group, dashes: str, colour: str) -> None:
    """The mean stands only at steps that every run has: elsewhere it would jump as runs drop out."""
    steps = sorted(set.intersection(*map(set, group.curves)))
    _, mean, low, high = estimate([[curve[step] for step in steps] for curve in group.curves])
    marker = "o" if len(steps) <= 20 else None
    axes.plot(steps, mean, linestyle=dashes, color=colour, marker=marker, markersize=3)
    if len(steps) == 1:
        axes.vlines(steps, low, high, color=colour, alpha=0.4, linewidth=4)
    else:
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    if _is_ragged(group):
        for curve in group.curves:
            style = ".-" if len(curve) <= 20 else "-"
            axes.plot([*curve], [*curve.values()], style, color=colour, linewidth=0.4)


def _is_ragged(group: Group) -> bool:
    """Whether its runs have finite values at different steps, so that the mean leaves some out."""
    finite = [[step for step in own if math.isfinite(own[step])] for own in group.curves]
    return any(steps != finite[0] for steps in finite)
