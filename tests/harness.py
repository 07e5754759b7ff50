"""Runs for tests, and the comparisons that any task should pass."""

import copy
import csv
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from samestep.errors import Stopped
from samestep.run import checks, cli, console, launch, rank

ROOT = Path(__file__).parents[1]
TOY_CONF = ROOT / "tests/toy/conf"
QUICK = {"logger": "none", "run.report": "false", "loader.num_workers": "0", "trainer.accelerator": "cpu"}
ENVIRONMENT = ("SAMESTEP_DATA", "SAMESTEP_OUTPUTS", "SAMESTEP_CACHE")


@dataclass
class Run:
    dir: Path

    @property
    def result(self):
        return json.loads((self.dir / "result.json").read_text())

    @property
    def trace(self):
        return [json.loads(line) for line in (self.dir / "trace.jsonl").read_text().splitlines()]

    @property
    def rows(self):
        with (self.dir / "metrics.csv").open() as file:
            return [
                {k: v for k, v in row.items() if v and not k.startswith("time/")}
                for row in csv.DictReader(file)
            ]

    @property
    def weights(self):
        return self.checkpoint("last")["state_dict"]

    def path(self, name="best"):
        return self.dir / "checkpoints" / f"{name}.ckpt"

    def checkpoint(self, name):
        return torch.load(self.path(name), weights_only=True)


def with_defaults(overrides):
    given = {override.lstrip("+~").partition("=")[0] for override in overrides}
    return [*(f"{key}={value}" for key, value in QUICK.items() if key not in given), *map(str, overrides)]


@cache
def _composed(action, overrides, conf, environment):
    name = {"evaluate": "eval"}.get(action, action)
    search = (
        [] if any(o.startswith("hydra.searchpath") for o in overrides) else [f"hydra.searchpath=[{TOY_CONF}]"]
    )
    with initialize_config_dir(str(conf), version_base="1.3"):
        cfg = compose(
            name, [*search, *cli.prepared(with_defaults(overrides), action)], return_hydra_config=True
        )
    return cli.job_from(action, OmegaConf.masked_copy(cfg, [key for key in cfg if key != "hydra"]), cfg.hydra)


def job(*overrides, action="train", conf=cli.CONF):
    return copy.deepcopy(_composed(action, overrides, conf, tuple(map(os.environ.get, ENVIRONMENT))))


def execute(job):
    """In this process on one device, and in real ranks on more."""
    checks.check(job)
    if job.cfg["trainer"]["devices"] != 1:
        return launch.launch(job)
    console.configure(True)
    return rank.run(job)


def train(*overrides, dir=None, stop_at=None, how="SIGTERM"):
    """`stop_at` is a moment as `toy.Events` names them, such as "train after 3"."""
    training = job(*overrides)
    if dir:
        training.cfg["run"]["dir"] = str(dir)
    probe = {"_target_": "toy.Events", "at": stop_at, "how": how}
    training.cfg["callbacks"] = {**(training.cfg.get("callbacks") or {}), "probe": probe}
    if stop_at is None:
        return Run(Path(execute(training)["folder"]))
    with pytest.raises(Exception if how in ("crash", "SIGKILL") else Stopped):
        execute(training)
    return Run(Path(dir))


def evaluate(*overrides):
    return execute(job(*overrides, action="evaluate"))


def predict(*overrides):
    return execute(job(*overrides, action="predict"))


def assert_identical(run, reference):
    """Bit for bit, in everything that a run leaves behind."""
    for name in ("last", "best"):
        ours, theirs = run.checkpoint(name), reference.checkpoint(name)
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        for one, other in zip(ours["optimizer_states"], theirs["optimizer_states"], strict=True):
            torch.testing.assert_close(one["state"], other["state"], rtol=0, atol=0)
            assert one["param_groups"] == other["param_groups"]
        assert ours["lr_schedulers"] == theirs["lr_schedulers"]
        assert ours["callbacks"] == theirs["callbacks"]
        assert ours["samestep"]["position"] == theirs["samestep"]["position"]
    assert run.trace == reference.trace
    assert run.rows == reference.rows
    for key in ("status", "step", "epoch", "metrics", "best", "weights_sha256", "replaced"):
        assert run.result[key] == reference.result[key], key


def assert_equivalent(run, reference):
    """Up to rounding at precision 64, as between device counts."""
    assert [{**line, "loss": 0} for line in run.trace] == [{**line, "loss": 0} for line in reference.trace]
    assert [line["loss"] for line in run.trace] == pytest.approx(
        [line["loss"] for line in reference.trace], abs=1e-8
    )
    torch.testing.assert_close(run.weights, reference.weights, rtol=0, atol=1e-8)
    assert run.result["metrics"] == pytest.approx(reference.result["metrics"], abs=1e-8)


class Command:
    """A real `python src/train.py ...` in a process group of its own."""

    def __init__(self, *arguments, script="train", env=None, prefix=(sys.executable,), quick=True):
        flags = [argument for argument in map(str, arguments) if argument.startswith("--")]
        overrides = [argument for argument in map(str, arguments) if argument not in flags]
        line = [*prefix, ROOT / f"src/{script}.py", f"--config-dir={TOY_CONF}", *flags]
        self.mark = f"{os.getpid()}-{time.monotonic_ns()}"
        self.log = Path(os.environ["SAMESTEP_OUTPUTS"]).with_name(f"command-{self.mark}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*line, *(with_defaults(overrides) if quick else overrides)],
                env={**os.environ, "TEST_COMMAND": self.mark, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def processes(self):
        """Every live process that the command started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    process.environ().get("TEST_COMMAND") == self.mark
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    found.append(process)
        return found

    def ranks(self):
        """The children of the server that the command forks its ranks from."""
        helpers = psutil.Process(self.process.pid).children()
        return sorted((rank for helper in helpers for rank in helper.children()), key=lambda p: p.pid)

    def until(self, condition, timeout=300, pause=0.02):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(pause)
        return self

    def wait(self, timeout=600, linger=0):
        """The exit code. Fails on a hang, and on a process that outlives the command by `linger` seconds."""
        try:
            code = self.process.wait(timeout)
            deadline = time.monotonic() + linger
            while (left := self.processes()) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not left, f"orphans: {[process.cmdline() for process in left]}\n{self.output}"
            return code
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()


def lines_in(path):
    return len(path.read_bytes().splitlines()) if path.exists() else 0
