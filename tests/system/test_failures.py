"""Full and read-only disks, odd folders and absurd sizes."""

import ctypes
import os
import subprocess
from functools import partial
from pathlib import Path

import pytest
from harness import Command, Run, assert_identical

from samestep.errors import RunError, UserError
from samestep.system import failures

UNSHARE = ("unshare", "--map-root-user", "--mount")


@pytest.fixture(scope="module")
def with_mount():
    """A `before` that mounts something for the command alone."""
    try:
        subprocess.run(
            [*UNSHARE, "mount", "-t", "tmpfs", "none", "/dev/shm"], check=True, capture_output=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user cannot have mounts of its own")
    return lambda line: [partial(_mount, line)]


def _mount(line):
    """As under `UNSHARE`."""
    user, group, new_user_and_mounts = os.geteuid(), os.getegid(), 0x10020000  # from sched.h
    assert ctypes.CDLL(None).unshare(new_user_and_mounts) == 0
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", name).write_text(text)
    subprocess.run(line, shell=True, check=True)


def assert_short_message(command, code, message):
    assert command.wait(linger=10) == code, command.output
    assert message in command.output and "Traceback" not in command.output, command.output


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_long_tmpdir(devices, train, tmp_path):
    (long := tmp_path / ("t" * 94)).mkdir()
    settings, run = (
        ("dataset=toy", f"trainer.devices={devices}", "loader.num_workers=1"),
        Run(tmp_path / "run"),
    )
    command = Command(*settings, f"run.dir={run.dir}", env={"TMPDIR": str(long)})
    assert_short_message(command, 0, "Finished")
    assert_identical(run, train(*settings))


@pytest.mark.slow
def test_a_read_only_disk_shows_a_finished_run_and_refuses_another(with_mount, train, tmp_path):
    run, outputs = train("dataset=toy"), tmp_path / "outputs"
    before = with_mount(f"mount --bind -o ro {outputs} {outputs}")
    assert_short_message(
        Command("dataset=toy", before=before), 0, f"{run.result['metrics']['test/loss']:.4f}"
    )
    assert_short_message(Command("dataset=toy", "seed=1", before=before), 1, "Read-only file system")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["4k", "40k", "200k"])
def test_a_full_disk_in_a_sweep(size, with_mount, tmp_path):
    (outputs := tmp_path / "outputs").mkdir()
    before = with_mount(f"mount -t tmpfs -o size={size} none {outputs}")
    command = Command("-m", "dataset=toy", "seed=0,1,2", before=before)
    assert_short_message(command, 1, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["4k", "64k"])
def test_full_shared_memory(size, with_mount):
    before = with_mount(f"mount -t tmpfs -o size={size} none /dev/shm")
    settings = ("dataset=toy", "dataset.size=4000", "loader.batch_size=2000", "loader.num_workers=1")
    assert_short_message(Command(*settings, before=before), 1, "/dev/shm, and that is full")


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        (
            ["sampler=weighted", "sampler.num_samples=1000000000000"],
            UserError,
            "num_samples=1000000000000 is too",
        ),
        (
            [
                "sampler._target_=torch.utils.data.RandomSampler",
                "+sampler.num_samples=1000000000000",
            ],
            UserError,
            "1,000,000,000,000 of the sampler RandomSampler is too many",
        ),
        (
            ["loader.num_workers=100000"],
            UserError,
            "loader.num_workers=100000 must be a whole number from 0 to 256",
        ),
        (["model.width=1000000000000000"], RunError, "cannot provide .* of memory"),
        (["dataset.size=1000000000000000"], RunError, "cannot provide .* of memory"),
    ],
)
def test_absurd_sizes(settings, kind, message, train, tmp_path):
    with pytest.raises(kind, match=message):
        train("dataset=toy", *settings)
    assert not (tmp_path / "outputs").exists()


def test_a_gpus_shared_memory_is_not_taken_for_the_machines():
    assert failures.explanation(RuntimeError("out of resource: shared memory, Required: 131072")) is None
