"""A script's three ways in: `samestep.Trainer`, `samestep.fit` and `samestep.resumable`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from os import PathLike, fspath
from typing import Any, Literal

import pytorch_lightning as pl

from samestep.errors import UserError
from samestep.resume.background import Background
from samestep.system.hooks import mixed_in, replaced
from samestep.system.lightnings import PACKAGES, package_of
from samestep.system.watchdog import STALL_TIMEOUT, STOP_TIMEOUT
from samestep.trainer import refusals
from samestep.trainer.folder import ScriptOptions
from samestep.trainer.trainer import ExactTrainer, Options, is_a_search


class Trainer(ExactTrainer):
    """Lightning's Trainer, whose `fit` keeps checkpoints in `folder` from which the same script continues exactly.

    On SIGTERM, SIGINT, SIGHUP or SIGUSR1 it saves, and exits with 128 + the signal's number. It trains as DDP
    would on the devices of its first start, or on `virtual_devices`, and gives the same bits on any number of real
    ones. `deterministic=False` gives that up, for the fastest kernels. `validate`, `test` and `predict` count each
    sample once. All other arguments are Lightning's.

    A script is ended `stop_timeout` seconds after a signal, and after `stall_timeout` seconds without a batch.
    `folder` may be a URL. With `background`, training goes on while a checkpoint is written; `auto` means where
    memory allows. A resume checks itself, and only with `accept_changes` does it go on after a difference.

    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    >>> samestep.Trainer(folder="checkpoints/boring", max_steps=3, **quiet).fit(BoringModel())
    >>> torch.load("checkpoints/boring/last.ckpt")["global_step"]
    3
    """

    def __init__(
        self,
        *,
        folder: str | PathLike[str] | None = None,
        virtual_devices: int | None = None,
        every_n_steps: int | None = None,
        every_n_seconds: float | None = 600,
        stop_timeout: float | None = STOP_TIMEOUT,
        stall_timeout: float | None = STALL_TIMEOUT,
        background: Background = "auto",
        accept_changes: bool = False,
        deterministic: bool | Literal["warn"] | None = True,
        **kwargs: Any,
    ) -> None:
        self.options: Options = ScriptOptions.checked(
            folder,
            virtual_devices,
            every_n_steps,
            every_n_seconds,
            stop_timeout,
            stall_timeout,
            background,
            deterministic is None or bool(deterministic),
            accept_changes,
            "samestep.Trainer",
        )
        self._take_package_of([each for value in kwargs.values() for each in _listed(value)])
        super().__init__(deterministic="warn" if deterministic == "warn" else None, **kwargs)
        arguments: dict[str, Any] = kwargs | {"deterministic": deterministic}
        self._as_built = arguments, dict(vars(self)), list(self.callbacks)

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        ckpt_path: str | PathLike[str] | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train, or continue from the checkpoint in `folder`. Only without one does it start from `ckpt_path`."""
        self._suit(model)
        with self.options.fitting(self):
            super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)

    def _take_package_of(self, objects: list[Any]) -> bool:
        """Lightning's two packages refuse each other's objects. Returns whether this has gone over to the other."""
        wanted = next(filter(None, map(package_of, objects)), None)
        is_ours = type(self) is trainer_class(package_of(self))  # a user's subclass has chosen for itself
        if goes_over := bool(is_ours and wanted and wanted != package_of(self)):
            self.__class__ = trainer_class(wanted)
        return goes_over

    def _suit(self, model: Any) -> None:
        """Where nothing before the model has shown its package, the Trainer is built again."""
        if not self._take_package_of([getattr(model, "_orig_mod", model)]):
            return
        (arguments, attributes, callbacks), options = self._as_built, self.options
        is_changed = any(vars(self).get(name) is not value for name, value in attributes.items())
        if is_changed or callbacks != self.callbacks or self.state.fn:
            raise UserError(
                f"The model is from {package_of(model)}. Import only that, before samestep.Trainer."
            )
        self.__dict__.clear()
        Trainer.__init__(self, **arguments)
        self.options = options

    @wraps(pl.Trainer.validate)
    def validate(self, model: pl.LightningModule | None = None, *args: Any, **kwargs: Any) -> Any:
        self._suit(model)
        return super().validate(model, *args, **kwargs)

    @wraps(pl.Trainer.test)
    def test(self, model: pl.LightningModule | None = None, *args: Any, **kwargs: Any) -> Any:
        self._suit(model)
        return super().test(model, *args, **kwargs)

    @wraps(pl.Trainer.predict)
    def predict(self, model: pl.LightningModule | None = None, *args: Any, **kwargs: Any) -> Any:
        self._suit(model)
        return super().predict(model, *args, **kwargs)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def trainer_class(package: str | None = None) -> type[Trainer]:
    """`Trainer` on top of that of one of Lightning's packages: by default `lightning`, if that is imported."""
    return _on_top_of(package or ("lightning.pytorch" if "lightning.pytorch" in sys.modules else PACKAGES[0]))


