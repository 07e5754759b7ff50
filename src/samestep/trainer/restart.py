"""Takes a fit that has just begun to a checkpoint's position, in the order in which Lightning lets it."""

import logging

from pytorch_lightning import Trainer
from torch.optim.lr_scheduler import LambdaLR

from samestep import schedules
from samestep.data.loader import Place
from samestep.errors import UserError
from samestep.resume import cursors, migrations
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.resume.store import Store
from samestep.state.fit_state import FitState
from samestep.state.internals import logs
from samestep.state.logged import dealt_anew
from samestep.trainer.fetcher import Fetcher

log = logging.getLogger(__name__)

_KNOWN_BEFORE = (
    "run",
    "seed",
    "given",
    "devices",
    "pads_epochs",
    "cuts_parts_again",
    "sets_up_by_ranks",
    "reads_in_place",
)
_LENGTHS = ("T_max", "total_steps")  # in the states of torch's schedulers


def planned_by_length(checkpoint: Checkpoint, schedules: bool) -> str:
    """What has the run's length in its saved state, if anything has. Schedulers count only with `schedules`."""
    if any(
        isinstance(each, dict) and "average_model_state" in each for each in checkpoint["callbacks"].values()
    ):
        return "StochasticWeightAveraging"
    keys = [key for state in checkpoint["lr_schedulers"] for key in _LENGTHS if key in state and schedules]
    return f"the scheduler's {keys[0]}" if keys else ""


class Restart:
    """Call its public methods in their order."""

    def __init__(self, trainer: Trainer, fit_state: FitState, checkpoint: Checkpoint) -> None:
        self.trainer, self.fit_state, self.checkpoint = trainer, fit_state, checkpoint
        self.saved = TrainingState.of(checkpoint)
        assert self.saved.position
        self.at = self.saved.position
        self.place = Place(self.at.epoch, self.at.batch, cursors.decoded(self.saved.cursors))
        self.is_within_epoch = self.at.phase != "epoch"

    def take_state(self, state: TrainingState, store: Store, keep_best: int) -> None:
        """Before the sanity check. `state` keeps only what was needed to set the fit up."""
        saved = self.saved
        has_best = saved.best and saved.best.step is not None and store.has_best()
        kept = {*_KNOWN_BEFORE, "by_rank", "weights", *([] if has_best else ["best"])}
        vars(state).update({name: value for name, value in vars(saved).items() if name not in kept})
        if has_best and keep_best > 1:  # `best.keep` may have been set only after the best validation so far
            assert state.best and state.best.score is not None and state.best.step is not None
            score, step = state.best.score, state.best.step
            if all(entry["step"] != step for entry in state.kept_best) and store.keep_best_as(step):
                state.kept_best = state.best.ranking(state.kept_best, score, step)
        self._warn_of_fixed_plans()
        self.fit_state.restore_early(self.checkpoint, saved)

    def after_train_start(self) -> None:
        trainer, fit_state, saved = self.trainer, self.fit_state, self.saved
        fit_state.ranks.on_all(
            lambda: fit_state.catch_up(saved.weights or self.checkpoint["state_dict"], saved)
        )
        fit_state.ranks.on_all(self._restore)
        fit_state.replay.epoch_began = saved.epoch_began if self.is_within_epoch else {}
        trainer.callback_metrics.update(saved.logged[0]["latest"])  # for the epoch's start hooks
        trainer.should_stop = saved.stopping and self.at.phase in ("epoch", "batch")

    def after_epoch_start(self) -> None:
        """If the position is within the epoch, its start hooks have now run twice. Undo what they did."""
        self._restore()
        self.fit_state.replay.epoch_began = {}

    def arrive(self, fetcher: Fetcher) -> None:
        """Just before the first batch or validation."""
        trainer, saved = self.trainer, self.saved
        if self.at.batch and self.at.batch == saved.batches and fetcher.length is None:
            fetcher.length = saved.batches  # the stream had ended
        if self.is_within_epoch and saved.batches != (fetcher.length or 0):
            raise UserError(
                f"The checkpoint's epoch has {saved.batches} batches, and this one has {fetcher.length}. Restore the "
                "data and the global batch size, or start a new run."
            )
        trainer.should_stop = saved.stopping
        if len(saved.logged) == 1 or len(saved.logged) == trainer.world_size:
            logs.restore_logged(trainer, saved.logged[trainer.global_rank % len(saved.logged)])
        else:
            logs.restore_logged(trainer, dealt_anew(saved.logged, trainer.world_size))
        if trainer.is_global_zero:
            migrations.warn_of_other_noise(self.checkpoint[KEY])

    def _warn_of_fixed_plans(self) -> None:
        if self.saved.limits and self.saved.limits != [self.trainer.max_epochs, self.trainer.max_steps]:
            own = [config.scheduler.state_dict() for config in self.trainer.lr_scheduler_configs]
            saved = self.checkpoint.get("lr_schedulers", [])
            differ = any(
                new.get(key) != old.get(key) for new, old in zip(own, saved, strict=False) for key in _LENGTHS
            )
            if planner := planned_by_length(self.checkpoint, schedules=differ):
                log.warning(f"The run's length has changed, but {planner} keeps to the earlier one.")

    def _restore(self) -> None:
        trainer = self.trainer
        self.fit_state.restore(self.checkpoint, self.saved)
        if self.saved.limits != [trainer.max_epochs, trainer.max_steps]:
            # A longer run has a longer schedule. The saved rate is the old schedule's, and may be 0.
            for config in trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, LambdaLR):
                    schedules.advance(config.scheduler, config.scheduler.last_epoch)
