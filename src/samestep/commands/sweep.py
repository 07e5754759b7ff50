"""Sweeps. Every job runs whatever became of the others, and leaves a record for the summary."""

import atexit
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from samestep.commands.launch import cluster, command_line
from samestep.config.job import Job, Result
from samestep.errors import RunError, Stopped, UserError
from samestep.remote import storage
from samestep.reporting import console
from samestep.resume.migrations import UNCOUNTED_CALLBACKS
from samestep.runs.identity import NEUTRAL, neutral
from samestep.runs.sweep_files import begin, require_free, write_summary
from samestep.system import credentials, failures, leases, urls
from samestep.system.checksums import short_digest
from samestep.system.files import write_json
from samestep.system.nodes import flattened

log = logging.getLogger(__name__)


def identify(arguments: list[str]) -> str:
    """The hash that names a sweep's folder, so that running it again finds its jobs. Each job has its own too."""
    per_device = "loader.per_device=true" in map(str.lower, arguments)

    def counts(argument: str) -> bool:
        key, _, value = argument.lstrip("+~").partition("=")
        if key in ("-m", "--multirun", "hydra/launcher"):  # where the jobs run
            return False
        if (
            key in ("run.name", "run.dir", "variant")
            or key.startswith("best.pruner")
            or (per_device and key in ("loader.per_device", "trainer.devices"))
        ):
            return True
        is_swept = bool(re.search(r"[,(]", value)) and not value.startswith("[")
        return is_swept or not (key == "resume" or neutral(key, (*NEUTRAL, *UNCOUNTED_CALLBACKS, "hydra")))

    return short_digest(list(filter(counts, arguments)))


def run_job(job: Job, start: Callable[[Job], Result], remote: bool) -> float | None:
    """Run one job and record it. Returns its best validation score, which is a search's objective.

    A `remote` job runs in a process that a launcher such as submitit or the local one has started for it.
    """
    folder = job.sweep_folder
    assert folder
    if cluster.under_launcher() and not remote:
        raise UserError(
            "A sweep starts each job's ranks itself. Run it without torchrun or srun, or use submitit."
        )
    console.configure(cluster.rank() == 0)
    overrides = command_line.without_secrets(list(job.overrides), lambda _: credentials.HIDDEN)  # a variant's
    log.info("Job %d: %s", job.number, " ".join(overrides))

    def record(result: Result) -> None:
        about = {"job": job.number, "overrides": overrides, "metric": job.cfg["best"]["metric"]}
        about["variant"] = job.cfg.get("variant")  # another sweep may have another name for the same run
        if cluster.rank() == 0:
            with failures.explained():
                (folder / ".jobs").mkdir(parents=True, exist_ok=True)
                write_json(folder / ".jobs" / f"{job.number}.json", result | about)

    record({"status": "interrupted"})
    try:
        result = start(job)
    except RunError as error:
        log.error("Job %d failed. %s", job.number, "" if error.printed else error)
        result = {"status": "failed", "error": in_one_line(error)}
    except Stopped:
        if not remote:
            with suppress(RunError):  # the stop matters more
                write_summary(folder)
        raise
    record(result)
    if best := result.get("best"):
        return best.get("score")
    return result["metrics"].get(job.settings.best.monitor) if result.get("metrics") else None


def in_one_line(error: RunError) -> str:
    """A message begins with its cause, and a traceback ends with it."""
    lines = str(error).splitlines()
    if frames := [number for number, line in enumerate(lines) if line.startswith('  File "')]:
        lines = [line for line in lines[frames[-1] :] if not line.startswith(" ")]
    return " ".join(map(str.strip, lines))


class Summary(Callback):
    """Locks the sweep and writes its summary. Hydra calls it in the command's process, wherever the jobs run."""

    folder: Path | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        Summary.folder = urls.local_path(config.hydra.sweep.dir)
        atexit.register((cleanup := ExitStack()).close)
        with exiting_on_errors():
            urls.check("paths.outputs", config.paths.outputs)
            try:
                cleanup.enter_context(leases.holding(Summary.folder))
                cleanup.enter_context(storage.leased(Summary.folder))
            except leases.Taken:
                raise UserError(f"This sweep is running already, in {urls.shown(Summary.folder)}.") from None
            require_free(Summary.folder)
            begin(Summary.folder)
        # Hydra saves this config as multirun.yaml, and composes each job's anew.
        with read_write(config):
            config.hydra.sweep.dir = str(Summary.folder)
            for key, value in flattened(OmegaConf.to_container(config, resolve=False)):
                is_literal = "${" not in str(value) and not key.startswith(("hydra.", "paths."))
                if is_literal and (without := credentials.hidden(value, key)) != value:
                    OmegaConf.update(config, key, without)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with exiting_on_errors():
            rows = write_summary(urls.local_path(config.hydra.sweep.dir), is_complete=True)
        if any(row["status"] not in ("finished", "pruned") for row in rows):
            raise SystemExit(1)


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    """Hydra would turn a callback's exception into a warning, and go on."""
    try:
        with failures.explained():
            yield
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None


def abandoned(error: Exception) -> RunError:
    """submitit stops waiting at the first job that is refused or vanishes, and Hydra ends there."""
    assert Summary.folder
    write_summary(Summary.folder)
    return RunError(
        f"{error}\nJobs that were submitted go on. When squeue shows none, run the same command to finish "
        "the sweep."
    )
