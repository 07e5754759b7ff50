"""From the `logger` group to a run's trackers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytorch_lightning.loggers import Logger

from samestep.config.instantiate import instantiate
from samestep.config.job import Job
from samestep.errors import Stopped
from samestep.reporting.tracking import Wandb


@contextmanager
def trackers_of(job: Job, folder: Path, run_id: str) -> Iterator[list[Logger]]:
    offered: dict[str, object] = {"save_dir": str(folder), "run_id": run_id, "run_name": folder.name}
    offered["group"] = job.sweep_folder and job.sweep_folder.name
    offered["tags"] = [str(tag) for tag in job.settings.tags]
    loggers: list[Logger] = []
    exit_code = 1
    try:
        for name, node in (job.settings.logger or {}).items():
            loggers.append(instantiate(f"logger.{name}", node, **offered))
            loggers[-1].log_hyperparams(job.shareable_cfg)
        yield loggers
        exit_code = 0
    except Stopped as stop:
        exit_code = stop.exit_code
        raise
    finally:
        for logger in loggers:
            logger.finalize("failed" if exit_code else "success")
            if isinstance(logger, Wandb):
                logger.finish(exit_code)
