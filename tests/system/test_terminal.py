"""The console is not the run."""

import os
import pty
import signal
from functools import partial

import pytest
from harness import COLD, Command, Run, assert_identical, in_bash, lines_in, open_as, piped_into

LONG = ("dataset=toy", "dataset.size=100")
slow = pytest.mark.slow


def training(run, devices, **options):
    settings = (*LONG, f"trainer.devices={devices}", f"run.dir={run.dir}")
    command = Command(*settings, env={"TOY_SLEEP_TRAIN": "0.03"}, **options)
    return command.until(lambda: lines_in(run.dir / "trace.jsonl") >= 2)


LOST = {
    "2>&1 | head -c 1": {"before": [partial(piped_into, "head", "-c1")]},
    ">/dev/full": {"before": [partial(open_as, "/dev/full", 1)]},
    ">/dev/full 2>&1": {"before": [partial(open_as, "/dev/full", 1, 2)]},
    ">&- 2>&- <&-": {"prefix": in_bash('"$@" >&- 2>&- <&-')},  # Python sees to that as it starts
}


def assert_saved(run):
    assert run.result["status"] == "interrupted"
    assert run.result["step"] == run.checkpoint("last")["global_step"] == len(run.trace) < 40


@pytest.mark.parametrize(
    ("output", "devices"),
    [
        ("2>&1 | head -c 1", 1),
        pytest.param("2>&1 | head -c 1", 2, marks=slow),
        *(
            pytest.param(output, devices, marks=slow)
            for output in (">/dev/full", ">/dev/full 2>&1", ">&- 2>&- <&-")
            for devices in (1, 2)
        ),
    ],
)
def test_a_lost_output_changes_nothing(output, devices, uninterrupted, tmp_path):
    if "/dev/full" in output and not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    settings, run = ("dataset=toy", f"trainer.devices={devices}"), Run(tmp_path / "run")
    command = Command(*settings, f"run.dir={run.dir}", **LOST[output])
    assert command.wait() == 0, command.output
    assert_identical(run, uninterrupted(*settings))


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_ctrl_c_ends_tee_too(devices, tmp_path):
    run = Run(tmp_path / "run")
    command = training(run, devices, before=[partial(piped_into, "tee", os.devnull)])
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait() == 130, command.output
    assert_saved(run)


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_closing_the_terminal_saves(devices, tmp_path):
    run, (terminal, device) = Run(tmp_path / "run"), pty.openpty()
    command = training(run, devices, before=[partial(open_as, os.ttyname(device), 0, 1, 2)])
    os.close(device)
    os.close(terminal)
    assert command.wait() == 128 + signal.SIGHUP
    assert_saved(run)


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_under_nohup_a_hangup_changes_nothing(devices, tmp_path):
    run = Run(tmp_path / "run")
    command = training(run, devices, prefix=("nohup", *COLD))
    os.killpg(command.process.pid, signal.SIGHUP)
    assert command.wait() == 0, command.output
    assert run.result["status"] == "finished"
