"""One writer in a folder, without file locks, and across machines."""

import errno
import fcntl
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from harness import Command, Run, assert_identical, lines_in

from samestep.errors import Displaced, UserError
from samestep.reporting.history import History, TrainedBatch
from samestep.resume import shards
from samestep.resume.store import Store
from samestep.runs import listing
from samestep.system import files, leases

# It holds the lease as a process on another machine would, whose death cannot be seen from here.
ELSEWHERE = """
import socket, sys, time
from pathlib import Path
socket.gethostname = lambda: "another-node"
from samestep.system import leases
leases.DURATION, leases.HEARTBEAT = 4, 0.2
with leases.holding(Path(sys.argv[1])):
    print(flush=True)
    time.sleep(600)
"""

OLD, NEW = "a" * 32, "b" * 32  # the tokens of two holders


@pytest.fixture
def other_node(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "DURATION", 4)
    with subprocess.Popen(
        [sys.executable, "-c", ELSEWHERE, tmp_path / "run"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.slow
def test_a_live_holder_keeps_the_folder_and_a_dead_one_loses_it(other_node, train, tmp_path, caplog):
    with pytest.raises(UserError, match="Another process is training"):
        train("dataset=toy", dir=tmp_path / "run")
    assert leases.is_held(tmp_path / "run")
    other_node.kill()
    other_node.wait()
    assert train("dataset=toy", dir=tmp_path / "run").result["status"] == "finished"
    assert "no sign of life" in caplog.text and not leases.is_held(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("left", [b"", b"\0" * 40, b"another-node\n1\nword\n"])
def test_whatever_a_dead_holder_has_left_expires_and_one_waiter_at_a_time_goes_on(left, tmp_path):
    (tmp_path / "cache.lease").write_bytes(left)
    inside, barrier = [], threading.Barrier(8)

    def wait(number):
        barrier.wait()
        with leases.turn(tmp_path / "cache", duration=1.5):
            inside.append(number)
            time.sleep(0.02)
            inside.append(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(wait, range(8)))
    assert inside[::2] == inside[1::2] and sorted(inside[::2]) == list(range(8))
    assert not list(tmp_path.glob("cache*"))


def test_a_holder_that_was_killed_here_frees_the_folder_before_it_is_reaped(tmp_path):
    script = ELSEWHERE.replace('socket.gethostname = lambda: "another-node"', "")
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        with leases.holding(tmp_path) as lease:
            assert not lease.was_taken_over


def test_a_holder_goes_on_touching_after_the_file_server_was_away(tmp_path, monkeypatch):
    failures, touched = [OSError(errno.EIO, "away")] * 3, threading.Event()

    def utime(path):
        if failures:
            raise failures.pop()
        touched.set()

    monkeypatch.setattr(leases, "HEARTBEAT", 0.01)
    monkeypatch.setattr(os, "utime", utime)
    with leases.holding(tmp_path):
        assert touched.wait(60)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, 524])
def test_a_file_system_without_locks(number, train, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, "no locks here")

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, refuse)
    train("dataset=toy", dir=tmp_path / "run", stop_at="train after 3")
    assert train("dataset=toy", dir=tmp_path / "run").result["status"] == "finished"
    assert [row[1] for row in listing.rows(tmp_path)] == ["finished"]


@pytest.mark.parametrize("moment", ["before", "while writing", "before the rename"])
def test_a_holder_that_has_lost_the_folder_completes_no_write(moment, tmp_path, monkeypatch):
    def take_over():
        files.raise_fence(tmp_path, NEW)
        (tmp_path / "file").write_text("the new holder's")

    def taking_over(path, target):
        take_over()
        os.replace(path, target)

    files.raise_fence(tmp_path, OLD)
    if moment == "before":
        take_over()
    if moment == "before the rename":
        monkeypatch.setattr(type(tmp_path), "replace", taking_over)
    with (
        files.fenced(tmp_path, OLD),
        pytest.raises(Displaced),
        files.atomic_write(tmp_path / "file") as file,
    ):
        file.write(b"the old one's")
        if moment == "while writing":
            take_over()
    assert (tmp_path / "file").read_text() == "the new holder's"


def write_history(folder):
    with closing(History(folder)) as history:
        history.open(epoch=0, batch=1, unwritten={"rows": [], "step": 1})
        for step in (1, 2):
            history.record(TrainedBatch(step, 0, step, {}, lr=0.1, terms={"loss": 1.0}))


