"""The three commands. Nothing here imports torch, so that `--help` and a config mistake answer at once."""

import os
import re
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from samestep.errors import STOP_SIGNALS, RunError, Stopped, UserError
from samestep.run import checks, cluster, console, launch, sweep
from samestep.run.job import Job

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def train() -> None:
    _main("train", "train")


def evaluate() -> None:
    _main("eval", "evaluate")


def predict() -> None:
    _main("predict", "predict")


def job_from(action: str, cfg: DictConfig, state: Any) -> Job:
    """`state` is Hydra's own part of the config."""
    values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    job = Job(
        action,
        values,
        choices=dict(state.runtime.choices),
        overrides=OmegaConf.to_container(state.overrides.task, resolve=False),  # type: ignore[arg-type]
        command=_command(),
        config_dirs=[source.path for source in state.runtime.config_sources if source.schema == "file"],
    )
    if state.mode == RunMode.MULTIRUN:
        job.sweep = str(state.sweep.dir), int(state.job.get("num", 0))
    return job


def _command() -> list[str]:
    return [Path(sys.executable).name, *sys.orig_argv[1:]]


def prepared(arguments: list[str], action: str) -> list[str]:
    """The command line as Hydra needs it."""
    chooses_data = any(argument.startswith(("dataset=", "experiment=")) for argument in arguments)
    result = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key in _TEXT_KEYS and action != "train" and not re.fullmatch(r"null|'.*'|\".*\"", value):
            # A sentence or a path is text, whatever commas, quotes or dollars it holds.
            escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
            argument = f"{key}={QuotedString(escaped, Quote.single).with_quotes()}"
        elif key.startswith(("dataset.", "model.")) and action != "train" and not chooses_data:
            argument = f"++{argument}"  # it changes the checkpoint's settings, which Hydra has not seen
        result.append(argument)
    return result


_TEXT_KEYS = ("query", "checkpoint", "gallery", "input", "output")


class _PastHydra(BaseException):
    """Carries an error out of a job, where Hydra would catch it and add a line of its own."""


def _task(action: str, command: list[str], cfg: DictConfig) -> float | None:
    """submitit pickles this, and calls it in a process that has seen neither `_main` nor the command."""
    try:
        return _dispatch(action, command, cfg)
    except (RunError, OmegaConfBaseException) as error:
        if "submitit" in HydraConfig.get().launcher._target_ and HydraConfig.get().mode == RunMode.MULTIRUN:
            raise  # to another process, through Hydra
        raise _PastHydra from error


def _dispatch(action: str, command: list[str], cfg: DictConfig) -> float | None:
    state = HydraConfig.get()
    job = job_from(action, cfg, state)
    job.command = command
    launcher = state.launcher._target_
    if not job.sweep:
        if "submitit" in launcher:
            raise UserError("Hydra would ignore hydra/launcher and train on this machine. Add --multirun.")
        _start(job)
        return None
    work = partial(sweep.run, job, _start, own_processes="BasicLauncher" not in launcher)
    if "submitit" in launcher:
        from samestep.run import requeue

        return requeue.when_stopped(work)
    return work()


def _start(job: Job) -> dict[str, Any]:
    checks.check(job)
    cluster.check(job)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that `_target_: my_task.Model` finds ./my_task.py
    if job.action == "train" and job.cfg["verify"]:
        from samestep.run.verify import verify

        return verify(job)
    return launch.launch(job)


def _main(config_name: str, action: str) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, launch.stop_now)
    console.configure(cluster.rank() == 0)
    sys.argv[1:] = prepared(sys.argv[1:], action)
    os.environ["SAMESTEP_SWEEP"] = sweep.identify(sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would report errors itself, always with exit code 1
    task: Callable[..., Any] = partial(_task, action, _command())
    task.__module__ = __name__  # Hydra looks for it
    try:
        try:
            _through_hydra(config_name, task)
        except UserError as error:
            if cluster.started_ranks() and not error.told:
                launch.join(error)  # or the other nodes would wait for this one
            raise
    except (RunError, Stopped) as error:
        if isinstance(error, RunError) and not error.told:
            print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None
    finally:
        launch.end_server()


def _through_hydra(config_name: str, task: Callable[..., Any]) -> None:
    try:
        try:
            hydra.main(str(CONF), config_name, version_base="1.3")(task)()
        except _PastHydra as carrier:
            raise carrier.__cause__ or carrier from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explained(error)) from error
    except RuntimeError as error:
        if type(error).__module__.startswith("submitit"):
            raise sweep.abandoned(error) from error
        raise


def _explained(error: Exception) -> str:
    text = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown. Choose from: {', '.join(error.options)}."
    if isinstance(error, MissingConfigException) and re.search("optuna|submitit|tpe", text):
        return f"{text}\nInstall the plugin: pip install '.[optuna]' or '.[slurm]' in the checkout."
    if unknown := re.match(r"Could not override '(.*)'\.\nTo append", text):
        return (
            f"{unknown[1]} is not a setting here. Check its spelling against `--cfg job`, or write "
            f"+{unknown[1]}=... to add it."
        )
    if isinstance(error, OmegaConfBaseException):
        reason = "it has no default" if isinstance(error, MissingMandatoryValue) else text.splitlines()[0]
        return f"Set {error.full_key}=... on the command line: {reason}."
    if isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {str(error.__cause__).splitlines()[0]}"
    return text
