"""Any `LightningModule` or `LightningDataModule` in a command. Each has its own way of doing what some groups set."""

from pytorch_lightning import LightningDataModule, LightningModule

from samestep.config.job import Job
from samestep.errors import UserError
from samestep.task import Task

_OF_TASKS = ("optimizer", "optimizers", "scheduler")
_OF_READERS = ("loader", "sampler", "combine")


def check(job: Job, model: LightningModule, datamodule: LightningDataModule | None) -> None:
    """Refuse the settings that would do nothing."""
    settings, name = job.settings, type(model).__name__
    if not isinstance(model, Task):
        is_set = {"scheduler": settings.scheduler, "optimizers": settings.optimizers}
        for key in [*_typed(job, _OF_TASKS), *filter(is_set.get, is_set)]:
            raise UserError(
                f"{key} has no effect on {name}, which has its own configure_optimizers. Leave it out."
            )
        needs_a_task = {
            "compile": settings.compile,
            "trainer.fsdp": settings.trainer.fsdp,
            "trainer.activation_checkpointing": settings.trainer.activation_checkpointing,
            "federation": settings.federation,
        }
        for key in filter(needs_a_task.get, needs_a_task):
            raise UserError(f"{key} needs a samestep.Task, and {name} is none. Leave it out.")
    if datamodule:
        for key in [
            *_typed(job, _OF_READERS),
            *(["best.split=test"] if settings.best.split == "test" else []),
        ]:
            raise UserError(
                f"{key} has no effect on {type(datamodule).__name__}, which makes its own loaders. Set its "
                "arguments under dataset."
            )


def _typed(job: Job, groups: tuple[str, ...]) -> list[str]:
    """Not `loader.num_workers`, which changes no result."""
    keys = [override.lstrip("+~").partition("=")[0] for override in job.overrides]
    return [key for key in keys if key.partition(".")[0] in groups and key != "loader.num_workers"]
