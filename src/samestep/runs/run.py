"""A run while it trains, centrally or federated: its folder, checkpoint store, trackers and result."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from matplotlib.figure import Figure
from pytorch_lightning.loggers import Logger

from samestep.config.build.model import Description
from samestep.config.build.sharding import mesh_of
from samestep.config.job import Job, Result
from samestep.errors import Displaced, Lost, PeerFailed, Stopped, UserError
from samestep.remote.storage import PATIENCE, upload
from samestep.reporting import console, tracking
from samestep.resume.store import Store
from samestep.runs import report
from samestep.runs.claim import CheckFork, claim, foresee, stop_patience
from samestep.runs.folder import RunFolder, note_interruption
from samestep.runs.identity import Identity
from samestep.runs.trackers import trackers_of
from samestep.system import failures, heartbeat, signals
from samestep.system.credentials import hidden_in
from samestep.system.devices.ranks import Ranks
from samestep.system.files import fenced
from samestep.system.urls import local_path, shown, url_of

log = logging.getLogger(__name__)


class Foreseen(Exception):
    """Ends a job under --dry-run. Its argument says how its run stands."""


@dataclass
class Run:
    job: Job
    identity: Identity
    folder: RunFolder
    store: Store
    ranks: Ranks
    cleanup: ExitStack  # closes when the run ends
    trackers: list[Logger] = field(default_factory=list)  # on rank zero, once the run has begun

    def begin(self) -> None:
        """Start the trackers. From here on, a stop signal waits for a checkpoint."""
        self.cleanup.enter_context(signals.deferred())
        trackers = trackers_of(self.job, self.folder.path, self.folder.id)
        self.ranks.on_rank_zero(lambda: self.trackers.extend(self.cleanup.enter_context(trackers)))

    def described(self, description: Description) -> Description:
        """With all that run.json says, so that a checkpoint is enough to continue."""
        keys = ("code", "revision", "initial_weights", "origin", "contents", "began_with", "accepted_changes")
        inputs = {key: self.folder.about[key] for key in keys if key in self.folder.about}
        return replace(description, id=self.folder.id, settings=self.identity.settings, inputs=inputs)

    def finish(self, outcome: Result, pictures: Mapping[str, Figure | str]) -> Result:
        """On rank zero: write the report and, last of all, the result."""
        result: Result = self.folder.read("result.json") | outcome | {"status": "finished"}
        if self.job.settings.run.report:
            rendered = report.write(self.folder.path, self.job, result, pictures)
            tracking.log_pictures(self.trackers, rendered, result["step"])
        tracking.log_result(self.trackers, result)
        result = self.folder.update_result(**result)
        upload(self.folder.path, PATIENCE)
        if not self.job.quiet:
            console.show(result)
        return result

    def earlier_result(self) -> Result:
        result = self.folder.read("result.json") | {"folder": shown(self.folder.path)}
        if self.ranks.rank == 0:
            log.info("This run is finished already. To train it again, add resume=never.")
            console.show(result)
            if tracking.under_an_agent():  # it has asked for these settings again, and needs an answer
                with trackers_of(self.job, self.folder.path, self.folder.id) as trackers:
                    tracking.log_result(trackers, result)
        return result


@contextmanager
def claim_run(job: Job, identity: Identity, check_fork: CheckFork | None = None) -> Iterator[Run]:
    """On all ranks: find or create the run's folder, lock it, and record in it if the block fails."""
    ranks = Ranks.world()
    fingerprints = ranks.all_gather(identity.settings["data"])
    if len(set(fingerprints)) > 1:
        raise UserError(
            f"The ranks read different data ({', '.join(fingerprints)}). Give each node the same copy."
        )
    if job.as_asked:
        raise Foreseen(ranks.on_rank_zero(lambda: foresee(job, identity)))
    with ExitStack() as cleanup:
        folder = ranks.on_rank_zero(lambda: claim(job, identity, ranks.world_size, cleanup, check_fork))
        if url := ranks.broadcast(url_of(folder.path)):  # another node has a folder of its own for it
            folder.start = folder.start and local_path(url) / folder.start.relative_to(folder.path)
            folder.path = local_path(url)
        store = Store(folder.path / "checkpoints", ranks, mesh_of(job))
        if not folder.finished:
            heartbeat.note_folder(folder.path, folder.token)
            cleanup.enter_context(fenced(folder.path, folder.token))  # the other ranks too
        try:
            yield Run(job, identity, folder, store, ranks, cleanup)
        except Stopped:
            if ranks.rank == 0:
                note_interruption(folder.path)
                upload(folder.path, stop_patience(job))
            step = folder.read("result.json").get("step")
            log.info(
                "Stopped. Run the same command to continue from step %s in %s.", step, shown(folder.path)
            )
            raise
        except (Exception, SystemExit) as error:
            if not folder.finished:
                _record(folder, error)
            raise


def _record(folder: RunFolder, error: BaseException) -> None:
    """On each rank that has an error of its own. The others' only say that their connection to it is lost."""
    explained = failures.explanation(error)
    if isinstance(explained, Lost):
        note_interruption(folder.path, str(explained))
    elif not isinstance(explained, PeerFailed):
        # A full disk must not hide the error that it caused.
        with suppress(OSError, Displaced), folder.changing_result() as result:
            if result["status"] != "failed":  # the first has caused any later ones
                result |= {
                    "status": "failed",
                    "error": str(explained) if explained else hidden_in(repr(error)),
                }
