"""The promises that only real processes can break."""

import json
import os
import subprocess
import sys

import pytest

import trackexp

WRITER = """
with trackexp.init("writer", root=root, resume=True) as run:
    for step in range(10**6):
        run.log({f"metric{i}": step for i in range(300)}, step)
        print(step, flush=True)
"""


def start(code, root):
    command = [sys.executable, "-c", f"import sys, trackexp; root = sys.argv[1]\n{code}", root]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_reader_beside_a_writer_that_is_then_killed(tmp_path):
    with start(WRITER, tmp_path) as writer:
        try:
            for _ in range(5):
                returned = int(writer.stdout.readline())
                (record,) = trackexp.records(tmp_path)
                rows = record.rows()
                assert record.status == "running"
                assert len(rows) > returned
                assert all(row["metric299"] == step for step, row in enumerate(rows))
        finally:
            writer.kill()
        # The writer may have been killed before it printed anything more.
        returned = max([returned, *map(int, writer.stdout)])
    (record,) = trackexp.records(tmp_path)
    assert record.status == "killed"
    assert len(record.rows()) > returned

    # The kill may have cut a line anywhere or not at all, so a known cut takes its place.
    metrics = record.path / "metrics.jsonl"
    *whole, _ = metrics.read_text().split("\n")
    metrics.write_text("\n".join([*whole, '{"metric0":1,"step":99']))
    count = len(whole)
    assert len(record.rows()) == count
    with trackexp.init("writer", root=tmp_path, resume=True) as run:
        run.log({"metric0": -1})
    lines = metrics.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(count + 1))


@pytest.mark.parametrize("resume", [False, True])
def test_runs_that_start_at_once(tmp_path, resume):
    trackexp.init("same", root=tmp_path).finish(KeyboardInterrupt())
    code = f"""
import os
print(flush=True); input()
with trackexp.init("same", root=root, resume={resume}) as run:
    run.log({{"pid": os.getpid()}}, 0)
"""
    children = [start(code, tmp_path) for _ in range(8)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    for child in children:
        child.communicate()
    assert len(trackexp.records(tmp_path)) == 9 - resume
    assert sorted(trackexp.read_metrics(tmp_path)["pid"]) == sorted(child.pid for child in children)


def test_a_full_disk(tmp_path):
    # A limit on file sizes makes a write stop part-way and then fail, as a full disk does.
    # The config puts meta.json over the limit too, however few packages it lists.
    code = """
import resource
with trackexp.init("full", {"padding": "x" * 1000}, root) as run:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    for step in range(1000):
        try:
            run.log({"x": 0.123}, step)
        except OSError:
            print(step, flush=True)
            raise
"""
    with start(code, tmp_path) as child:
        failed_at = int(child.stdout.read())
    (record,) = trackexp.records(tmp_path)
    assert (child.returncode, record.status) == (1, "killed")
    lines = (record.path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(failed_at))


def test_reading_in_the_writers_own_process_does_not_end_it(tmp_path):
    with trackexp.init("own", root=tmp_path):
        trackexp.read_runs(tmp_path)
        with start("print(trackexp.records(root)[0].status)", tmp_path) as reader:
            assert reader.stdout.read() == "running\n"


def test_importing_loads_neither_torch_nor_pandas():
    with start("print(*sys.modules)", os.devnull) as child:
        assert not {"torch", "pandas", "numpy"} & set(child.stdout.read().split())
