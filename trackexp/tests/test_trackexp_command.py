"""`trackexp ls`, `show` and `export`."""

import csv
import io
import json
import math
import shutil
from pathlib import Path

import pytest

import trackexp


def write(root, config, *rows, name="a"):
    with trackexp.init(name, config, root) as run:
        for row in rows:
            run.log(row)
    return run


def cells(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_ls(tmp_path, cli):
    first = write(tmp_path, {"lr": 1.2e-6, "same": 1}, {"loss": 9.0, "top": 1}, {"loss": 0.123451})
    second = write(tmp_path, {"lr": 1.4e-6, "same": 1}, {"loss": 0.123462})
    assert [line.split() for line in cli("ls", tmp_path).out.splitlines()] == [
        ["run_id", "name", "status", "lr", "loss", "top", "step"],
        [first.run_id, "a", "finished", "1.2e-06", "0.12345", "1", "1"],
        [second.run_id, "a", "finished", "1.4e-06", "0.12346", "0"],
    ]
    assert "No such file" in cli("ls", tmp_path / "absent").err


def test_ls_fits_the_terminal(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for seed in range(2):
        derived = {f"path{index}": f"{'long/' * 20}{seed}" for index in range(20)}
        run = write(tmp_path, {"seed": seed} | derived, {f"metric{i}": 0.5 for i in range(20)})
    write(tmp_path, {"width": 3}, name="other")
    lines = cli("ls", tmp_path).out.splitlines()
    assert max(map(len, lines)) <= 80
    assert {"seed", "metric0"} < set(lines[0].split())
    assert run.run_id in cli("show", lines[2].split()[0], tmp_path).out
    assert {"path19", "metric19"} < set(cli("ls", tmp_path, "--wide").out.split())


def test_show_is_a_summary(tmp_path, cli):
    run = write(tmp_path, {"model": {"lr": 1.2e-6}}, *({"x": x} for x in (math.nan, 5, 1, 2)))
    lines = [line.split() for line in cli("show", run.run_id[-8:], tmp_path).out.splitlines()]
    assert ["model.lr", "1.2e-06"] in lines
    assert lines[-1] == ["x", "2", "3", "1", "5", "4"]
    assert "numpy" not in str(lines)
    assert "0 runs" in cli("show", "nothing", tmp_path).err


def test_an_exact_id_wins(tmp_path, cli):
    run = write(tmp_path, {})
    shutil.copytree(run.path, f"{run.path}-copy")
    assert not cli("show", run.run_id, tmp_path).failed
    assert "2 runs" in cli("show", run.run_id[-8:], tmp_path).err


@pytest.mark.parametrize(
    "damage", ["foreign", "list", "attempts", "config", "unreadable", "metrics", "no metrics"]
)
def test_one_bad_folder_hides_no_other_run(tmp_path, cli, monkeypatch, damage):
    good, bad = (write(tmp_path, {"seed": seed}, {"x": 0.25}) for seed in range(2))
    meta = json.loads((bad.path / "meta.json").read_text())
    metas = {"foreign": {"a": 1}, "list": [], "attempts": meta | {"attempts": []}}
    metas["config"] = meta | {"config": None}
    if damage in metas:
        (bad.path / "meta.json").write_text(json.dumps(metas[damage]))
    elif damage == "metrics":
        (bad.path / "metrics.jsonl").write_text("nonsense\n")
    elif damage == "no metrics":
        (bad.path / "metrics.jsonl").unlink()
    else:  # Permissions do not stop root, who may run the tests.
        read = Path.read_bytes

        def refuse(path):
            if path.parent == bad.path:
                raise PermissionError(13, "Permission denied", str(path))
            return read(path)

        monkeypatch.setattr(Path, "read_bytes", refuse)
    for command in (["ls"], ["export"], ["compare", "--metric", "x", "--by", "seed"]):
        result = cli(command[0], tmp_path, *command[1:])
        assert not result.failed
        assert "0.25" in result.out
        assert bad.run_id in result.err
    assert "0.25" in cli("show", good.run_id, tmp_path).out
    with pytest.warns(UserWarning, match=bad.run_id):
        assert trackexp.read_metrics(tmp_path)["run_id"].tolist() == [good.run_id]


def test_export_keeps_every_value(tmp_path, cli):
    config = {"seed": 2**64 - 1, "x": "same", "x.config": 1}
    write(tmp_path, config, {"x": math.nan, "n": 2**53 + 1}, {"x": -1 / 3}, name="=1+1")
    write(tmp_path, {})
    wanted = ["name", "seed", "x.config.config", "x.config", "step", "x", "n"]
    assert [[row[key] for key in wanted] for row in cells(cli("export", tmp_path).out)] == [
        ["'=1+1", str(2**64 - 1), "same", "1", "0", "nan", str(2**53 + 1)],
        ["'=1+1", str(2**64 - 1), "same", "1", "1", str(-1 / 3), ""],
        ["a", "", "", "", "", "", ""],
    ]


def test_export_of_no_runs(tmp_path, cli):
    assert cli("export", tmp_path).out == "run_id,name,status,step\n"


def test_control_characters_reach_files_but_no_terminal(tmp_path, cli):
    text = "a\x1b[2J\x9b\rb"
    run = write(tmp_path, {text: text, "list": [text]}, {f"{text}!": 1}, name=text)
    compare = ["compare", tmp_path, "--by", text, "--metric", f"{text}!"]
    for command in (
        ["export", tmp_path],
        ["ls", tmp_path],
        ["show", run.run_id, tmp_path],
        compare,
    ):
        out = cli(*command).out
        assert r"a\x1b[2J" in out
        assert out.replace("\n", "").isprintable()
    cli("export", tmp_path, "-o", tmp_path / "all.csv")
    assert cells((tmp_path / "all.csv").read_bytes().decode())[0][text] == text


@pytest.mark.parametrize(
    ("conditions", "seeds"),
    [
        ("opt.lr=1e-3", "0"),
        ("on=true", "02"),
        ("on=True opt.lr=1", "2"),
        ("seed=0,1", "01"),
        ("seed=0 seed=2", "02"),
        ("opt.lr=null", "1"),
        ("size=[1,2]", "1"),
    ],
)
def test_where(tmp_path, cli, conditions, seeds):
    for seed, lr in enumerate((0.001, None, 1.0)):
        write(tmp_path, {"seed": seed, "opt": {"lr": lr}, "on": seed != 1, "size": [seed, 2]})
    rows = cells(cli("export", tmp_path, "--where", *conditions.split()).out)
    assert "".join(row["seed"] for row in rows) == seeds


@pytest.mark.parametrize(
    ("condition", "message"),
    [("sed=0", "Did you mean 'seed'"), ("seed=1", "there is 0"), ("seed", "takes KEY=VALUE")],
)
def test_a_bad_filter_is_named(tmp_path, cli, condition, message):
    write(tmp_path, {"seed": 0})
    result = cli("ls", tmp_path, "--where", condition)
    assert result.failed
    assert message in result.err


def test_show_takes_a_runs_folder(tmp_path, cli):
    with trackexp.init("a", root=tmp_path / "elsewhere") as run:
        pass
    assert cli("show", run.path).out.split()[:2] == ["run_id", run.run_id]
