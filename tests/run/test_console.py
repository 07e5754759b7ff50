"""The console is not the run."""

import os
import pty
import signal

import pytest
from harness import Command, Run, assert_identical, in_bash, lines_in

LONG = ("dataset=toy", "dataset.size=100")
slow = pytest.mark.slow


def training(line, run, devices):
    settings = (*LONG, f"trainer.devices={devices}", f"run.dir={run.dir}")
    command = Command(*settings, prefix=in_bash(line), env={"TOY_SLEEP_TRAIN": "0.03"})
    return command.until(lambda: lines_in(run.dir / "trace.jsonl") >= 2)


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
def test_a_lost_output_changes_nothing(output, devices, train, tmp_path):
    if "/dev/full" in output and not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    settings, run = ("dataset=toy", f"trainer.devices={devices}"), Run(tmp_path / "run")
    command = Command(*settings, f"run.dir={run.dir}", prefix=in_bash(f'"$@" {output}'))
    assert command.wait() == 0, command.output
    assert_identical(run, train(*settings))


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_ctrl_c_ends_tee_too(devices, tmp_path):
    run = Run(tmp_path / "run")
    command = training('trap : INT; "$@" 2>&1 | tee /dev/null; exit ${PIPESTATUS[0]}', run, devices)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait() == 130, command.output
    assert_saved(run)


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_closing_the_terminal_saves(devices, tmp_path):
    run, (terminal, device) = Run(tmp_path / "run"), pty.openpty()
    command = training(f'exec "$@" <>{os.ttyname(device)} >&0 2>&0', run, devices)
    os.close(device)
    os.close(terminal)
    assert command.wait() == 128 + signal.SIGHUP
    assert_saved(run)


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_under_nohup_a_hangup_changes_nothing(devices, tmp_path):
    run = Run(tmp_path / "run")
    command = training('exec nohup "$@"', run, devices)
    os.killpg(command.process.pid, signal.SIGHUP)
    assert command.wait() == 0, command.output
    assert run.result["status"] == "finished"
