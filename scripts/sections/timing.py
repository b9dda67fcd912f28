"""Figures 2 and 4, and the cost of the slides' losses."""

import pandas as pd
from matplotlib.axes import Axes

from experiments.timing import CLASSES, LOSSES, SIGMA

from .. import style, verdicts
from ..markup import Figure, Section
from ..stored import Results
from ..verdicts import Claim, Interval, Verdict

TITLE = "Time of loss and gradient"
CHOICES = """\
- 32 rows of Gaussian float32 logits, and two threads. K runs from 10 to 10^6 at a deviation of 1,
  and σ from 1 to 10^6 at K = 10^5. "Large K" is the largest.
- `heaps` uses chunks of √K logits, and at least 1,024. On a GPU its time includes the copies.
- `topk` starts at 100 and grows tenfold. `topk_ada` starts at twice Theorem 5's estimate.
- The slides' costs are those of loss and gradient on 1,024 rows of 1,000 classes with 10 labels."""

_COLUMNS = """panel classes sigma naive partition heaps topk topk_ada cross_entropy familywise
sparsemax fitzpatrick_sparsemax logistic fitzpatrick_logistic"""
_BAND = "Lines are medians of the repeats, and bands span 20% to 80%."


def _panel(axes: Axes, rows: pd.DataFrame, by: str, methods: list[str]) -> None:
    for method in (name for name in methods if name in rows):
        look = (
            style.look(method, label="familywise, our kernel")
            if method == "familywise"
            else style.look(method)
        )
        style.band(axes, rows.assign(ms=1e3 * rows[method]), by, "ms", look)
    fixed = f", at K = {rows['classes'].iloc[0]:,.0f}" if by == "sigma" else ""
    name = f"σ = K × deviation of the logits{fixed}" if by == "sigma" else "classes K"
    axes.set(xscale="log", yscale="log", xlabel=name, ylabel="loss and gradient (ms)")


def _figure_2(results: Results, rows: pd.DataFrame) -> Figure:
    figure, (axes,) = style.canvas()
    methods = [
        "naive",
        "partition",
        "heaps",
        "cross_entropy",
        "compiled_cross_entropy",
        "familywise",
    ]
    _panel(axes, rows[rows["panel"] == CLASSES], "classes", methods)
    axes.set_title("Time on the CPU")
    axes.legend()
    caption = "**Figure 2.** The paper's three curves, with `partition`, compiled cross entropy and our kernel."
    return style.save(figure, results, "fig2_cpu_time", caption, _BAND)


def _figure_4(results: Results, rows: pd.DataFrame, on_gpu: bool) -> Figure:
    figure, panels = style.canvas(2)
    methods = ["naive", "topk", "topk_ada", "heaps", "cross_entropy", "familywise"]
    for axes, panel, by in zip(panels, (CLASSES, SIGMA), ("classes", "sigma"), strict=True):
        _panel(axes, rows[rows["panel"] == panel], by, methods)
    panels[0].legend()
    title = (
        "Time on the GPU"
        if on_gpu
        else "The paper's GPU comparison, measured on a CPU: no GPU was used"
    )
    figure.suptitle(title)
    return style.save(figure, results, "fig4_gpu_time", f"**Figure 4.** {title}.", _BAND)


def _speedup(rows: pd.DataFrame, fast: str, slow: str) -> Interval:
    return verdicts.ratio_interval(rows[slow] / rows[fast])


def _at_largest(rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    rows = rows[rows["panel"] == CLASSES]
    return rows[rows["classes"] == rows["classes"].max()], f"at K = {rows['classes'].max():,.0f}"


def _cpu_claims(rows: pd.DataFrame) -> list[Claim]:
    by_size = {
        k: _speedup(own, "heaps", "naive")
        for k, own in rows[rows["panel"] == CLASSES].groupby("classes")
    }
    each = {k: verdicts.above(ratio, 1) for k, ratio in by_size.items()}
    wins = sum(verdict.word == verdicts.REPRODUCED for verdict in each.values())
    largest, where = _at_largest(rows)
    over_eager = _speedup(largest, "heaps", "cross_entropy")
    compiled = ""
    if "compiled_cross_entropy" in rows:
        compiled = f"; against compiled cross entropy {_speedup(largest, 'heaps', 'compiled_cross_entropy'):.2f}"
    costs = rows[rows["panel"] == LOSSES]
    sparse, logistic = (
        _speedup(costs, name, f"fitzpatrick_{name}") for name in ("sparsemax", "logistic")
    )
    return [
        Claim(
            "Figure 2",
            "On the CPU, the heap of heaps beats the naive sort",
            "faster",
            f"faster at {wins} of {len(each)} sizes; {_speedup(largest, 'heaps', 'naive'):.0f} times {where}",
            verdicts.across("K", each),
        ),
        Claim(
            "Figure 2",
            "On the CPU, the heap of heaps beats cross entropy at large K",
            "faster",
            f"{over_eager:.2f} times as fast {where}{compiled}",
            verdicts.above(over_eager, 1),
        ),
        Claim(
            "Slides",
            "The two sparsemax losses cost the same",
            "the same",
            f"Fitzpatrick takes {sparse:.2f} times as long",
            verdicts.within(sparse.estimate - 1, 0.2),
        ),
        Claim(
            "Slides",
            "Fitzpatrick logistic costs more than Fenchel-Young logistic",
            "more",
            f"{logistic:.2f} times as long",
            verdicts.above(logistic, 1),
        ),
    ]


def _gpu_claims(rows: pd.DataFrame, on_gpu: bool) -> list[Claim]:
    largest, where = _at_largest(rows)
    claims = []
    for peer, text, paper, judge in (
        ("naive", "beat the naive sort", "faster", verdicts.above),
        ("cross_entropy", "lose to cross entropy", "slower", verdicts.below),
    ):
        ratios = {method: _speedup(largest, method, peer) for method in ("topk", "topk_ada")}
        ours = " and ".join(f"{ratio:.2f}" for ratio in ratios.values()) + f" times as fast {where}"
        verdict = verdicts.every(judge(ratio, 1) for ratio in ratios.values())
        if not on_gpu:
            ours, verdict = f"on a CPU, {ours}", Verdict(verdicts.NOT_RUN, "no GPU")
        claims.append(
            Claim("Figure 4", f"On the GPU, topk and topk-ada {text}", paper, ours, verdict)
        )
    return claims


def section(results: Results) -> Section:
    columns = [*_COLUMNS.split(), *["compiled_cross_entropy"] * (not results.reduced)]
    devices = dict(list(results.table(*columns).groupby("device")))
    section = Section()
    if "cpu" in devices:
        section.claims += _cpu_claims(devices["cpu"])
        section.body.append(_figure_2(results.only(device="cpu"), devices["cpu"]))
    device = "cuda" if "cuda" in devices else "cpu"
    section.claims += _gpu_claims(devices[device], device == "cuda")
    section.body.append(_figure_4(results.only(device=device), devices[device], device == "cuda"))
    return section
