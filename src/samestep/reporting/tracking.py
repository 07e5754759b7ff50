"""The `logger` group: trackers that follow one run across its resumes, and never prompt or hang."""

import io
import logging
import netrc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)


class Wandb(WandbLogger):
    """SLURM signals every process of a job, wandb's service too. Losing it must not cost the checkpoint."""

    is_machinery = True
    lost = False
    takes_pictures = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self._surviving_errors():
            if not self.lost:
                super().log_metrics(metrics, step)

    def summarize(self, values: Mapping[str, float]) -> None:
        with self._surviving_errors():
            if not self.lost:
                self.experiment.summary.update(dict(values))

    def finish(self, exit_code: int) -> None:
        """Lightning leaves the run open, and the service running."""
        import wandb

        ends: list[Callable[[], Any]] = [partial(self.experiment.finish, exit_code=exit_code), wandb.teardown]
        if exit_code > 128 and under_an_agent():  # its server then hands the trial out again
            ends.insert(0, self.experiment.mark_preempting)
        for end in ends:
            with self._surviving_errors():
                end()

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.lost:
                log.warning("wandb failed and gets no more of this run (%r). metrics.csv is whole.", error)
            self.lost = True


def imported_wandb() -> Any:
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def wandb_logger(
    save_dir: str,
    run_id: str,
    run_name: str,
    project: str,
    entity: str | None = None,
    group: str | None = None,
    tags: Sequence[str] = (),
    offline: bool = False,
    timeout: float = 20,
    finish_timeout: float = 30,
    pictures: bool = False,
) -> WandbLogger:
    """Online where the user is logged in and the server answers within `timeout` seconds; else offline.

    At the end it uploads for `finish_timeout` seconds at most. What is left stays on the disk, for `wandb sync`.
    The task's `pictures` show samples of the data, and so are sent only when asked for.
    """
    wandb = imported_wandb()

    def start(mode: Literal["online", "offline", "disabled"]) -> WandbLogger:
        timeouts: dict[str, Any] = {
            "init_timeout": timeout,
            "login_timeout": timeout,
            "finish_timeout": finish_timeout,
        }
        # An agent has chosen these, and its server looks for the trial there.
        where: dict[str, Any] = (
            {} if under_an_agent() else {"id": run_id, "project": project, "entity": entity}
        )
        # Offline too, or `wandb sync` would replace one start's curves by the next one's.
        logger = Wandb(
            run_name, save_dir, group=group, tags=list(tags), mode=mode, resume="allow", **where,
            settings=wandb.Settings(console="off", **timeouts),
        )  # fmt: skip
        logger.takes_pictures, _ = pictures, logger.experiment
        return logger

    configured = wandb.setup().settings
    if configured.mode == "disabled":
        return start("disabled")
    if offline or configured.mode in ("offline", "dryrun"):
        reason = "as asked"
    elif not _logged_in(configured):
        reason = "since you are not logged in (`wandb login`)"
    else:
        try:
            logger = start("online")
        except wandb.Error as error:
            reason = f"since it could not connect ({str(error).splitlines()[0]})"
            wandb.teardown()
        else:
            log.info("wandb: %s", logger.experiment.url)
            return logger
    log.info("wandb is offline, %s. Upload later with `wandb sync %s/wandb/offline-run-*`.", reason, save_dir)
    return start("offline")


def _logged_in(settings: "wandb.Settings") -> bool:
    if settings.api_key or settings.identity_token_file:
        return True
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(os.environ.get("NETRC", Path.home() / ".netrc"))
        return urlsplit(settings.base_url).netloc in logins.hosts
    return False


def under_an_agent() -> bool:
    """Whether `wandb agent` has started this command, as a trial of its sweep."""
    return "WANDB_SWEEP_ID" in os.environ


def log_result(loggers: Sequence[Logger], result: dict[str, Any]) -> None:
    """A sweep ranks by the summary, in which a curve would leave its last value and not its best."""
    for logger in loggers:
        if isinstance(logger, Wandb):
            logger.summarize({f"result/{name}": value for name, value in result["metrics"].items()})


def log_pictures(loggers: Sequence[Logger], pictures: Mapping[str, bytes], step: int) -> None:
    for title, png in pictures.items():
        image = Image.open(io.BytesIO(png))
        for logger in loggers:
            if isinstance(logger, Wandb) and logger.takes_pictures:
                logger.log_image(f"pictures/{title}", [image], step)
            elif isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(title, np.array(image), step, dataformats="HWC")
