"""From the command line to a launched job. Nothing here imports torch, so `--help` answers at once."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from samestep.commands import dry_run, sweep, variants
from samestep.commands.launch import cluster, command_line
from samestep.commands.launch.local import join_cluster, launch
from samestep.commands.warm_up import warm_up
from samestep.config import checks
from samestep.config.job import Job, Result
from samestep.errors import RunError, Stopped, UserError
from samestep.reporting import console
from samestep.system import failures, signals, terminal


def main(work: Callable[[Job], Result], config_name: str) -> None:
    """Compose conf/<config_name>.yaml with the command line, and call `work(job)` on every rank."""
    signals.exit_at_once()
    cluster.end_with_the_agent()
    terminal.forgive()
    console.configure(cluster.rank() == 0)
    is_dry = config_name == "train" and "--dry-run" in sys.argv
    typed = [each for each in sys.argv[1:] if not (is_dry and each == "--dry-run")]
    typed = command_line.for_hydra(typed, config_name)
    arguments = command_line.with_secrets_in_the_environment(typed)
    os.environ["SAMESTEP_SWEEP"] = sweep.identify(arguments)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would report errors itself, always with exit code 1
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # its warnings are about DDP options that we chose
    conf, arguments = command_line.with_own_configs_first(arguments)
    task: Any = partial(_hydra_task, work, config_name, command_line.typed_command(), is_dry)
    task.__module__ = __name__  # Hydra looks for it
    try:
        with failures.explained():
            checks.check_arguments(typed)
            arguments = variants.for_hydra(arguments) + (dry_run.for_hydra() if is_dry else [])
            sys.argv[1:] = command_line.flags_last(arguments)
            hydra.main(str(conf), config_name, version_base="1.3")(task)()
    except (HydraException, OmegaConfBaseException) as error:
        _exit(UserError(command_line.explained(error)))
    except (RunError, Stopped) as error:
        _exit(error)
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        _exit(sweep.abandoned(error))


def _hydra_task(
    work: Callable[[Job], Result], config_name: str, command: list[str], is_dry: bool, cfg: DictConfig
) -> Any:
    """Hydra calls this once per job. Under submitit, it does so in a process that has not run `main`."""
    state = HydraConfig.get()
    launcher = state.launcher["_target_"]
    try:
        try:
            job = replace(command_line.job_from(work, config_name, cfg, state), command=command)
            job = command_line.in_its_sweep(job, state)
        except OmegaConfBaseException as error:
            raise UserError(command_line.explained(error)) from error
        if is_dry:
            return dry_run.ask(job, start)
        if not job.sweep_folder:
            if "submitit" in launcher:
                raise UserError(
                    "Hydra would ignore hydra/launcher and train on this machine. Add --multirun."
                )
            return start(job)
        run_job = partial(sweep.run_job, job, start, remote="BasicLauncher" not in launcher)
        if "submitit" in launcher:
            from samestep.commands.launch import requeue

            return requeue.when_stopped(run_job)
        return run_job()
    except (HydraException, OmegaConfBaseException) as error:  # `main` would blame the command line
        raise RuntimeError("The job's own use of Hydra or OmegaConf failed.") from error
    except RunError as error:
        if "submitit" in launcher and state.mode == RunMode.MULTIRUN:
            raise  # to the sweep's process, through Hydra
        _exit(error)  # here, or Hydra would add a line of its own


def start(job: Job) -> Result:
    checks.check(job)
    cluster.check(job)
    for file in command_line.hidden_configs(job):
        raise UserError(
            f"{file} would lose to samestep's config of that name. Rename it, or use --config-dir."
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that `_target_: my_task.Model` finds ./my_task.py
    if job.trains:
        job = replace(job, work=partial(_train, job.work))
    if job.trains and (job.sweep_folder or job.settings.verify):
        warm_up(job.cfg)
    if job.trains and job.settings.verify:
        from samestep.commands.verify import verify

        return verify(job)
    if job.scores and job.cfg["checkpoint"]:
        from samestep.commands.score_all import score_all, several_checkpoints

        if checkpoints := several_checkpoints(job):
            return score_all(job, checkpoints)
    return launch(job, fork=job.sweep_folder is not None)


def _train(steps: Callable[[Job], Result], job: Job) -> Result:
    from samestep.commands.train import as_stored_or_new
    from samestep.runs.run import Foreseen

    try:
        return as_stored_or_new(steps, job)
    except Foreseen as answer:
        return answer.args[0]


def _exit(error: RunError | Stopped) -> NoReturn:
    if isinstance(error, UserError) and not error.printed and cluster.under_launcher():
        try:
            join_cluster(error)  # or the other nodes would wait for this one
        except (RunError, Stopped) as ending:
            error = ending
    if isinstance(error, RunError) and not error.printed:
        print(f"error: {error}", file=sys.stderr)
    raise SystemExit(error.exit_code)
