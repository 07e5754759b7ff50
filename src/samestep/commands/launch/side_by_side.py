"""Runs a sweep's jobs at the same time, each in a forked process that then starts its ranks as any job does."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait

from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

from samestep.commands.launch import cluster
from samestep.commands.launch.fork import run_forked
from samestep.commands.launch.scheduler import Place, Scheduler, free_shares_of_gpus
from samestep.errors import Stopped, UserError
from samestep.reporting import console
from samestep.runs.sweep_files import write_summary
from samestep.system import signals, urls
from samestep.system.children import Child, Killed
from samestep.system.types import Count, checked

log = logging.getLogger(__name__)


@dataclass
class _Running:
    number: int
    child: Child[object]
    place: Place


class SideBySide:
    """The first three arguments are those that Hydra gives a launcher. `warm_up` imports what all jobs need."""

    def __init__(
        self,
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
        max_jobs: int | None,
        warm_up: Callable[[], None],
    ) -> None:
        self.context, self.task, self.config = context, task, config
        self.max_jobs = checked("hydra.launcher.max_jobs", Count | None, max_jobs)
        self.warm_up = warm_up
        self.scheduler: Scheduler | None = None

    def run(self, overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """The jobs start in their order. A stop signal, to the command or to any job, stops them all."""
        setup_globals()
        self.scheduler = self.scheduler or self._prepare(len(overrides))
        waiting = [(number, self._config(number, each)) for number, each in enumerate(overrides, first)]
        running: list[_Running] = []
        scores: dict[int, object] = {}
        stop = forwarded = 0
        try:
            with signals.deferred():
                while running or (waiting and not stop):
                    stop = stop or signals.requested()
                    if stop and not forwarded:
                        forwarded = stop
                        for job in running:
                            job.child.process.terminate()
                    elif waiting and not stop and (place := self.scheduler.take(waiting[0][1])):
                        number, config = waiting.pop(0)
                        child = Child(partial(self._run_job, number, config, place))
                        running.append(_Running(number, child, place))
                        continue
                    ready = wait([job.child.pipe for job in running], timeout=0.05)
                    for job in [job for job in running if job.child.pipe in ready]:
                        running.remove(job)
                        answer = scores[job.number] = _answer(job)
                        self.scheduler.give_back(job.place)
                        stop = stop or (answer.exit_code - 128 if isinstance(answer, Stopped) else 0)
                if stop:
                    raise Stopped(stop)
        except Stopped:
            write_summary(urls.local_path(self.config.hydra.sweep.dir))
            raise
        return [
            JobReturn(status=JobStatus.COMPLETED, _return_value=scores[number]) for number in sorted(scores)
        ]

    def _prepare(self, jobs: int) -> Scheduler:
        if cluster.under_launcher():
            raise UserError(
                "hydra/launcher=local starts each job's ranks itself. Run it without torchrun or srun."
            )
        if jobs == 1 and "optuna" in self.config.hydra.sweeper["_target_"]:
            log.warning(
                "Optuna draws one trial at a time. To run four side by side, add hydra.sweeper.n_jobs=4."
            )
        # Jobs may share cores, so an idle thread must sleep and not spin. OpenMP reads this when torch is imported.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self.warm_up()
        # Asking about GPUs initialises CUDA, after which this process could no longer fork a rank that uses it.
        return Scheduler(run_forked(free_shares_of_gpus, [{}]), self.max_jobs)

    def _config(self, number: int, overrides: Sequence[str]) -> DictConfig:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
            config.trainer.enable_progress_bar = False  # several would overwrite each other
        return config

    def _run_job(self, number: int, config: DictConfig, place: Place) -> object:
        signals.die_at_once()
        os.environ.update(place.environment)
        console.label_messages(f"[job {number}] ")
        try:
            return run_job(
                self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context
            ).return_value
        except Stopped as stop:
            return stop
        except SystemExit:  # it has said why
            return None
        except Exception:
            log.error(traceback.format_exc().rstrip())
            return None
        finally:
            sys.stdout.flush()


def _answer(job: _Running) -> object:
    """The job's score, None if it has failed, or `Stopped`."""
    answer = job.child.answer()
    job.child.process.join()
    if isinstance(answer, Killed):
        log.error(f"Job {job.number} was killed {answer.how}. The same command continues it.")
        return None
    return answer
