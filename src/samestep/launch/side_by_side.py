"""Runs a sweep's jobs at the same time, each in a forked process that then starts its ranks as any job does."""

import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from omegaconf import DictConfig, open_dict

from samestep import signals
from samestep.config.types import Count, checked
from samestep.errors import Stopped, UserError
from samestep.launch import cluster
from samestep.launch.fork import run_forked
from samestep.launch.local import import_libraries
from samestep.launch.room import Place, Room, free_shares_of_gpus
from samestep.remote import urls
from samestep.reporting import console
from samestep.runs.sweep_files import write_summary

log = logging.getLogger(__name__)


@dataclass
class _Running:
    number: int
    process: Any
    place: Place


class SideBySide:
    """The first three arguments are those that Hydra gives a launcher."""

    def __init__(self, context: Any, task: Any, config: DictConfig, max_jobs: int | None) -> None:
        self.context, self.task, self.config = context, task, config
        self.max_jobs = checked("hydra.launcher.max_jobs", Count | None, max_jobs)
        self.room: Room | None = None

    def run(self, overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """The jobs start in their order. A stop signal, to the command or to any job, stops them all."""
        setup_globals()
        self.room = self.room or self._prepare(len(overrides))
        waiting = [(number, self._config(number, each)) for number, each in enumerate(overrides, first)]
        running: dict[Any, _Running] = {}
        scores: dict[int, Any] = {}
        stop = forwarded = 0
        try:
            with signals.deferred():
                while running or (waiting and not stop):
                    stop = stop or signals.requested()
                    if stop and not forwarded:
                        forwarded = stop
                        for job in running.values():
                            job.process.terminate()
                    elif waiting and not stop and (place := self.room.take(waiting[0][1])):
                        running |= self._start(*waiting.pop(0), place)
                        continue
                    for pipe in wait(list(running), timeout=0.05):
                        answer = _answer(pipe, job := running.pop(pipe))
                        self.room.give_back(job.place)
                        scores[job.number] = answer
                        stop = stop or (answer.exit_code - 128 if isinstance(answer, Stopped) else 0)
                if stop:
                    raise Stopped(stop)
        except Stopped:
            write_summary(urls.local_path(self.config.hydra.sweep.dir))
            raise
        return [
            JobReturn(status=JobStatus.COMPLETED, _return_value=scores[number]) for number in sorted(scores)
        ]

    def _prepare(self, jobs: int) -> Room:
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
        import_libraries()
        # Asking about GPUs initialises CUDA, after which this process could no longer fork a rank that uses it.
        return Room(run_forked(free_shares_of_gpus, [{}]), self.max_jobs)

    def _config(self, number: int, overrides: Sequence[str]) -> DictConfig:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
            config.trainer.enable_progress_bar = False  # several would overwrite each other
        return config

    def _start(self, number: int, config: DictConfig, place: Place) -> dict[Any, _Running]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=self._child, args=(number, config, place, theirs, os.getpid()))
        process.start()
        theirs.close()
        return {ours: _Running(number, process, place)}

    def _child(
        self, number: int, config: DictConfig, place: Place, pipe: Connection, parent_pid: int
    ) -> None:
        signals.die_at_once()
        signals.exit_with_parent(parent_pid)
        os.register_at_fork(after_in_child=pipe.close)  # or a rank would hide this process's death
        os.environ.update(place.environment)
        console.label_messages(f"[job {number}] ")
        try:
            answer = run_job(
                self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context
            ).return_value
        except Stopped as stop:
            answer = stop
        except SystemExit:  # it has said why
            answer = None
        except Exception:
            log.error(traceback.format_exc().rstrip())
            answer = None
        sys.stdout.flush()
        pipe.send(answer)


def _answer(pipe: Any, job: _Running) -> Any:
    """The job's score, None if it has failed, or `Stopped`."""
    try:
        return pipe.recv()
    except EOFError:
        job.process.join()
        code = job.process.exitcode
        if (number := -code if code < 0 else code - 128) in signals.STOP_SIGNALS:
            return Stopped(number)
        how = f"by {signal.Signals(number).name}" if code < 0 else f"with exit code {code}"
        log.error(f"Job {job.number} was killed {how}. The same command continues it.")
        return None
    finally:
        job.process.join()
        pipe.close()
