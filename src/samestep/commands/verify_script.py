"""`samestep.verify`: the trials of `debug=verify`, for a plain Lightning script."""

import io
import logging
import os
from contextlib import redirect_stderr
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.loggers.logger import DummyLogger

from samestep.commands.launch.local import fork_ranks
from samestep.errors import RunError, Stopped, UserError
from samestep.resume.internals import is_compiled
from samestep.system.lightnings import is_a
from samestep.trainer import internals, refusals
from samestep.trainer.script import fit
from samestep.verification.probe import Orders
from samestep.verification.trials import Subject, run_trials, short_epochs


def verify(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    virtual_devices: int | None = None,
    **of_fit: Any,
) -> None:
    """Test whether `samestep.fit` with these arguments keeps the promise. If not, this says why and raises.

    Each trial runs in a copy of this process, so the arguments stay as they are. It writes to a temporary folder.

    >>> from pytorch_lightning import Trainer
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> loader = torch.utils.data.DataLoader(torch.randn(8, 32), batch_size=2)
    >>> samestep.verify(Trainer(max_epochs=1, accelerator="cpu"), BoringModel(), loader)  # doctest: +ELLIPSIS
    Running short epochs ...
    The promise holds for all that was run.
    """
    arguments = (model, train_dataloaders, val_dataloaders, datamodule)
    try:
        refusals.check_arguments(trainer, model)
        refusals.check_trainer(trainer)
        if torch.cuda.is_initialized() or dist.is_initialized():
            raise UserError(
                "samestep.verify copies this process, which CUDA and process groups do not survive. Call it before "
                "anything uses the GPU, in a script that plain `python` has started."
            )
        options = short_epochs(
            trainer.accumulate_grad_batches,
            getattr(trainer, "val_check_interval", None),
            trainer.check_val_every_n_epoch,
        )
        count = (
            virtual_devices
            or getattr(vars(trainer).get("options"), "asked", None)
            or trainer.num_devices * trainer.num_nodes
        )
        subject = Subject(partial(_start, trainer, arguments, options), options["limit_train_batches"], count)
        subject.compiled = any(is_compiled(layer) for layer in model.modules())
        subject.has_one_gpu = trainer.strategy.root_device.type == "cuda" and torch.cuda.device_count() < 2
        seeded = "" if "PL_GLOBAL_SEED" in os.environ else ", which has not called seed_everything"
        subject.not_covered.append(f"the script before this call{seeded}")
        run_trials(subject)
    except Stopped as stop:
        raise SystemExit(stop.exit_code) from None
    except RunError as error:
        with refusals.shown_plainly():
            raise error


def _start(
    trainer: Any,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    orders: Orders,
    devices: int,
    on_cpu: bool = False,
) -> dict[str, float]:
    def work(world_size: int, rendezvous: str) -> dict[str, float]:
        torch.set_num_threads(1)  # a copy of a process has none of its threads
        os.environ["OMP_NUM_THREADS"] = "1"
        logging.disable(logging.WARNING)
        uses_gpu = trainer.strategy.root_device.type == "cuda" and not on_cpu
        if world_size > 1:
            rank = int(os.environ["RANK"])
            dist.init_process_group(
                "nccl" if uses_gpu else "gloo", rendezvous, world_size=world_size, rank=rank
            )
        internals.move_to_devices(trainer, "cuda" if uses_gpu else "cpu", world_size, orders.folder)
        vars(trainer).update(options, limit_val_batches=2 if trainer.limit_val_batches else 0)
        trainer.loggers = [DummyLogger()]
        silent = ("ProgressBar", "ModelSummary", "Timer", "OnExceptionCheckpoint")
        trainer.callbacks = [
            each for each in trainer.callbacks if not is_a(each, *(f"callbacks.{name}" for name in silent))
        ]
        for saver in trainer.checkpoint_callbacks:
            saver.dirpath = str(orders.folder / "model_checkpoints")
        trainer.callbacks.append(orders.probe())
        try:
            with redirect_stderr(
                io.StringIO()
            ):  # each start would repeat the warnings, and say that it stopped
                fit(
                    trainer,
                    *arguments,
                    folder=orders.folder / "checkpoints",
                    virtual_devices=orders.virtual_devices,
                )
        except SystemExit as stop:
            raise Stopped(int(stop.code or 0) - 128) from None
        return {}

    return fork_ranks(work, devices, method="fork")  # the script's own objects cannot be spawned
