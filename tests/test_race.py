"""The race: its peers, models, data, choice of options and results."""

import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import trackexp
from experiments.base import race
from experiments.base.errors import DamagedDataError, ExperimentError
from experiments.data import catalogues
from experiments.driver import declared
from experiments.driver.composing import Composer
from experiments.models.complex import ComplEx, both_ways
from experiments.models.full_softmax import linear_cross_entropy
from experiments.models.sampled_softmax import linear_sampled_softmax
from experiments.models.sasrec import SASRec
from experiments.models.schedule import warm_up_and_decay
from scripts import collect, publish
from scripts import race as standings


def layer(rows, classes=70, width=9):
    features, weight = torch.randn(rows, width), torch.randn(classes, width)
    return features.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (rows,))


def with_gradients(loss, *leaves):
    return loss, *torch.autograd.grad(3 * loss, leaves)


@pytest.mark.parametrize("rows", [1, 128, 300])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"ignore_index": 3}])
def test_chunked_cross_entropy_is_torchs(rows, options):
    features, weight, target = layer(rows)
    target[1:2], target[0] = 3, 0
    ours = linear_cross_entropy(features, weight, target, **options)
    plain = functional.cross_entropy(features @ weight.T, target, **options)
    torch.testing.assert_close(*(with_gradients(x, features, weight) for x in (ours, plain)))


def test_bfloat16_cross_entropy_survives_an_offset_that_all_logits_share():
    features, weight, target = layer(200)
    with torch.autocast("cpu", torch.bfloat16):
        ours = linear_cross_entropy(features, weight + 100, target)
    exact = functional.cross_entropy(features @ weight.T, target)
    for a, b in zip(*(with_gradients(x, features, weight) for x in (ours, exact)), strict=True):
        assert (a - b).norm() < 0.02 * b.norm()


@pytest.mark.parametrize("counts", [None, torch.arange(1.0, 13)])
def test_sampled_softmax_against_its_formula(counts):
    (features, weight, target), bias = layer(20, 12), torch.randn(12)
    torch.manual_seed(1)
    ours = linear_sampled_softmax(
        features, weight, target, negatives=15, linear_bias=bias, class_counts=counts
    )
    torch.manual_seed(1)
    drawn = torch.randint(12, (15,)) if counts is None else torch.multinomial(counts, 15, True)
    logits = features @ weight.T + bias - (0 if counts is None else (counts / counts.sum()).log())
    rows = [
        torch.stack([z[y], *(z[j] for j in drawn if j != y)]).logsumexp(0) - z[y]
        for z, y in zip(logits, target, strict=True)
    ]
    expected = torch.stack(rows).mean()
    torch.testing.assert_close(*(with_gradients(x, features, weight) for x in (ours, expected)))


def test_packed_sasrec_is_causal_attention_on_each_history():
    model = SASRec(30, length=6, width=8, blocks=2, dropout=0.0)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    items, lengths, expected = torch.randint(30, (11,)), [4, 1, 6], []
    for own in items.split(lengths):
        x = model.head.weight[own] * 8**0.5 + model.position.weight[: len(own)]
        for block in model.blocks:
            normed = block.before_attention(x)
            mixed = functional.scaled_dot_product_attention(
                block.query(normed), block.key(x), block.value(x), is_causal=True
            )
            x = block.before_dense(normed + block.output(mixed))
            x = x + block.outer(block.inner(x).relu())
        expected.append(model.norm(x))
    torch.testing.assert_close(model(items, torch.tensor(lengths)), torch.cat(expected))


def test_complex_against_complex_numbers():
    model = ComplEx(7, 2, rank=3)
    for weight in model.parameters():
        nn.init.normal_(weight)
    facts = both_ways(torch.tensor([[0, 1, 5], [2, 0, 6]]), 2)
    assert facts[2:].tolist() == [[5, 3, 0], [6, 2, 2]]
    entity, relation = (torch.complex(*w.chunk(2, 1)) for w in model.parameters())
    s, r, o = entity[facts[:, 0]], relation[facts[:, 1]], entity[facts[:, 2]]
    features, penalty = model(facts)
    torch.testing.assert_close(model.head(features), ((s * r) @ entity.conj().T).real)
    torch.testing.assert_close(penalty, sum(x.abs().pow(3).sum() for x in (s, r, o)) / 4)


