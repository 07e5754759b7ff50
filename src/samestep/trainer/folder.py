"""A script's folder of checkpoints. It can be opened only once Lightning has started the ranks."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from pytorch_lightning.utilities import rank_zero_info

from samestep.data.dataloaders import global_seed
from samestep.errors import Stopped, UserError
from samestep.reporting.history import History
from samestep.resume import migrations, store
from samestep.resume.background import Background
from samestep.resume.loading import read_outline
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.state import hyperparameters
from samestep.strategy.record import warn_of_idle
from samestep.system import memory, signals, terminal, urls
from samestep.system.credentials import hidden
from samestep.system.devices.ranks import set_threads
from samestep.system.lightnings import is_a
from samestep.system.types import Index, Seconds, VirtualCount, checked
from samestep.system.watchdog import STALL_TIMEOUT, STOP_TIMEOUT, Watchdog
from samestep.trainer import given, internals, refusals
from samestep.trainer.checkpointer import Checkpointer, Policy
from samestep.trainer.stopping import Stopping
from samestep.trainer.trainer import ExactTrainer, Options, is_a_search

log = logging.getLogger(__name__)

# A change of these counts as an edit of the script's code.
_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision")


@dataclass
class ScriptOptions(Options):
    has_own_loaders: bool = False
    folder: str | None = None
    asked: int | None = None  # `virtual_devices`
    stall_timeout: float | None = None
    is_fitting: bool = False
    fits: int = 0  # that have ended. Each has a folder of its own

    @classmethod
    def checked(
        cls,
        folder: str | os.PathLike[str] | None,
        virtual_devices: int | None = None,
        every_n_steps: int | None = None,
        every_n_seconds: float | None = 600,
        stop_timeout: float | None = STOP_TIMEOUT,
        stall_timeout: float | None = STALL_TIMEOUT,
        background: Background = "auto",
        deterministic: bool = True,
        accept_changes: bool = False,
        caller: str = "",
    ) -> Self:
        with refusals.shown_plainly():
            urls.check("folder", folder)
            checked("virtual_devices", VirtualCount, virtual_devices)
            policy = Policy(
                every_n_steps=checked("every_n_steps", Index | None, every_n_steps),
                every_n_seconds=every_n_seconds or None,
                stop_timeout=checked("stop_timeout", Seconds | None, stop_timeout),
                background=checked("background", Background, background),
                ends_whole=True,  # a script goes on to open it with Lightning or torch
                accept_changes=checked("accept_changes", bool, accept_changes),
                accept_key=f"{caller}(..., accept_changes=True)",
                how_anew="in another folder",
            )
            return cls(
                checked("deterministic", bool, deterministic),
                f"{caller}(..., deterministic=False)",
                say=rank_zero_info,
                policy=policy,
                folder=None if folder is None else os.fspath(folder),
                asked=virtual_devices,
                stall_timeout=checked("stall_timeout", Seconds | None, stall_timeout),
            )

    @property
    def _own_folder(self) -> str:
        return f"{str(self.folder).rstrip('/')}/fit-{self.fits + 1}" if self.fits else str(self.folder)

    @contextmanager
    def fitting(self, trainer: ExactTrainer) -> Iterator[None]:
        """A stop ends the script, and so does a mistake, with its message alone."""
        if self.is_fitting or is_a_search(trainer):
            yield
            return
        self.state, self._seed, self.is_fitting = TrainingState(), given.seed(), True
        try:
            with refusals.shown_plainly(), terminal.forgiving(), ExitStack() as self._held:
                self._prepare(trainer)
                with signals.deferred():
                    yield
            self.fits += 1
        except Stopped as stop:
            if trainer.is_global_zero:
                at = self.state.position
                saved = (
                    f"at step {at.step}, which is saved in {self._own_folder}"
                    if at
                    else "before the first step"
                )
                with terminal.forgiving():
                    print(f"Stopped {saved}. Run the script again to continue.", file=sys.stderr)
            raise SystemExit(stop.exit_code) from None
        finally:
            self.is_fitting, self.checkpointer, self.stopping = False, None, Stopping()

    def _prepare(self, trainer: ExactTrainer) -> None:
        """Before the ranks start, and until `_held` closes."""
        refusals.check_trainer(trainer)
        if self.folder is None and not trainer.fast_dev_run:
            raise UserError(
                "samestep.Trainer needs a folder for the run's checkpoints, as in folder='outputs/baseline'. Under "
                "LightningCLI, that is --trainer.folder."
            )
        if trainer.strategy.root_device.type == "cpu":
            memory.keep_freed()
        if not terminal.is_interactive():  # where ending the process would lose work
            watchdog = Watchdog(
                self.policy.stop_timeout, self.stall_timeout, keys=("stop_timeout", "stall_timeout")
            )
            self._held.enter_context(watchdog.watching_this_process(internals.rank()))
        self._held.callback(torch.set_num_threads, torch.get_num_threads())
        if self.asked and "OMP_NUM_THREADS" not in os.environ:
            set_threads(named=True)
            os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would divide the cores among the ranks
            self._held.callback(os.environ.pop, "OMP_NUM_THREADS")
        # Lightning's Timer ends a fit for good, and adds up the time of all its starts. Ours only stops it.
        timers = [each for each in trainer.callbacks if is_a(each, "callbacks.Timer")]
        if timers := [each for each in timers if each.time_remaining() is not None]:
            self.policy.max_seconds = min(each.time_remaining() for each in timers)
            trainer.callbacks = [each for each in trainer.callbacks if each not in timers]
            trainer.fit_loop.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
            self._held.callback(lambda: trainer.callbacks.extend(timers))

    def start(self, trainer: ExactTrainer, ckpt_path: str | None) -> None:
        ranks = trainer.ranks
        if trainer.state.fn != "fit":  # on the virtual devices of the fit before, if there was one
            trainer.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            self.state.devices.threads = self.state.devices.threads or (1 if self.asked else 0)
        elif not trainer.fast_dev_run:  # which leaves no checkpoint
            refusals.check_callbacks(trainer.callbacks)  # now with the model's
            self._open(trainer, ckpt_path)
        self.state.devices.choose(self.asked, ranks.world_size)
        way_out = (
            f"To use all, start anew in another folder, with virtual_devices={ranks.world_size} or none."
        )
        warn_of_idle(self.state.devices.count, ranks, way_out)
        self.devices = self.state.devices.devices(ranks, self.deterministic)

    def _open(self, trainer: ExactTrainer, ckpt_path: str | None) -> None:
        checkpoints, hparams = (
            store.Store(urls.local_path(self._own_folder), trainer.ranks),
            trainer.model.hparams,
        )
        lock = store.locked(checkpoints.folder, upload_patience=self.policy.upload_patience)
        trainer.ranks.on_rank_zero(lambda: self._held.enter_context(lock))
        self.state.run, start = hidden(hyperparameters.described(hparams)), None
        self.state.seed, own = global_seed(), checkpoints.newest()
        if path := own or _if_ours(ckpt_path):
            self._continue(trainer, path, start := checkpoints.load_start(path))
            saved = TrainingState.of(start)
            changed = hyperparameters.changes(saved.run, hparams)
            if saved.seed not in (None, self.state.seed):
                changed.append(f"seed_everything: {saved.seed} -> {self.state.seed}")
            if own and changed:
                raise UserError(
                    f"{path} has other hyperparameters ({'; '.join(changed)}). Use another folder."
                )
            if own and saved.position and not saved.position.batches_in_all:
                start = None  # nothing was trained, and the script may have been mended since
            elif trainer.ranks.rank == 0:
                log.warning("Resuming from %s at step %d.", urls.shown(path), start["global_step"])
        else:
            migrations.refuse_false(self.asked)
        self.checkpointer = Checkpointer(checkpoints, History(), start)
        self.checkpointer.is_fork = not own

    def after_setup(self, trainer: ExactTrainer) -> None:
        self.settings = {f"Trainer({name})": str(getattr(trainer, name)) for name in _SETTINGS}
        self.state.given, self.overridden = trainer.ranks.broadcast(self._seed | given.choices(trainer)), []
        assert self.checkpointer
        if not self.checkpointer.start or self.checkpointer.is_fork:
            return
        saved = TrainingState.of(self.checkpointer.start)
        changes, are_refused = given.changes(saved, self.state.given, trainer)
        self.state.given |= saved.given
        if are_refused and not self.policy.accept_changes:
            raise UserError(
                f"The run in {self._own_folder} began with other settings ({'; '.join(changes)}). Use another "
                f"folder, or go on all the same with {self.policy.accept_key}, which marks the run as inexact."
            )
        self.overridden = changes if are_refused else []
        if changes and trainer.ranks.rank == 0:
            log.warning(
                f"The run began with other settings ({'; '.join(changes)}). It keeps its weights, its optimiser's "
                "options and its schedule."
            )

    def _continue(self, trainer: ExactTrainer, path: Path, start: Checkpoint) -> None:
        """Take what the fit needs before it is set up. `Restart` does the rest."""
        saved, state = TrainingState.of(start), self.state
        if not saved.position:
            raise UserError(f"{path} was not written by samestep.fit. Give it a folder of its own.")
        earlier = saved.devices.count if saved.devices.fixed else None
        if (self.asked or None) != earlier:
            raise UserError(
                f"{path} was trained with virtual_devices={earlier}, and this script says {self.asked}. "
                "Restore that, or use another folder."
            )
        state.devices, state.pads_epochs = saved.devices, saved.pads_epochs
        state.cuts_parts_again, state.sets_up_by_ranks = saved.cuts_parts_again, saved.sets_up_by_ranks
        state.reads_in_place = saved.reads_in_place
        if not (saved.devices.ranks or saved.devices.fixed or internals.splits_batches(trainer)):
            migrations.with_a_device_per_rank(start[KEY], saved.devices)


def _if_ours(ckpt_path: str | None) -> Path | None:
    """Any other checkpoint is left to Lightning."""
    with suppress(UserError):
        if (
            ckpt_path
            and TrainingState.of(read_outline(path := urls.local_path(os.fspath(ckpt_path)))).position
        ):
            return path
    return None
