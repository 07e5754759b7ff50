"""A sweep's job under the submitit launcher: save first, and requeue then.

Left alone, submitit ignores the SIGTERM of a pre-emption, and on SIGUSR2 requeues and exits at once.
"""

import logging
import os
import signal
import subprocess
from collections.abc import Callable
from typing import Any

import submitit
from submitit.core.utils import UncompletedJobError

from samestep.commands.launch import cluster
from samestep.errors import Stopped
from samestep.system import signals

log = logging.getLogger(__name__)


def when_stopped(work: Callable[[], float | None]) -> float | None:
    """Returning tells the waiting sweep that this job is over, so a requeued job exits instead."""
    logging.getLogger("submitit").propagate = False  # it has handlers of its own
    job = submitit.JobEnvironment()
    warning = signal.Signals[f"SIG{job.USR_SIG}"]
    # For good: SLURM sends several signals, and a later one must not cut the requeue or the answer short.
    submitit_handler: Any = signals.defer()[warning]
    try:
        return work()
    except Stopped as stop:
        exit_code = stop.exit_code
    if job.global_rank:
        return None  # task 0 decides, and the sweep waits for it too
    try:
        with signals.blocked():  # for squeue and scontrol
            # Being cancelled, and being requeued by SLURM itself, both arrive as SIGTERM and show as COMPLETING.
            if job.cluster == "slurm":
                query = ("squeue", "--noheader", "--states=all", "--Format=State,RestartCnt")
                state, restarts = cluster.ask(*query, f"--jobs={job.job_id}").split()
                if int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
                    raise SystemExit(exit_code)
                if state != "RUNNING":
                    return None
            submitit_handler(warning, None)  # it counts the timeouts, requeues and exits
    except (UncompletedJobError, subprocess.SubprocessError, OSError) as error:
        log.error("%s See hydra.launcher.max_num_timeout. Run the same command to continue.", error)
    return None
