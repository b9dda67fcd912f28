"""A run's identity, and each experiment's protocol."""

import pytest
import torch

import trackexp
from experiments.base import config, declared, lifecycle
from experiments.base.errors import ExperimentError
from experiments.data import text
from scripts.collect import LAYOUTS

LOSSES = sorted(path.stem for path in (config.CONFIGS / "loss").glob("*.yaml"))


def without_clocks(record):
    return [{k: v for k, v in row.items() if not k.endswith("_seconds")} for row in record.rows()]


@pytest.mark.parametrize(
    ("experiment", "profile", "stage", "count"),
    [
        ("mnist", "paper", "recipe", 20),
        ("uci", "paper", "study", 1200),
        ("proportions", "paper", "table", 48),
        ("cifar100", "paper", "replicates", 8),
        ("cifar100", "cpu", "sgd", 6),
        ("language", "paper", "fine_tuning", 6),
    ],
)
def test_declared_sweeps(experiment, profile, stage, count):
    runs = [run for name, run in declared.runs(experiment, [f"profile={profile}"]) if name == stage]
    assert (
        len({tuple(run[key] for key in LAYOUTS[experiment].keys) for run in runs})
        == len(runs)
        == count
    )


def test_each_gives_the_runs_that_single_commands_give(settings):
    looped = config.runs_of(settings("uci", f"+each.loss=[{','.join(LOSSES)}]", "+each.seed=[3]"))
    single = [settings("uci", f"loss={loss}", "seed=3") for loss in LOSSES]
    assert list(map(lifecycle.identity, looped)) == list(map(lifecycle.identity, single))


def test_finished_runs_are_skipped_unless_forced(settings, tmp_path):
    made = [
        lifecycle.execute(settings("uci", *more)) for more in ([], [], ["force=true"], ["seed=1"])
    ]
    assert made == [True, False, True, True]
    first, forced, other = map(without_clocks, trackexp.records(tmp_path / "runs"))
    assert first == forced != other


def test_a_shared_run_never_gives_a_reported_clock(settings):
    assert lifecycle.execute(settings("uci"), shared=True)
    assert [lifecycle.execute(settings("uci", "alone=true")) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("bad", ["iterations=100", "seed=abc", "validation_share=1.0", "threads=0"])
def test_unusable_values_start_no_run(run_of, tmp_path, bad):
    with pytest.raises(ExperimentError, match=f"{bad.partition('=')[0]} must be"):
        run_of("uci", bad)
    assert not (tmp_path / "runs").exists()


def test_other_data_make_another_run(settings, tmp_path):
    (path := tmp_path / "text.txt").write_text("one")
    before = lifecycle.identity(settings("language", f"text={path}"))
    path.write_text("another")
    assert lifecycle.identity(settings("language", f"text={path}")) != before


def test_losses_share_weights_split_and_batch_order(run_of):
    # With class indices these two losses are one function, so only the seeding could part them.
    a, b = (run_of("mnist", f"loss={loss}").rows() for loss in ("cross_entropy", "logistic"))
    assert [row["test_accuracy"] for row in a] == pytest.approx(
        [row["test_accuracy"] for row in b],
        abs=0.006,  # Three test rows.
    )
    assert a[-1]["test_accuracy"] > 0.7


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_learns_a_uci_stand_in(run_of, loss):
    rows = run_of("uci", "dataset=wine", f"loss={loss}").rows()
    assert [row["step"] for row in rows] == [10, 30, 100]
    assert all(row["best_iteration"] <= row["step"] for row in rows)
    assert rows[-1]["test_accuracy"] > 0.9


def test_proportions_refit_at_the_best_strength(run_of):
    *search, final = run_of("proportions", "dataset=sparse").rows()
    assert final["strength"] == min(search, key=lambda row: row["validation_error"])["strength"]
    with pytest.raises(ExperimentError, match="loss=familywise has no link"):
        run_of("proportions", "loss=familywise")


def test_the_fused_layer_trains_as_the_plain_one(run_of):
    fused, plain = (
        run_of("language", "steps=10", *more).rows()[-1] for more in ([], ["fused_criterion=null"])
    )
    assert fused["perplexity"] == pytest.approx(plain["perplexity"], rel=1e-3)


def test_no_paragraph_is_both_trained_and_tested_on(tmp_path):
    paragraphs = [f"paragraph {i % 300}\nof two lines" for i in range(900)]
    (path := tmp_path / "text.txt").write_text("\n\n".join(paragraphs), "utf-8-sig", newline="\r\n")
    parts = [part.split("\n\n") for part in text.split(text.read(str(path)), 0.05)]
    assert sorted(p for part in parts for p in part) == sorted(set(paragraphs))


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "too short"), (b"\xff\xfe", "not UTF-8")]
)
def test_unusable_text(run_of, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(ExperimentError, match=message):
        run_of("language", f"text={tmp_path / 'text.txt'}")


@pytest.mark.parametrize("is_sparse", [False, True])
def test_ridge_against_scikit_learn(is_sparse):
    from scipy import sparse
    from sklearn import datasets, linear_model

    from experiments.models.ridge import Ridge

    features, labels = datasets.load_iris(return_X_y=True)
    one_hot = torch.eye(3, dtype=torch.float64)[labels]
    model = Ridge(
        sparse.csr_array(features) if is_sparse else features, one_hot, torch.nn.CrossEntropyLoss()
    )
    weight, _ = model.fit(2.0, torch.zeros(4, 3, dtype=torch.float64), 1000, 1e-14)
    theirs = linear_model.LogisticRegression(
        C=1 / 2.0, fit_intercept=False, tol=1e-10, max_iter=1000
    )
    assert weight.T.numpy() == pytest.approx(theirs.fit(features, labels).coef_, abs=1e-3)
