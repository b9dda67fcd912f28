"""A run shows as running exactly while it has a writer, and is never resumed by guesswork."""

import errno
import fcntl
import os
import shutil

import pytest

import trackexp


def statuses(root):
    return [run.status for run in trackexp.records(root)]


def test_copying_its_folder_does_not_end_a_run(tmp_path, tmp_path_factory, program):
    with trackexp.init("a", root=tmp_path) as run:
        shutil.copytree(run.path, tmp_path_factory.mktemp("backup") / "copy")
        assert program("print(trackexp.records(root)[0].status)") == "running"
        assert program("print(trackexp.init('a', root=root, resume=True).resumed)") == "False"


def test_a_backup_beside_a_run_is_not_resumed_in_its_place(tmp_path):
    with trackexp.init("a", root=tmp_path) as run:
        shutil.copytree(run.path, f"{run.path}.backup")
    with trackexp.init("a", root=tmp_path, resume=True) as again:
        assert not again.resumed


def test_a_child_does_not_keep_its_killed_parent_running(program):
    code = """
(told, tell), (hold, release) = os.pipe(), os.pipe()
if not os.fork():
    run = trackexp.init("a", root=root)
    if not os.fork():
        os.write(tell, b".")
        os.read(hold, 1)
        run.log({"x": 1}, step=0)
        os.write(tell, b".")
    os._exit(0)
os.wait(), os.read(told, 1)
with trackexp.init("a", root=root, resume=True) as run:
    run.log({"x": 2}, step=0)
    os.write(release, b"."), os.read(told, 1)
print(run.resumed, trackexp.records(root)[0].rows())
"""
    assert program(code) == "True [{'x': 2, 'step': 0}]"


@pytest.fixture
def no_locks(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for module, name in ((fcntl, "lockf"), (fcntl, "flock"), (fcntl, "fcntl"), (os, "lockf")):
        monkeypatch.setattr(module, name, unsupported)


@pytest.mark.parametrize("locks", [True, False])
def test_a_dropped_run_is_killed_and_resumes(tmp_path, request, locks):
    if not locks:
        request.getfixturevalue("no_locks")
    run = trackexp.init("a", root=tmp_path)
    with run.timer("train"):
        run.log({"x": 1})
    del run
    assert statuses(tmp_path) == ["killed"]
    with trackexp.init("a", root=tmp_path, resume=True) as run:
        assert run.resumed


def test_a_handler_at_exit_can_finish_a_run(tmp_path, program):
    program(
        "import atexit; atexit.register(lambda: run.finish()); run = trackexp.init('a', root=root)"
    )
    assert statuses(tmp_path) == ["finished"]


@pytest.mark.usefixtures("no_locks")
def test_without_locks(tmp_path, program, cli):
    with trackexp.init("a", root=tmp_path) as run:
        run.log({"x": 1})
        assert statuses(tmp_path) == ["running"]
        assert program("print(trackexp.records(root)[0].status)") == "running"  # It has locks.
        assert "running or killed" in cli("show", run.run_id, tmp_path).out
        with pytest.warns(UserWarning, match="no locks, so it may be running"):
            other = trackexp.init("a", root=tmp_path, resume=True)
        assert not other.resumed
        other.finish(KeyError())
    assert statuses(tmp_path) == ["finished", "failed"]
    assert trackexp.read_metrics(tmp_path)["x"].tolist() == [1]
    with trackexp.init("a", root=tmp_path, resume=True) as again:
        assert again.path == other.path


@pytest.mark.usefixtures("no_locks")
def test_without_locks_one_of_two_resumes_a_run(tmp_path, monkeypatch):
    trackexp.init("a", root=tmp_path).finish(KeyError())
    write, rivals = trackexp._format.write_meta, []

    def after_a_rival(*arguments):
        monkeypatch.setattr(trackexp._format, "write_meta", write)
        rivals.append(trackexp.init("a", root=tmp_path, resume=True))
        write(*arguments)

    monkeypatch.setattr(trackexp._format, "write_meta", after_a_rival)
    with trackexp.init("a", root=tmp_path, resume=True) as run, rivals[0] as rival:
        assert (run.resumed, rival.resumed) == (True, False)


def test_a_start_that_fails_leaves_no_folder(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        trackexp.init("a", root=tmp_path)
    assert list(tmp_path.iterdir()) == []
