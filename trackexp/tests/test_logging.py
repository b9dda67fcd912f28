"""What is logged comes back, through the library and through the command."""

import json
import math
import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import trackexp


def only(root):
    (record,) = trackexp.records(root)
    return record


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"bare {word}"))


def test_numbers_come_back_as_they_were(tmp_path):
    torch = pytest.importorskip("torch")
    given = {
        "nan": math.nan,
        "up": math.inf,
        "down": np.float32("-inf"),
        "third": 1 / 3,
        "large": np.int64(2**62 + 1),
        "tensor": torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True),
    }
    with trackexp.init("a", {"clip": math.inf, "word": "NaN"}, tmp_path) as run:
        run.log(given, step=np.int32(3))
    (row,) = only(tmp_path).rows()
    assert math.isnan(row.pop("nan"))
    assert row == {
        "up": math.inf,
        "down": -math.inf,
        "third": 1 / 3,
        "large": 2**62 + 1,
        "tensor": 0.5,
        "step": 3,
    }
    assert only(tmp_path).config == {"clip": math.inf, "word": "NaN"}
    assert strict_json((run.path / "meta.json").read_text())["format_version"] == 1
    assert strict_json((run.path / "metrics.jsonl").read_text())["step"] == 3


def test_tables(tmp_path):
    assert list(trackexp.read_runs(tmp_path)) == ["run_id", "name", "status"]
    assert list(trackexp.read_metrics(tmp_path)) == ["run_id", "step"]
    with trackexp.init("a", {"name": "inner", "optimizer": {"lr": 0.1}}, tmp_path) as run:
        run.log({"loss": 2.0})
        run.log({"loss": 1.0})
        run.log({"accuracy": 0.5}, step=1)
        assert only(tmp_path).status == "running"
    assert trackexp.read_runs(tmp_path).to_dict("records") == [
        {
            "run_id": run.run_id,
            "name": "a",
            "status": "finished",
            "config.name": "inner",
            "optimizer.lr": 0.1,
        }
    ]
    wanted = pd.DataFrame(
        {"run_id": run.run_id, "step": [0, 1], "loss": [2.0, 1.0], "accuracy": [None, 0.5]}
    )
    pd.testing.assert_frame_equal(trackexp.read_metrics(tmp_path), wanted)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"a": "text"}, "'a' must be a number, not str"),
        ({"a": np.ones(2)}, "'a' must be one number"),
        ({"step": 1}, "'step' cannot be"),
    ],
)
def test_a_bad_metric_is_named_and_writes_nothing(tmp_path, metrics, message):
    with (
        trackexp.init("a", root=tmp_path) as run,
        pytest.raises((TypeError, ValueError), match=message),
    ):
        run.log({"good": 1} | metrics)
    assert only(tmp_path).rows() == []
    with pytest.raises(ValueError, match="has ended"):
        run.log({"good": 1})


def test_a_bad_config_leaves_no_run(tmp_path):
    with pytest.raises(TypeError, match=r"config\.model\.act is a object"):
        trackexp.init("a", {"model": {"act": object()}}, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_name_is_never_a_path(tmp_path):
    with trackexp.init("../../x\n", root=tmp_path / "runs") as run:
        assert run.path.parent == tmp_path / "runs"
    assert only(tmp_path / "runs").name == "../../x\n"


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError("x"), "failed"), (KeyboardInterrupt(), "killed")]
)
def test_resume(tmp_path, error, status):
    def first_attempt():
        with trackexp.init("a", {"seed": 0, "k": (1, 2)}, tmp_path) as run:
            run.log({"loss": 3, "stale": 1}, step=1)
            run.log({"loss": 2, "stale": 1}, step=2)
            raise error

    with pytest.raises(type(error)):
        first_attempt()
    first = only(tmp_path)
    assert first.status == status
    with trackexp.init("a", {"seed": 1, "k": [1, 2]}, tmp_path, resume=True) as other:
        assert not other.resumed
    with trackexp.init("a", {"k": [1, 2], "seed": 0}, tmp_path, resume=True) as run:
        assert (run.resumed, run.path) == (True, first.path)
        with trackexp.init("a", first.config, tmp_path, resume=True) as twin:
            assert twin.path != run.path
        run.log({"loss": 1}, step=2)
    assert first.rows() == [{"loss": 3, "stale": 1, "step": 1}, {"loss": 1, "step": 2}]
    with trackexp.init("a", first.config, tmp_path, resume=True) as after_the_end:
        assert not after_the_end.resumed


def test_timers(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    run = trackexp.init("a", root=tmp_path)
    for _ in range(2):
        with run.timer("train"):
            clock[0] += 1
            with run.timer("loss"), run.timer("train"):
                clock[0] += 10
        clock[0] += 100
    with run.timer("train"):
        clock[0] += 5
        run.log({})
    run.finish(KeyboardInterrupt())
    with trackexp.init("a", root=tmp_path, resume=True) as run:
        with run.timer("loss"):
            clock[0] += 1
        run.log({})
    assert only(tmp_path).rows() == [
        {"train_seconds": 27, "loss_seconds": 20, "step": 0},
        {"train_seconds": 27, "loss_seconds": 21, "step": 1},
    ]


def test_timers_wait_for_the_gpu(tmp_path, monkeypatch):
    torch, waits = pytest.importorskip("torch"), []
    with trackexp.init("a", root=tmp_path) as run, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "synchronize", lambda: waits.append("wait"))
        with run.timer("train"):
            waits.append("work")
    assert waits == ["wait", "work", "wait"]


