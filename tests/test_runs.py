"""A run's identity, and each experiment's protocol."""

import pytest
import torch

import trackexp
from experiments.base.errors import ExperimentError
from experiments.data import text
from experiments.driver import composing, declared
from experiments.driver.summary import flat
from scripts.stored import Layout

LOSSES = sorted(path.stem for path in (composing.CONFIGS / "loss").glob("*.yaml"))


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
        ("cifar100", "cpu", "lag", 9),
        ("cifar100", "cpu", "long", 2),
        ("language", "paper", "options", 10),
        ("catalogues", "paper", "beauty_options", 10),
    ],
)
def test_declared_sweeps(experiment, profile, stage, count):
    composer, given = composing.Composer(experiment), [f"profile={profile}"]
    jobs = declared.stages(composer, given)[0][stage].jobs(composer, given)
    runs = [dict(flat(run)) for job in jobs for run in job.runs]
    labels = {tuple(run.get(key) for key in Layout.of(experiment).keys) for run in runs}
    assert len(labels) == len(runs) == count


def test_finished_runs_are_skipped_unless_forced(planned, tmp_path):
    made = [planned("uci", *more).make()[1] for more in ([], [], ["force=true"], ["seed=1"])]
    assert made == [True, False, True, True]
    first, forced, other = map(without_clocks, trackexp.records(tmp_path / "runs"))
    assert first == forced != other


def test_a_shared_run_never_gives_a_reported_clock(planned):
    assert planned("uci").make(crowded=True)[1]
    assert [planned("uci", "alone=true").make()[1] for _ in range(2)] == [True, False]


def test_other_data_make_another_run(planned, tmp_path):
    (path := tmp_path / "text.txt").write_text("one")
    before = planned("language", f"text={path}").identity
    path.write_text("another")
    assert planned("language", f"text={path}").identity != before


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
