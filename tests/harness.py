"""Runs for tests, and the comparisons that any task should pass."""

import csv
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import clock
import forking
import psutil
import pytest
import torch
import toy
from hydra import compose, initialize_config_dir
from lightning_fabric.utilities import registry
from omegaconf import OmegaConf

from samestep.commands import evaluate as evaluate_command
from samestep.commands import export as export_command
from samestep.commands import main
from samestep.commands import predict as predict_command
from samestep.commands import replay as replay_command
from samestep.commands import train as train_command
from samestep.commands.launch import command_line
from samestep.errors import Crash, RunError, Stopped
from samestep.reporting import console
from samestep.resume import store
from samestep.runs import provenance
from samestep.system.digests import digest
from samestep.system.urls import local_path

ROOT = Path(__file__).parents[1]
TOY_CONF = ROOT / "tests/toy/conf"
QUICK = {"logger": "none", "run.report": "false", "loader.num_workers": "0", "trainer.accelerator": "cpu"}
COLD = (sys.executable,)

# No test pulls the plug, and a short run waits for the disk 40 times. This call refuses a closed file too.
os.fsync = os.fstat
# Each Trainer would look for plugins in every installed package.
registry.entry_points = cache(registry.entry_points)
# Each run would ask git about this checkout three times.
_git, _git_here = provenance._git, cache(provenance._git)
provenance._git = lambda: _git_here() if Path.cwd() == ROOT else _git()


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
        checkpoint = torch.load(self.path(name), weights_only=True)
        return store.read(self.path(name)) if "shards" in checkpoint.get("samestep", {}) else checkpoint


def with_defaults(overrides):
    given = {override.lstrip("+~").partition("=")[0] for override in overrides}
    return [*(f"{key}={value}" for key, value in QUICK.items() if key not in given), *map(str, overrides)]


WORK = {"train": train_command.train, "eval": evaluate_command.evaluate, "predict": predict_command.predict}
WORK |= {"export": export_command.export, "replay": replay_command.replay}


@cache
def _composed(script, overrides, conf):
    search = (
        [] if any(o.startswith("hydra.searchpath") for o in overrides) else [f"hydra.searchpath=[{TOY_CONF}]"]
    )
    with initialize_config_dir(str(conf), version_base="1.3"):
        arguments = command_line.for_hydra(with_defaults(overrides), script)
        cfg = compose(script, [*search, *arguments], return_hydra_config=True)
    return OmegaConf.masked_copy(cfg, [key for key in cfg if key != "hydra"]), cfg.hydra


def job(*overrides, script="train", conf=command_line.CONF):
    return command_line.job_from(WORK[script], script, *_composed(script, overrides, conf))


def execute(job):
    """As the command does it: in this process on one device, and in real ranks on more."""
    if job.cfg["trainer"]["devices"] == 1 and not job.cfg["verify"]:
        return main.start(job)
    return in_a_fresh_process(main.start, job)


