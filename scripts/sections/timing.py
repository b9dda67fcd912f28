"""Figures 2 and 4, and the cost of the slides' losses."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from experiments.timing import CLASSES, LOSSES, SIGMA

from .. import style, verdicts
from ..markup import Figure, Section
from ..stored import Results
from ..verdicts import Claim, Interval, Verdict

TITLE = "Time of loss and gradient"
QUESTION = "How long do the loss and its gradient take, as the number of classes grows?"
CHOICES = """\
- We time 32 rows of Gaussian float32 logits. K runs from 10 to 10^6 at a deviation of 1,
  and σ from 1 to 10^6 at K = 10^5. "Large K" is the largest.
- The heap of heaps uses chunks of √K logits, and at least 1,024. On a GPU its time includes the copies.
- topk starts at 100 logits and grows tenfold, and topk-ada starts at twice Theorem 5's estimate.
- The slides' costs are those of loss and gradient on 1,024 rows of 1,000 classes with 10 labels.
  `docs/performance.md` times other shapes, so its ratios differ from these.
- A slope is fitted to log time against log K, for each repeat. Linear time has a slope of 1,
  and an equal cost per class, so we allow the fitted cost per class to change by 20%."""

_METHODS = """\
The paper has several ways to find κ̄. The **naive sort** sorts all the logits. **Partition** halves
them again and again (Theorem 4). The **heap of heaps** draws the largest ones from a heap for each
chunk (section 4.1). **topk** asks `torch.topk` for more and more of them, and **topk-ada** starts
from Theorem 5's estimate. "Our kernel" is `familywise_loss`, which is not in the paper."""
_RATIO = "Student's interval of the log ratio, over repeats"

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
    caption = (
        "**Figure 2.** Time on the CPU. We added partition, compiled cross entropy and our kernel."
    )
    return style.save(figure, results, "fig2_cpu_time", caption, _BAND)


def _figure_4(results: Results, rows: pd.DataFrame, on_gpu: bool) -> Figure:
    figure, panels = style.canvas(2)
    methods = ["naive", "topk", "topk_ada", "heaps", "cross_entropy", "familywise"]
    for axes, panel, by in zip(panels, (CLASSES, SIGMA), ("classes", "sigma"), strict=True):
        _panel(axes, rows[rows["panel"] == panel], by, methods)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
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


def _slope(rows: pd.DataFrame, method: str) -> Interval:
    """The exponent of K in the method's time."""
    repeats = rows.groupby(rows.groupby("classes").cumcount())
    return verdicts.mean_interval(
        np.log(own["classes"]).cov(np.log(own[method])) / np.log(own["classes"]).var()
        for _, own in repeats
    )


def _growth_claims(rows: pd.DataFrame) -> list[Claim]:
    rows = rows[rows["panel"] == CLASSES]
    large = rows[rows["classes"] >= rows["classes"].max() / 100]
    start = f"from K = {large['classes'].min():,.0f} up"
    partition = _slope(large, "partition")
    growth = (large["classes"].max() / large["classes"].min()) ** (partition.estimate - 1)
    heaps = {"over all K": _slope(rows, "heaps"), start: _slope(large, "heaps")}
    return [
        Claim(
            "Theorem 4",
            "Partition takes time linear in K",
            "slope 1",
            f"slope {partition:.3f} {start}; the naive sort's is {_slope(large, 'naive'):.3f}",
            verdicts.within(growth - 1, 0.2),
            "20% of the cost per class, not the interval",
            verdicts.contains(partition, 1),
        ),
        Claim(
            "Section 4.1",
            "The time of the heap of heaps grows more slowly than K",
            "slope under 1",
            "slope " + " and ".join(f"{slope:.3f} {span}" for span, slope in heaps.items()),
            verdicts.across("the range of K", {k: verdicts.below(x, 1) for k, x in heaps.items()}),
            "Student's interval of the slope, over repeats",
        ),
    ]


def _finding(rows: pd.DataFrame) -> str:
    largest, _ = _at_largest(rows)
    speeds = {
        peer: f"{_speedup(largest, 'heaps', peer).estimate:.2f} times as fast as {name}"
        for peer, name in (
            ("cross_entropy", "PyTorch's cross entropy"),
            ("compiled_cross_entropy", "its compiled form"),
        )
        if peer in rows and rows[peer].notna().any()
    }
    return (
        f"On a CPU with {largest['classes'].max():,.0f} classes, the paper's algorithm for the "
        f"familywise loss runs {', and '.join(speeds.values())}."
    )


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
            _RATIO,
        ),
        Claim(
            "Figure 2",
            "On the CPU, the heap of heaps beats cross entropy at large K",
            "faster",
            f"{over_eager:.2f} times as fast {where}{compiled}",
            verdicts.above(over_eager, 1),
            _RATIO,
        ),
        Claim(
            "Slides",
            "The two sparsemax losses cost the same",
            "the same",
            f"Fitzpatrick takes {sparse:.2f} times as long at K = {costs['classes'].max():,.0f}",
            verdicts.within(sparse.estimate - 1, 0.2),
            "20% of the ratio, not the interval",
            verdicts.contains(sparse, 1),
        ),
        Claim(
            "Slides",
            "Fitzpatrick logistic costs more than Fenchel-Young logistic",
            "more",
            f"{logistic:.2f} times as long",
            verdicts.above(logistic, 1),
            _RATIO,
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
            ours, verdict = f"on a CPU, {ours}", Verdict(verdicts.NOT_RUN, "we had no GPU")
        claims.append(
            Claim(
                "Figure 4",
                f"On the GPU, topk and topk-ada {text}",
                paper,
                ours,
                verdict,
                _RATIO * on_gpu,
            )
        )
    return claims


def section(results: Results) -> Section:
    columns = [*_COLUMNS.split(), *["compiled_cross_entropy"] * (not results.reduced)]
    devices = dict(list(results.table(*columns).groupby("device")))
    section = Section(body=[_METHODS])
    if "cpu" in devices:
        section.claims += _growth_claims(devices["cpu"]) + _cpu_claims(devices["cpu"])
        section.finding = _finding(devices["cpu"])
        section.body.append(_figure_2(results.only(device="cpu"), devices["cpu"]))
    device = "cuda" if "cuda" in devices else "cpu"
    section.claims += _gpu_claims(devices[device], device == "cuda")
    section.body.append(_figure_4(results.only(device=device), devices[device], device == "cuda"))
    return section
