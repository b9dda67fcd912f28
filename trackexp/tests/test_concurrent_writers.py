"""No thread, signal handler or forked child loses a value, hangs, or changes the status."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import trackexp


def test_threads(tmp_path):
    def work(thread):
        for index in range(10):
            with run.timer("shared"), run.timer(f"own{thread}"):
                run.note(**{f"note{thread}_{index}": index})
                run.log({"x": 10 * thread + index})
                assert trackexp.records(tmp_path)[0].status == "running"

    with trackexp.init("a", root=tmp_path) as run, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    (record,) = trackexp.records(tmp_path)
    assert sorted(row["x"] for row in record.rows()) == list(range(40))
    assert (len(record.meta["notes"]), len(record.meta["timers"])) == (40, 5)


def test_a_timer_runs_until_its_last_thread_leaves(tmp_path, monkeypatch):
    clock, entered, leave = [0.0], threading.Event(), threading.Event()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def later():
        with run.timer("load"):
            entered.set()
            leave.wait()

    with trackexp.init("a", root=tmp_path) as run, ThreadPoolExecutor() as pool:
        with run.timer("load"):
            clock[0] += 1
            pool.submit(later)
            entered.wait()
        clock[0] += 10
        leave.set()
    assert run.timers == {"load": 11}


def test_signal_handlers(tmp_path, program):
    code = """
import itertools
signals = []
def handler(*_):
    signals.append(number := len(signals) + 1)
    run.log({"signal": number})
    if number % 10 == 0:
        run.note(**{f"signal{number}": 1})
    if number < 200:
        signal.setitimer(signal.ITIMER_REAL, 2e-4)
signal.signal(signal.SIGALRM, handler)
with trackexp.init("a", root=root) as run:
    signal.setitimer(signal.ITIMER_REAL, 2e-4)
    for index in itertools.count():
        with run.timer("train"):
            run.log({"main": index})
        if index % 50 == 0:
            run.note(main=index)
        if len(signals) == 200:
            break
print(index)
"""
    last = int(program(code))
    (record,) = trackexp.records(tmp_path)
    rows = record.rows()
    assert [row["step"] for row in rows] == list(range(last + 1 + 200))
    assert [row["signal"] for row in rows if "signal" in row] == list(range(1, 201))
    assert [row["main"] for row in rows if "main" in row] == list(range(last + 1))
    assert len(record.meta["notes"]) == 21


@pytest.mark.parametrize("call", ["run.note(inner=1)", "run.note(inner=1), run.finish()"])
def test_a_signal_in_the_middle_of_a_note(tmp_path, program, call):
    program(f"""
run, fsync = trackexp.init("a", root=root), os.fsync
def interrupted(handle):
    os.fsync = fsync
    signal.raise_signal(signal.SIGUSR1)
os.fsync = interrupted
signal.signal(signal.SIGUSR1, lambda *_: ({call}))
run.note(outer=1)
""")
    (record,) = trackexp.records(tmp_path)
    assert record.meta["notes"] == {"inner": 1, "outer": 1}
    assert record.status == ("finished" if "finish" in call else "killed")


def test_forked_children(tmp_path, program):
    code = """
with trackexp.init("a", root=root) as run:
    for child in range(3):
        if not os.fork():
            run.note(**{f"child{child}": True})
            for index in range(500):
                run.log({"x": 500 * child + index})
            sys.exit(0)
    for child in range(3):
        os.wait()
    print(trackexp.records(root)[0].status)
    run.log({"x": 1500})
"""
    assert program(code) == "running"
    (record,) = trackexp.records(tmp_path)
    assert sorted(row["x"] for row in record.rows()) == list(range(1501))
    assert (record.status, len(record.meta["notes"])) == ("finished", 3)


def test_a_fork_while_a_thread_writes(tmp_path, program):
    program("""
import threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)
inside, forked, fsync = threading.Event(), threading.Event(), os.fsync
with trackexp.init("a", root=root) as run:
    os.fsync = lambda _: (inside.set(), forked.wait())
    threading.Thread(target=run.note, kwargs={"thread": 1}).start()
    inside.wait()
    os.fsync = fsync
    if not os.fork():
        run.note(child=1)
        os._exit(0)
    forked.set()
    os.wait()
""")
    assert trackexp.records(tmp_path)[0].meta["notes"] == {"thread": 1, "child": 1}


def test_a_child_that_dies_within_its_line(tmp_path, program):
    program("""
import resource
with trackexp.init("a", root=root) as run:
    if not os.fork():
        # The write stops after five bytes, and the child dies before it can take them back.
        resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5))
        sys.setprofile(lambda _, event, f: event == "c_return" and f.__name__ == "write" and os._exit(0))
        run.log({"x": 1}, 0)
    os.wait()
    assert (run.path / "metrics.jsonl").stat().st_size == 5
    run.log({"x": 2}, 1)
""")
    assert trackexp.records(tmp_path)[0].rows() == [{"x": 2, "step": 1}]