@cache
def _on_top_of(package: str) -> type[Trainer]:
    about = {"__module__": __name__, "__doc__": Trainer.__doc__, "__reduce__": _reduce}
    return type("Trainer", (Trainer, import_module(package).Trainer), about)


def _reduce(trainer: Trainer) -> tuple[Any, ...]:
    """For `pickle`, which finds no class of this name."""
    return _blank, (package_of(trainer),), vars(trainer)


def _blank(package: str) -> Trainer:
    return object.__new__(trainer_class(package))


def fit(
    trainer: pl.Trainer,
    model: pl.LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: pl.LightningDataModule | None = None,
    *,
    folder: str | PathLike[str],
    every_n_steps: int | None = None,
    every_n_seconds: float | None = 600,
    virtual_devices: int | None = None,
    stop_timeout: float | None = STOP_TIMEOUT,
    stall_timeout: float | None = STALL_TIMEOUT,
    background: Background = "auto",
    deterministic: bool = True,
    accept_changes: bool = False,
    **of_fit: Any,
) -> None:
    """For a Trainer that you have already: it is a `samestep.Trainer` with these arguments during this one fit.

    Further arguments, such as `ckpt_path`, go to its `fit`.

    >>> from pytorch_lightning import Trainer
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = Trainer(max_steps=3, logger=False, enable_progress_bar=False, enable_model_summary=False)
    >>> loader = torch.utils.data.DataLoader(torch.randn(8, 32), batch_size=2)
    >>> samestep.fit(trainer, BoringModel(), loader, folder="checkpoints/demo")
    >>> torch.load("checkpoints/demo/last.ckpt")["global_step"]
    3
    """
    with refusals.shown_plainly():
        refusals.check_arguments(trainer, model)
    data = {
        "train_dataloaders": train_dataloaders,
        "val_dataloaders": val_dataloaders,
        "datamodule": datamodule,
    }
    arguments = {name: value for name, value in data.items() if value is not None} | of_fit
    if _is_fitting(trainer):  # a subclass's own `fit` has called this function
        return import_module(str(package_of(trainer))).Trainer.fit(trainer, model, **arguments)
    options = ScriptOptions.checked(
        folder,
        virtual_devices,
        every_n_steps,
        every_n_seconds,
        stop_timeout,
        stall_timeout,
        background,
        deterministic,
        accept_changes,
        "samestep.fit",
    )
    with _as_ours(trainer, options):
        trainer.fit(model, **arguments)


@contextmanager
def resumable(folder: str | PathLike[str], **options: Any) -> Iterator[None]:
    """For a library that builds its own Trainer: within the block, each `fit` is that of a `samestep.Trainer`.

    The first has its checkpoints in `folder/fit-1`, the second in `fit-2`, and so on. When the script is run again, one
    that has finished only loads its result. `options` are those that `samestep.Trainer` adds to Lightning's.

    >>> from pytorch_lightning import Trainer
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    >>> with samestep.resumable("checkpoints/library"):
    ...     Trainer(max_steps=3, **quiet).fit(BoringModel())
    >>> torch.load("checkpoints/library/fit-1/last.ckpt")["global_step"]
    3
    """
    numbers, checked = count(1), partial(ScriptOptions.checked, caller="samestep.resumable", **options)
    checked(folder=folder)

    def as_ours(lightnings: Any) -> Any:
        @wraps(lightnings)
        def fit(trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
            if isinstance(trainer, ExactTrainer) or is_a_search(trainer):  # it needs no folder of ours
                return lightnings(trainer, *args, **kwargs)
            own = f"{fspath(folder).rstrip('/')}/fit-{next(numbers)}"
            with _as_ours(trainer, checked(folder=own)):
                return lightnings(trainer, *args, **kwargs)

        return fit

    with ExitStack() as stack:
        # Both, since a library may import its own only within the block.
        for package in (each for each in PACKAGES if find_spec(each.partition(".")[0])):
            theirs = import_module(package).Trainer
            stack.callback(setattr, theirs, "fit", theirs.fit)
            theirs.fit = as_ours(theirs.fit)
        yield


def _is_fitting(trainer: pl.Trainer) -> bool:
    return isinstance(trainer, ExactTrainer) and getattr(trainer.options, "is_fitting", False)


@contextmanager
def _as_ours(trainer: pl.Trainer, options: Options) -> Iterator[None]:
    with mixed_in(trainer, ExactTrainer), replaced(trainer, "options", options), options.fitting(trainer):
        yield
