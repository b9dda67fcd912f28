"""`compare` and `plot` average over seeds, and over nothing else."""

import math

import numpy as np
import pytest
from scipy import stats

import trackexp


def write(root, *values, name="a", error=None, **config):
    run = trackexp.init(name, config, root)
    for value in values:
        run.log({"score": value})
    run.log({"later": 0})
    run.finish(error)


def interval(values):
    return stats.ttest_1samp(values, 0).confidence_interval(0.95)


def test_means_and_intervals(tmp_path):
    finals = {10: np.random.default_rng(0).normal(size=5), 9: [1.0, 4.0]}
    for width, values in finals.items():
        for seed, value in enumerate(values):
            write(tmp_path, 99, value, width=width, derived=2 * width, seed=seed)
    for runs in (tmp_path, iter(trackexp.records(tmp_path))):
        table = trackexp.compare(runs, "width", "score")
        assert list(table) == ["width", "runs", "mean", "low", "high"]
        wanted = [[w, len(finals[w]), np.mean(finals[w]), *interval(finals[w])] for w in (9, 10)]
        np.testing.assert_allclose(table, wanted)


def test_any_other_difference_splits_a_group(tmp_path):
    write(tmp_path, 1, loss="x", lr=1, seed=0)
    write(tmp_path, 3, loss="x", lr=1.0, seed=1)
    write(tmp_path, 10, loss="x", lr=2, seed=2)
    write(tmp_path, 20, loss="x", seed=3)
    write(tmp_path, 30, loss="x", lr=1, seed=4, name="b")
    table = trackexp.compare(tmp_path, ["loss"], "score").fillna(0)
    assert table[["name", "lr", "runs", "mean"]].values.tolist() == [
        ["a", 1, 2, 2],
        ["a", 2, 1, 10],
        ["a", 0, 1, 20],
        ["b", 1, 1, 30],
    ]
    pooled = trackexp.compare(tmp_path, "name", "score", over=["seed", "lr"])
    assert pooled["mean"].tolist() == [8.5, 30]


def test_runs_that_are_left_out_are_counted(tmp_path):
    for value in (100, 1):
        write(tmp_path, value, seed=0)
    write(tmp_path, 100, seed=0, error=KeyError())
    write(tmp_path, 100, seed=1, error=KeyboardInterrupt())
    write(tmp_path, seed=2)
    with pytest.warns(UserWarning, match="1 repeated .*, 1 failed, 1 killed, 1 without 'score'"):
        table = trackexp.compare(tmp_path, "name", "score")
    assert table[["runs", "mean"]].values.tolist() == [[1, 1]]
    assert math.isnan(table["low"][0])


def test_a_run_that_diverged_is_not_dropped(tmp_path):
    write(tmp_path, 1, 1, seed=0, runs=7)
    write(tmp_path, 1, math.nan, seed=1, runs=7)
    (row,) = trackexp.compare(tmp_path, "runs", "score").to_dict("records")
    assert (row["config.runs"], row["runs"], math.isnan(row["mean"])) == (7, 2, True)


@pytest.fixture
def sweep(tmp_path):
    for data in ("iris", "wine"):
        for loss, base in (("_$x^$", 0), ("b", 10)):
            for seed in range(3):
                write(tmp_path, seed, base + seed, data=data, loss=loss, gain=base, seed=seed)
    return tmp_path


def test_the_compare_command(sweep, cli):
    result = cli("compare", sweep, "--by", "data,loss", "--metric", "score", "--where", "data=wine")
    assert [line.split() for line in result.out.splitlines()[1:3]] == [
        ["wine", "_$x^$", "3", "1", "-1.484", "to", "3.484"],
        ["wine", "b", "3", "11", "8.516", "to", "13.48"],
    ]
    assert "also differ in gain" in result.out
    assert "Did you mean 'loss'" in cli("compare", sweep, "--by", "los", "--metric", "score").err
    assert "Did you mean 'score'" in cli("compare", sweep, "--by", "loss", "--metric", "scor").err


def test_the_plot_command(sweep, cli, monkeypatch):
    figure_type, figures = pytest.importorskip("matplotlib.figure").Figure, []
    save = figure_type.savefig
    monkeypatch.setattr(
        figure_type, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k)
    )
    result = cli("plot", sweep, "--by", "loss", "--metric", "score", "-o", sweep / "curves.png")
    assert (result.failed, result.err) == (False, "")
    assert (sweep / "curves.png").read_bytes().startswith(b"\x89PNG")
    (figure,) = figures
    assert [axes.get_title() for axes in figure.axes] == ["data=iris", "data=wine"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["loss=_$x^$", "loss=b"]
    assert [line.get_ydata().tolist() for line in figure.axes[1].lines] == [[1, 1], [1, 11]]
    band = figure.axes[1].collections[1].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(interval([10, 11, 12]).high)


def test_long_names_take_no_room_from_the_curves(tmp_path, cli, monkeypatch):
    figure_type, sizes = pytest.importorskip("matplotlib.figure").Figure, []
    save = figure_type.savefig

    def measure(figure, *arguments, **options):
        save(figure, *arguments, **options)
        sizes.append(figure.axes[0].get_position().size * figure.get_size_inches())

    monkeypatch.setattr(figure_type, "savefig", measure)
    for length in (1, 300):
        root = tmp_path / str(length)
        for loss, data in ("ax", "ay", "bx", "by"):
            write(root, 1, 2, loss=loss * length, data=data * length)
        cli("plot", root, "--by", "loss", "--metric", "score", "-o", root / "curves.png")
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
