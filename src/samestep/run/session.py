"""What central and federated training share: the run's folder, its status, its trackers and its ending."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from pytorch_lightning.loggers import Logger

from samestep.data.ranks import Ranks
from samestep.data.splits import Data
from samestep.errors import RunError, Stopped, UserError
from samestep.resume import signals, store
from samestep.run import console, report, tracking
from samestep.run.create import wanted
from samestep.run.folder import RunFolder, claim
from samestep.run.identity import Identity, is_location
from samestep.run.job import Job, Result

log = logging.getLogger(__name__)


@dataclass
class Session:
    job: Job
    identity: Identity
    folder: RunFolder
    held: ExitStack
    ranks: Ranks
    loggers: list[Logger] = field(default_factory=list)

    def begin(self) -> None:
        """Start the trackers. From here on a stop signal waits for a checkpoint."""
        self.held.enter_context(signals.deferred())
        self.ranks.on_leader(
            lambda: self.loggers.extend(self.held.enter_context(tracking.trackers(self.job, self.folder)))
        )

    def about(self, data: Data) -> dict[str, Any]:
        """What a checkpoint keeps of its run."""
        return {"id": self.folder.id, "settings": self.identity.settings, **describe(self.job, data)}

    def finish(self, changes: Result, pictures: Mapping[str, Figure]) -> Result:
        """On rank 0: write the report and, last of all, the result."""
        result: Result = self.folder.read("result.json") | changes | {"status": "finished"}
        if self.job.cfg["run"]["report"]:
            tracking.log_pictures(
                self.loggers, report.write(self.folder.path, self.job, result, pictures), result["step"]
            )
        result = self.folder.update_result(**result)
        if not self.job.quiet:
            console.show(result)
        return result

    def earlier_result(self) -> Result:
        result = self.folder.read("result.json") | {"folder": str(self.folder.path)}
        if self.ranks.leads:
            log.info("This run is finished already. To train it again, add resume=never.")
            console.show(result)
        return result


@contextmanager
def session(job: Job, identity: Identity) -> Iterator[Session]:
    """Claim the run's folder on all ranks, and record a failure or a stop in it."""
    ranks = Ranks.world()
    first, *others = ranks.share(identity.settings["data"])
    if any(other != first for other in others):
        raise UserError(
            f"The ranks read different data ({first}, {', '.join(others)}). Give each node the same copy."
        )
    with ExitStack() as held:
        folder = ranks.on_leader(lambda: claim(job, identity, ranks.count, held))
        try:
            yield Session(job, identity, folder, held, ranks)
        except Stopped:
            step = folder.read("result.json").get("step")
            log.info("Stopped. Run the same command to continue from step %s in %s.", step, folder.path)
            raise
        except Exception as error:
            if ranks.leads and not folder.finished:
                _record_failure(folder, error)
            raise


def _record_failure(folder: RunFolder, error: Exception) -> None:
    try:
        folder.update_result(
            status="failed", error=str(error) if isinstance(error, RunError) else repr(error)
        )
    except OSError:
        log.warning("The failure could not be recorded in %s.", folder.path)


def describe(job: Job, data: Data) -> dict[str, Any]:
    """Enough to rebuild the model, and to find the data from anywhere."""
    cfg = {**job.cfg, "dataset": _absolute(job.cfg["dataset"], "dataset")}
    cfg["paths"] = {key: str(Path(path).expanduser().absolute()) for key, path in cfg["paths"].items()}
    about = {"config": cfg, "choices": job.choices, "facts": wanted("model", cfg["model"], data.facts)}
    return store.plain(about)


def _absolute(node: Any, key: str) -> Any:
    if isinstance(node, dict):
        return {name: _absolute(value, f"{key}.{name}") for name, value in node.items()}
    if isinstance(node, list):
        return [_absolute(value, key) for value in node]
    return str(Path(node).expanduser().absolute()) if isinstance(node, str) and is_location(key) else node


def weights_sha256(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state.items()):
        if torch.is_tensor(value):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