def in_a_fresh_process(function, *arguments):
    """This process has trained, and so may not fork ranks."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile("r") as output:
        work = partial(_answer, partial(function, *arguments), theirs)
        process = forking.Forked(work, dict(os.environ), output.name)
        theirs.close()
        try:
            answer = ours.recv()
        finally:
            process.kill()
            process.wait()
            print(output.read(), end="")
    if isinstance(answer, BaseException):
        raise answer
    return answer


def _answer(work, pipe):
    console.configure(True)
    try:
        pipe.send(work())
    except (Exception, Stopped) as error:
        if not isinstance(error, RunError | Stopped):
            traceback.print_exc()  # which does not travel with it
        pipe.send(error)


def train(*overrides, dir=None, stop_at=None, how="SIGTERM"):
    """`stop_at` is a moment as `toy.Events` names them, such as "train after 3"."""
    training = replace(job(*overrides), probes=[toy.Events(stop_at, how)])
    if dir:
        training = training.changed(run={"dir": str(dir)})
    if stop_at is None:
        return Run(local_path(execute(training)["folder"]))
    endings = {"crash": (toy.PlannedCrash, None), "SIGKILL": (Crash, "was killed by SIGKILL")}
    kind, message = endings.get(how, (Stopped, None))
    with pytest.raises(kind, match=message):
        execute(training)
    return Run(local_path(dir))


def evaluate(*overrides):
    return execute(job(*overrides, script="eval"))


def predict(*overrides):
    return execute(job(*overrides, script="predict"))


def export(*overrides):
    return local_path(execute(job(*overrides, script="export"))["folder"])


def replay(*overrides):
    return local_path(execute(job(*overrides, script="replay"))["folder"])


def on_ranks(count, function, *arguments):
    """What `function(*arguments)` returns on rank zero of `count` real ranks."""
    work = partial(_without_job, function, arguments)
    return execute(replace(job("dataset=toy", f"trainer.devices={count}"), work=work))["value"]


def _without_job(function, arguments, _):
    return {"value": function(*arguments)}


def assert_identical(run, reference):
    """Bit for bit, in everything that a run leaves behind."""
    for name in ("last", "best"):
        ours, theirs = run.checkpoint(name), reference.checkpoint(name)
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        for one, other in zip(ours["optimizer_states"], theirs["optimizer_states"], strict=True):
            torch.testing.assert_close(one["state"], other["state"], rtol=0, atol=0)
            assert one["param_groups"] == other["param_groups"]
        assert ours["lr_schedulers"] == theirs["lr_schedulers"]
        assert digest(ours["callbacks"], whole=True) == digest(theirs["callbacks"], whole=True)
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


class Python:
    """A real `python ARGUMENTS` in a session of its own.

    It is forked from a server that has done the imports, and first calls the functions `before`. A `prefix` such as
    `COLD` starts a new interpreter instead, which takes seconds.
    """

    def __init__(self, *arguments, env=None, prefix=None, before=()):
        self.arguments = list(map(str, arguments))
        self.log = Path(os.environ["SAMESTEP_OUTPUTS"]).with_name(f"command-{time.monotonic_ns()}.log")
        self.sessions = Path(f"{self.log}.sessions")  # of the forks among its processes
        self.sessions.touch()
        env = {**os.environ, "TEST_COMMAND": str(self.log), **(env or {})}
        if prefix is None:
            self.process = forking.Forked(partial(forking.as_python, self.arguments, before), env, self.log)
            return
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *self.arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_as_in_a_terminal,
            )

    @property
    def output(self):
        return self.log.read_text()

    def processes(self):
        """Every live process that the command started, orphans included."""
        found, sessions = [], set(map(int, self.sessions.read_text().split()))
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_forked = os.getsid(process.pid) in sessions
                is_its_own = is_forked or process.environ().get("TEST_COMMAND") == str(self.log)
                # One that is exiting has lost its command line, and is not yet a zombie.
                if is_its_own and process.status() != psutil.STATUS_ZOMBIE and process.cmdline():
                    found.append(process)
        return found

    def ranks(self):
        """On one device the command is its own rank. On several, its children are."""
        command = psutil.Process(self.process.pid)
        if not any(re.fullmatch(r"trainer\.devices=[2-9]", word) for word in self.arguments):
            return [command]
        return sorted(command.children(), key=lambda process: process.pid)

    def until(self, condition, timeout=300, pause=0.02):
        deadline = clock.real() + timeout
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert clock.real() < deadline, f"timed out:\n{self.output}"
            time.sleep(pause)
        return self

    def wait(self, timeout=600, linger=0):
        """The exit code. Fails on a hang, and on a process that outlives the command by `linger` seconds."""
        try:
            code = self.process.wait(timeout)
            deadline = clock.real() + linger
            while (left := self.processes()) and clock.real() < deadline:
                time.sleep(0.05)
            assert not left, f"orphans: {[process.cmdline() for process in left]}\n{self.output}"
            return code
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()


class Command(Python):
    """`python src/train.py ...`. `launcher` has any of Python's arguments that come before the script."""

    def __init__(self, *arguments, script="train", quick=True, launcher=(), config_dir=TOY_CONF, **options):
        arguments = list(map(str, arguments))
        line = [*launcher, ROOT / f"src/{script}.py", *([f"--config-dir={config_dir}"] if config_dir else [])]
        super().__init__(*line, *(with_defaults(arguments) if quick else arguments), **options)


def _as_in_a_terminal():
    """The tests themselves may run under nohup or in the background, which a command would inherit."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def in_bash(line):
    """A `prefix` for a command, which is "$@" in this line."""
    return ("bash", "-o", "pipefail", "-c", line, "bash", sys.executable)


def piped_into(*program):
    """For `before`: as `2>&1 | PROGRAM`."""
    reader, writer = os.pipe()
    os.posix_spawnp(program[0], program, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)])
    os.close(reader)
    forking.redirect(writer, 1, 2)


def open_as(path, *descriptors):
    """For `before`: as `>PATH`."""
    forking.redirect(os.open(path, os.O_RDWR), *descriptors)


def lines_in(path):
    return len(path.read_bytes().splitlines()) if path.exists() else 0