def test_ranks_leave_out_the_excluded():
    head = nn.Linear(1, 5, bias=False)
    head.weight.data = torch.tensor([[5.0], [4], [3], [2], [1]])
    exclude = torch.tensor([[-1, -1], [0, 1], [0, -1]])
    found = race.ranks(torch.ones(3, 1), head, torch.tensor([1, 2, 4]), 3, exclude)
    assert found.tolist() == [2, 1, math.inf]


def test_the_schedule_rises_and_falls():
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1.0), []
    schedule = warm_up_and_decay(optimizer, 5, warm_up=0.4)
    for _ in range(5):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == [0.5, 1, 0.75, 0.5, 0.25]


def test_training_ends_with_the_weights_of_the_best_validation(planned, tmp_path):
    config, model, seen = planned("catalogues").config, nn.Linear(1, 1, bias=False), []

    def validate():
        seen.append(model.weight.item())
        return [0.1, 0.5, 0.9, 0.2][len(seen) - 1]

    with trackexp.init("race", {}, tmp_path) as run:
        race.train(config, run, model, torch.ones(6, 1), lambda x: model(x).sum(), validate, {1, 3})
    assert len(set(seen)) == 4
    assert model.weight.item() == seen[2]


@pytest.mark.parametrize("task", ["beauty", "wn18rr"])
@pytest.mark.parametrize("loss", standings.CONTENDERS)
def test_each_contender_learns_each_task(run_of, task, loss):
    more = ["lr=0.02"] if task == "beauty" else []
    rows = run_of("catalogues", f"task={task}", f"loss={loss}", "precision=float32", *more).rows()
    assert rows[0]["validation_score"] < 0.1
    assert rows[-1]["test_top10"] > 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["task=beauty", "rank=4"], "it belongs to task=wn18rr"),
        (["task=wn18rr", "criterion.sparse_grad=true"], "adagrad unless it is fused"),
        (["loss=sampled_softmax", "criterion.negatives=0"], "negatives must be a positive"),
    ],
)
def test_refusals(run_of, given, message):
    with pytest.raises(ExperimentError, match=message):
        run_of("catalogues", *given)


EVENTS = "1 7\n1 3\n1 9\n1 4\n2 3\n2 4\n2 7\n2 20\n"
FACTS = ["007\t_is\t01\n01\t_has\t7\n", "7\t_is\t007\n", "01\t_is\t02\n"]


def histories(tmp_path, text):
    (path := tmp_path / "beauty.txt").write_bytes(text.encode())
    return catalogues.read_histories(path, 8, 5)


def graph(tmp_path, texts):
    paths = [tmp_path / f"{number}.txt" for number in range(3)]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text.encode())
    return catalogues.read_graph(paths, [2, 1, 1], 4, 2)


@pytest.mark.parametrize("saved", [str, lambda t: "\ufeff" + t.upper().replace("\n", " \r\n\r\n")])
def test_reading(tmp_path, saved):
    events, lengths, _ = histories(tmp_path, saved(EVENTS))
    assert (events.tolist(), lengths.tolist()) == ([2, 0, 3, 1, 0, 1, 2, 4], [4, 4])
    parts = graph(tmp_path, [FACTS[0], saved(FACTS[1]), FACTS[2]])[:3]
    assert [part.tolist() for part in parts] == [[[0, 0, 1], [1, 1, 2]], [[2, 0, 0]], [[1, 0, 3]]]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (histories, "", "it has 0 lines, and should have 8"),
        (histories, EVENTS.replace("1 9", "1,9"), "line 3 is not `user item`"),
        (histories, EVENTS.replace("1 9", "1 9.0"), "line 3 needs two whole numbers"),
        (histories, EVENTS.replace("1 9\n1 4\n2 3", "2 3\n1 9\n1 4"), "user 1 needs 4 or more"),
        (histories, EVENTS.replace("20", "9"), "it has 4 items, and should have 5"),
        (graph, [FACTS[0], "7\t_is\n", FACTS[2]], "1.txt is damaged: line 1 is not `head"),
        (graph, [FACTS[1] * 2, *FACTS[1:]], "it has 1 distinct facts"),
        (graph, [*FACTS[:2], "1\t_is\t2\n"], "it has 5 entities .whose leading zeros count"),
    ],
)
def test_damaged_files(tmp_path, read, content, message):
    with pytest.raises(DamagedDataError, match=message):
        read(tmp_path, content)


