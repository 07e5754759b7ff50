"""Real commands, real signals."""

import os
import signal
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest
import toy
from harness import Command, Run, assert_identical, lines_in

from samestep.errors import RunError, Stopped
from samestep.runs import listing

LONG = ("dataset=toy", "dataset.size=100", "trainer.devices=2", "loader.num_workers=1")
QUICK = [(SIGTERM, "group")]
CASES = [
    pytest.param(
        number,
        target,
        marks=[] if (number, target) in QUICK else pytest.mark.slow,
        id=f"{number.name}-{target}",
    )
    for number in (SIGTERM, SIGINT, SIGUSR1, SIGHUP)
    for target in ("parent", "rank", "group")
]


def training(run, *overrides, pause="0.05"):
    command = Command(*LONG, f"run.dir={run.dir}", *overrides, env={"TOY_SLEEP_TRAIN": pause})
    return command.until(lambda: lines_in(run.dir / "trace.jsonl") >= 2)


def send(command, number, target):
    if target == "group":
        os.killpg(command.process.pid, number)
    else:
        os.kill(command.process.pid if target == "parent" else command.ranks()[-1].pid, number)


@pytest.mark.parametrize(("number", "target"), CASES)
def test_a_signal_saves_once_and_leaves_nothing(number, target, train, uninterrupted, tmp_path):
    run = Run(tmp_path / "run")
    command = training(run)
    assert run.result["status"] == "running"
    send(command, number, target)
    assert command.wait() == 128 + number, command.output
    assert "Traceback" not in command.output and command.output.count("Stopped.") == 1
    assert run.result["status"] == "interrupted"
    assert run.result["step"] == run.checkpoint("last")["global_step"] == len(run.trace)
    assert run.checkpoint("previous")["global_step"] == 0
    assert_identical(train(*LONG, dir=run.dir), uninterrupted(*LONG))


def test_a_second_ctrl_c_exits_at_once(tmp_path, notes):
    run = Run(tmp_path / "run")
    command = Command(*LONG, f"run.dir={run.dir}", env={"TOY_SLEEP_TRAIN": "1000"})
    command.until(lambda: lines_in(tmp_path / "reads") and "train" in (tmp_path / "reads").read_text())
    send(command, SIGINT, "group")
    with pytest.raises(AssertionError, match="timed out"):  # the first one waits for the step
        command.until(lambda: False, timeout=1)
    send(command, SIGINT, "group")
    assert command.wait(timeout=60, linger=10) == 130


@pytest.mark.slow
def test_a_live_run_is_locked_until_its_parent_is_killed(train, uninterrupted, tmp_path):
    run = Run(tmp_path / "run")
    command = training(run, pause="0.3")
    with pytest.raises(RunError, match="Another process is training"):
        train(*LONG[:2], dir=run.dir)
    send(command, SIGKILL, "parent")
    assert command.wait(linger=10) == -9
    assert [row[1] for row in listing.rows(tmp_path)] == ["interrupted"]
    assert_identical(train(*LONG, dir=run.dir), uninterrupted(*LONG))


@pytest.mark.slow
def test_when_a_rank_is_killed_the_others_release_the_run(train, tmp_path):
    settings = ("dataset=toy", "trainer.devices=2", "loader.num_workers=1")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 7", how="SIGKILL")
    assert run.result["step"] == 5
    assert_identical(train(*settings, dir=run.dir), train(*settings))


@pytest.mark.slow
def test_a_long_validation_does_not_hold_a_stop_up(train, notes, tmp_path):
    run = train("dataset=toy", "dataset.val=1000", dir=tmp_path / "run", stop_at="validating after 5")
    assert (
        sum(line.startswith("val") for line in notes("reads")) == 8 + 2 * 5
    )  # the check of best.metric, and two batches
    assert run.result["step"] == 5


@pytest.mark.slow
def test_max_time_stops_like_a_signal_and_counts_anew_at_each_start(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_SLEEP_TRAIN", "0.02")
    run, steps = Run(tmp_path / "run"), [0]
    while steps[-1] < 4:
        with pytest.raises(Stopped) as stop:
            train("dataset=toy", "dataset.size=100", "trainer.max_time=00:00:00:01", dir=run.dir)
        assert stop.value.exit_code == 143 and run.result["status"] == "interrupted"
        steps.append(run.result["step"])
    monkeypatch.delenv("TOY_SLEEP_TRAIN")
    assert_identical(
        train("dataset=toy", "dataset.size=100", dir=run.dir), train("dataset=toy", "dataset.size=100")
    )
    assert signal.getsignal(SIGTERM) is signal.SIG_DFL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "signals", "code"), [("reading", [SIGTERM], 143), ("training", [SIGINT] * 2, 130)]
)
def test_one_device_exits_at_once_also_within_a_call_into_c(when, signals, code, tmp_path, notes):
    target = (
        "dataset._target_=toy.broken.stuck_data" if when == "reading" else "model._target_=toy.broken.Stuck"
    )
    command = Command("dataset=toy", target).until(lambda: lines_in(tmp_path / "stuck"))
    for number in signals:
        with pytest.raises(AssertionError, match="timed out"):
            command.until(lambda: False, timeout=0.5)
        send(command, number, "parent")
    assert command.wait(timeout=60) == code


def test_a_signal_after_the_last_batch_is_not_lost(train, tmp_path, monkeypatch):
    monkeypatch.setattr(toy.Net, "on_test_end", lambda _: os.kill(os.getpid(), SIGTERM))
    with pytest.raises(Stopped):  # so that `train.py && next` does not go on
        train("dataset=toy", dir=tmp_path / "run")
    assert Run(tmp_path / "run").result["status"] == "finished"
