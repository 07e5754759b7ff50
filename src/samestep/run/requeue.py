"""A sweep's job under the submitit launcher: save first, and requeue then.

Left alone, submitit ignores the SIGTERM of a pre-emption, and on SIGUSR2 requeues and exits at once.
"""

import logging
import os
import signal
import subprocess
from collections.abc import Callable
from typing import Any, NoReturn

import submitit
from submitit.core.utils import UncompletedJobError

from samestep.errors import STOP_SIGNALS, Stopped
from samestep.run import cluster

log = logging.getLogger(__name__)


def when_stopped(work: Callable[[], float | None]) -> float | None:
    """Returning tells the waiting sweep that this job is over, so a requeued job exits instead."""
    logging.getLogger("submitit").propagate = False  # it has handlers of its own
    job = submitit.JobEnvironment()
    warning = signal.Signals[f"SIG{job.USR_SIG}"]
    requeue: Any = signal.getsignal(warning)
    for number in STOP_SIGNALS:
        signal.signal(number, _stop_once)
    try:
        score = work()
        _ignore_stops()
        return score
    except Stopped as stop:
        _ignore_stops()
        code = stop.exit_code
    if job.global_rank:
        return None  # the sweep waits for task 0 too
    try:
        # Being cancelled, and being requeued by SLURM itself, both arrive as SIGTERM and show as COMPLETING.
        if job.cluster == "slurm":
            query = ("squeue", "--noheader", "--states=all", "--Format=State,RestartCnt")
            state, restarts = cluster.ask(*query, f"--jobs={job.job_id}").split()
            if int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
                raise SystemExit(code)
            if state != "RUNNING":
                return None
        requeue(warning, None)  # submitit's handler counts the timeouts, requeues and exits
    except (UncompletedJobError, subprocess.SubprocessError) as error:
        log.error("%s See hydra.launcher.max_num_timeout. Run the same command to continue.", error)
    return None


def _stop_once(number: int, frame: object) -> NoReturn:
    _ignore_stops()
    raise Stopped(number)


def _ignore_stops() -> None:
    """SLURM sends several, and a later one must not cut the requeue or the answer short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