def test_provenance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_TOKEN", "not-to-be-stored")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)  # It may ask for signed commits.
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    (tmp_path / "new.py").touch()
    monkeypatch.setattr(sys, "orig_argv", ["train", "-x"])
    trackexp.init("a").finish()
    (attempt,) = only("runs").meta["attempts"]
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert attempt["git"] == {"commit": commit, "dirty": True}
    assert (attempt["command"], attempt["packages"]["pandas"]) == (["train", "-x"], pd.__version__)
    assert "not-to-be-stored" not in (only("runs").path / "meta.json").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n"),
        lambda b: b"\n" + b + b"\n",
        bytes.rstrip,
        lambda b: b.replace(b"\n", b"\r"),
        lambda b: b.replace(b'":', b'": ').rstrip(),
    ],
)
def test_files_saved_by_an_editor(tmp_path, change):
    run = trackexp.init("a", root=tmp_path)
    run.log({"x": 1})
    run.finish(KeyboardInterrupt())
    for path in (run.path / "metrics.jsonl", run.path / "meta.json"):
        path.write_bytes(change(path.read_bytes()))
    with trackexp.init("a", root=tmp_path, resume=True) as run:
        run.log({"x": 2})
    assert only(tmp_path).rows() == [{"x": 1, "step": 0}, {"x": 2, "step": 1}]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", '{"step":0}\nnonsense\n', "line 2 is not JSON"),
        ("metrics.jsonl", '{"x":"n/a","step":0}\n', "metrics.jsonl is damaged: .*'n/a'"),
        ("metrics.jsonl", '{"x":1}\n', "a row needs a step"),
        ("metrics.jsonl", '{"step":"1"}\n', "line 1: a row needs a step that is an integer"),
        ("metrics.jsonl", '{"x":[1],"step":1}\n', "line 1: a metric must be a number"),
        ("meta.json", '{"format_version": 1}', "it lacks attempts, config"),
        ("meta.json", '{"format_version": "1"}', "has format '1'"),
        ("meta.json", "{", "meta.json is damaged"),
        ("meta.json", '{"format_version": 2}', "has format 2"),
    ],
)
def test_damage_is_named(tmp_path, file, content, message):
    with trackexp.init("a", root=tmp_path) as run:
        pass
    (run.path / file).write_text(content)
    with pytest.raises(trackexp.FormatError, match=message):
        trackexp.read_metrics(tmp_path)


def test_the_default_step_follows_the_highest(tmp_path):
    run = trackexp.init("a", root=tmp_path)
    for loss in range(5):
        run.log({"loss": loss})
    run.log({"val": 9}, step=1)
    for loss in (5, 6):
        run.log({"loss": loss})
    run.log({"val": 8}, step=2)
    run.finish(KeyboardInterrupt())
    with trackexp.init("a", root=tmp_path, resume=True) as run:
        run.log({"loss": 7})
    assert [(row["step"], row["loss"]) for row in only(tmp_path).rows()] == [
        (i, i) for i in range(8)
    ]


def test_timers_can_be_assigned(tmp_path):
    with trackexp.init("a", root=tmp_path) as run:
        run.timers = {"train": 5.0}
        run.log({})
    assert only(tmp_path).rows() == [{"train_seconds": 5, "step": 0}]


def test_timers_wait_for_every_gpu_in_use(tmp_path, monkeypatch):
    torch, waits = pytest.importorskip("torch"), []
    with trackexp.init("a", root=tmp_path) as run, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "memory_reserved", lambda device: device % 2)
        patch.setattr(torch.cuda, "synchronize", lambda device=0: waits.append(device))
        with run.timer("train"):
            assert waits == [1, 3]


def test_a_timer_stops_if_its_wait_for_the_gpu_is_interrupted(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def interrupted():
        clock[0] += 1
        raise KeyboardInterrupt

    with trackexp.init("a", root=tmp_path) as run:
        with pytest.raises(KeyboardInterrupt), run.timer("train"):
            monkeypatch.setattr(trackexp._timers, "_settled_time", interrupted)
        clock[0] += 100
        run.log({})
    assert only(tmp_path).rows() == [{"train_seconds": 1, "step": 0}]


def test_large_integers_beside_gaps_keep_their_digits(tmp_path):
    for own in ({"seed": 2**62 + 1}, {}):
        with trackexp.init("a", own, tmp_path) as run:
            run.log(own)
    for read in (trackexp.read_runs, trackexp.read_metrics):
        assert int(read(tmp_path)["seed"][0]) == 2**62 + 1


def test_no_two_keys_share_a_column(tmp_path):
    trackexp.init(
        "a", {"a.b": 1, "a": {"b": 2}, "name": 3, "config": {"name": 4}}, tmp_path
    ).finish()
    trackexp.init("a", {"a.b": 5, "c.d": 6}, tmp_path).finish()
    table = trackexp.read_runs(tmp_path).fillna(0).drop(columns=["run_id", "name", "status"])
    assert table.to_dict("list") == {
        '"a.b"': [1, 5],
        "a.b": [2, 0],
        "config.config.name": [3, 0],
        "config.name": [4, 0],
        "c.d": [0, 6],
    }


@pytest.mark.parametrize("config", [{1: "a", "1": "b"}, {"x": {"$float": "NaN"}}])
def test_a_config_that_would_come_back_changed_is_refused(tmp_path, config):
    with pytest.raises(ValueError, match="key"):
        trackexp.init("a", config, tmp_path)


def test_a_root_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    trackexp.init("a", root="~/runs").finish()
    assert os.listdir() == ["home"]  # noqa: PTH208
    assert trackexp.records("~/runs") == trackexp.find("a", {}, "~/runs") != []
    with trackexp.init("a", root="./~/runs") as run:
        assert run.path.parent == tmp_path / "~/runs"