def test_the_time_to_the_target_is_that_of_the_first_crossing():
    curve = pd.DataFrame({"train_seconds": [0, 2, 4, 6], "validation_score": [0.1, 0.5, 0.2, 0.9]})
    assert [standings.seconds_to(x, curve) for x in (0.05, 0.4, 0.55)] == pytest.approx([0, 1.5, 5])
    assert math.isnan(standings.seconds_to(1, curve))


def test_no_seed_is_added_before_every_option_has_been_tried(run_of, tmp_path):
    composer, given = Composer("language"), ["profile=quick", f"runs_dir={tmp_path / 'runs'}"]
    seeds, best = declared.stages(composer, given)[0]["seeds"], {}
    for samples in (16, 256):
        assert seeds.jobs(composer, given) == []
        run = run_of("language", "loss=retrieval_cross_entropy", f"criterion.samples={samples}")
        best[samples] = max(row["validation_score"] for row in run.rows())
    ((_, (run,)),) = seeds.jobs(composer, given)
    assert (run["seed"], run["criterion"]) == (1, {"samples": max(best, key=best.get)})


def test_another_choice_replaces_the_stored_one(tmp_path):
    for samples in (16, 64):
        label = {"profile": ["paper"], "optimizer": "adamw", "loss": "x", "seed": 1}
        label |= {"criterion.samples": samples, "criterion.negatives": None}
        label |= {"criterion.temperature": None}
        facts = {"stage": "seeds", "finished": True, "hardware": "a CPU", "threads": 2}
        tables = pd.DataFrame(label | facts), pd.DataFrame(label | {"step": 1})
        assert collect.store(*tables, tmp_path / "language") == ""
    assert pd.read_csv(tmp_path / "language" / "runs.csv")["criterion.samples"].tolist() == [64]


def test_a_timed_runs_peak_memory_is_its_own(command, tmp_path):
    """The first run's loss leaves 400 MB behind in its process."""
    (tmp_path / "hoard.py").write_text(
        "import torch\nkept = []\n"
        "def loss(input, weight, target, linear_bias, megabytes):\n"
        "    kept.append(torch.ones(0 if kept else megabytes * 250_000))\n"
        "    return (input @ weight.T).square().mean()\n"
    )
    given = ["profile=quick", "steps=1", "alone=true", "fused_criterion=hoard.loss"]
    done = command("experiments.language", "-m", *given, "criterion.megabytes=400,0")
    assert done.returncode == 0, done.stderr
    runs = trackexp.records(tmp_path / "runs")
    peaks = {run.config["criterion"]["megabytes"]: run.rows()[-1]["peak_bytes"] for run in runs}
    assert peaks[400] - peaks[0] > 3e8


def test_the_race_is_published_beside_the_results_of_release_0_1_0(command, tmp_path):
    results = tmp_path / "results" / "quick"
    shutil.copytree(Path(__file__).with_name("language-0.1.0"), results / "language")
    publish.publish(results, tmp_path / "figures")
    released = (results / "language" / "table.csv").read_text()
    assert pd.read_csv(results / "language" / "table.csv")["final_accuracy"].tolist() == [0.4, 0.3]

    done = command("scripts.reproduce", "language", "profile=quick")
    assert done.returncode == 0, done.stderr
    assert (results / "language" / "table.csv").read_text() == released
    records = trackexp.records(tmp_path / "runs" / "quick")
    assert len(records) == 9
    table = pd.read_csv(results / "race.csv", index_col="loss")
    assert (table.index.tolist(), set(table["seeds"])) == (standings.CONTENDERS, {2})
    own = [run.rows() for run in records if run.config["loss"] == "cross_entropy"]
    row = table.loc["cross_entropy"]
    assert row["score"] == pytest.approx(
        (own[0][-1]["test_accuracy"] + own[1][-1]["test_accuracy"]) / 2
    )
    means = [(a["validation_score"] + b["validation_score"]) / 2 for a, b in zip(*own, strict=True)]
    opening = (results / "REPORT.md").read_text("utf-8").partition("## Terms")[0]
    assert f"{row['seconds_to_target']:.1f} s with cross entropy" in opening
    assert row["target"] == pytest.approx(0.98 * max(means))
    assert (tmp_path / "figures" / "quick" / "race.png").exists()