def write_checkpoint(folder):
    with files.atomic_write(folder / "last.ckpt", keep_old_as=folder / "previous.ckpt") as file:
        file.write(b"the old holder's")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a displaced process ends with its files open
@pytest.mark.parametrize(
    "work",
    [
        write_history,
        write_checkpoint,
        lambda folder: files.link(folder / "metrics.csv", folder / "best-new.ckpt"),
        lambda folder: files.delete(folder.glob("best-*.ckpt")),
        lambda folder: shards.discard_others(folder, kept=[]),
    ],
    ids=["history", "checkpoint", "link", "delete", "shards"],
)
def test_a_holder_that_is_paused_at_any_line_leaves_the_next_one_s_files_alone(work, tmp_path, monkeypatch):
    def contents():
        visible = (path for path in folder.glob("[!.]*") if path.name != "best-old.ckpt")
        return {path.name: path.is_file() and path.read_bytes() for path in visible}

    def take_over_at_the_line(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("samestep."):
            return None
        if event == "line" and next(lines) == paused_at:
            with files.fenced(folder, NEW):
                files.raise_fence(folder, NEW)
                for name in ("metrics.csv", "trace.jsonl", "best-new.ckpt", "last.ckpt"):
                    files.write_text(folder / name, trace + "the new holder's\n")
                (folder / "shards-000009-0123abcd").mkdir()
            left.update(contents())
        return take_over_at_the_line

    trace = "".join(
        f'{{"step": {n}, "epoch": 0, "batch": {n}, "loss": 1, "samples": {{}}}}\n' for n in range(2)
    )
    for paused_at in itertools.count():
        (folder := tmp_path / str(paused_at)).mkdir()
        (folder / "metrics.csv").write_text("step,epoch\n0,0\n")
        (folder / "trace.jsonl").write_text(trace)
        (folder / "best-old.ckpt").touch()
        (folder / "last.ckpt").touch()
        lines, left, earlier = itertools.count(), {}, sys.gettrace()
        files.raise_fence(folder, OLD)
        with files.fenced(folder, OLD), suppress(Displaced):
            sys.settrace(take_over_at_the_line)
            try:
                work(folder)
            finally:
                sys.settrace(earlier)
        if not left:  # the work has no more lines than that
            break
        assert contents() == left, paused_at
    assert paused_at > 0


def test_a_holder_that_has_lost_the_folder_sets_no_checkpoint_aside(tmp_path):
    store = Store(tmp_path)
    store.best.write_text("damaged")
    files.raise_fence(tmp_path, NEW)
    with files.fenced(tmp_path, OLD), pytest.raises(Displaced):
        store.has_best()
    assert store.best.read_text() == "damaged"


@pytest.mark.parametrize("state", ["usual", "without hard links", "killed between the link and the rename"])
def test_the_last_checkpoint_becomes_the_previous_one(state, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    (tmp_path / "last.ckpt").write_text("earlier")
    if state == "without hard links":
        monkeypatch.setattr(os, "link", refuse)
    elif state != "usual":
        os.link(tmp_path / "last.ckpt", tmp_path / "previous.ckpt")
    write_checkpoint(tmp_path)
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"last.ckpt": "the old holder's", "previous.ckpt": "earlier"}


def rename_host():
    socket.gethostname = lambda: "localhost"


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_that_wakes_after_a_takeover_changes_nothing(devices, train, tmp_path, quick_clock):
    run, settings = Run(tmp_path / "run"), ("dataset=toy", "dataset.size=100", f"trainer.devices={devices}")
    sleeper = Command(*settings, f"run.dir={run.dir}", before=[rename_host], env={"TOY_SLEEP_TRAIN": "0.1"})
    sleeper.until(lambda: lines_in(run.dir / "trace.jsonl") >= 2)
    os.killpg(sleeper.process.pid, signal.SIGSTOP)
    try:
        train(*settings, dir=run.dir, stop_at="train after 9")
        before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    finally:
        os.killpg(sleeper.process.pid, signal.SIGCONT)
    assert sleeper.wait() == 1 and "Another process has taken" in sleeper.output, sleeper.output
    assert {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()} == before
    assert_identical(train(*settings, dir=run.dir), train(*settings))
