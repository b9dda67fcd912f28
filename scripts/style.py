"""The look that all figures share."""

import textwrap
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from .markup import Figure
from .stored import Results

# Okabe and Ito's colour-blind-safe palette. A loss has one colour everywhere; the paper's
# implementations and the race's contenders never
# share a figure with the slides' losses.
_LOOKS = {
    "familywise": ("familywise", "#D55E00", "-"),
    "cross_entropy": ("cross entropy", "#0072B2", "-"),
    "compiled_cross_entropy": ("cross entropy, compiled", "#0072B2", "--"),
    "retrieval_cross_entropy": ("retrieval cross entropy", "#009E73", "-"),
    "sampled_softmax": ("sampled softmax", "#CC79A7", "-"),
    "sparsemax": ("Fenchel-Young sparsemax", "#009E73", "-"),
    "fitzpatrick_sparsemax": ("Fitzpatrick sparsemax", "#E69F00", "--"),
    "logistic": ("Fenchel-Young logistic", "#56B4E9", "-"),
    "fitzpatrick_logistic": ("Fitzpatrick logistic", "#CC79A7", "--"),
    "naive": ("naive sort", "#000000", "-"),
    "partition": ("partition (Theorem 4)", "#999999", "-"),
    "heaps": ("heap of heaps", "#009E73", "-"),
    "topk": ("topk", "#E69F00", "-"),
    "topk_ada": ("topk-ada", "#CC79A7", "-"),
    "theorem5": ("Theorem 5", "#000000", "--"),
    "root": ("root of its equation", "#009E73", ":"),
}
PAIR = ["familywise", "cross_entropy"]

mpl.rcParams.update(
    {
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.grid": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "grid.alpha": 0.25,
        "legend.frameon": False,
        "pdf.fonttype": 42,  # TrueType, since publishers refuse the default, Type 3.
        "savefig.dpi": 150,
    }
)


def label(name: str) -> str:
    return _LOOKS[name][0] if name in _LOOKS else name


def look(name: str, **changes: Any) -> dict[str, Any]:
    own = _LOOKS.get(name, (name, "#777777", "-"))  # A loss of the user's own is grey.
    return dict(zip(("label", "color", "linestyle"), own, strict=True)) | changes


def canvas(panels: int = 1, width: float = 4.6, **options: Any) -> tuple[Canvas, list[Axes]]:
    figure = Canvas((max(6, width * panels), 3.8), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False, **options)[0])


def legend_below(axes: Axes, columns: int = 2) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=columns)


def band(
    axes: Axes, rows: pd.DataFrame, by: str, y: str, style: dict[str, Any], x: str | None = None
) -> None:
    """The median of `y` for each value of `by`, in a band from the 20% to the 80% quantile."""
    groups = rows.groupby(by)
    middle = groups[y].median()
    along = middle.index if x is None else groups[x].median()
    axes.plot(along, middle, **style)
    axes.fill_between(
        along,
        groups[y].quantile(0.2),
        groups[y].quantile(0.8),
        color=style["color"],
        alpha=0.2,
        linewidth=0,
    )


def save(figure: Canvas, results: Results, name: str, caption: str, note: str = "") -> Figure:
    """Write the PDF and the PNG. Their face warns of reduced or missing runs."""
    profile = f"This is a reduced run (profile={results.profile})." * results.reduced
    gaps = f"{len(results.missing)} declared runs are missing." if len(results.missing) else ""
    if footer := " ".join(filter(None, [note, profile, gaps])):
        lines = textwrap.fill(footer, int(17 * figure.get_figwidth()))
        figure.supxlabel(lines, fontsize=7, color="#444444", parse_math=False)
    results.figures.mkdir(parents=True, exist_ok=True)
    figure.savefig(
        results.figures / f"{name}.pdf",
        metadata={"CreationDate": None, "Creator": None, "Producer": None},
    )
    figure.savefig(results.figures / f"{name}.png", metadata={"Software": None})
    return Figure(results.figures / f"{name}.png", caption, results.profile, results.hardware)
