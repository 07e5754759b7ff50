"""`Task`, the base class of every model."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from samestep.data import per_sample
from samestep.data.loader import Loader
from samestep.data.per_sample import Outputs
from samestep.data.source import leaves
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.resume.loading import read_outline
from samestep.resume.state import TrainingState
from samestep.system.devices.ranks import Ranks
from samestep.system.urls import local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from samestep.fsdp.sharded import Sharded

log = logging.getLogger(__name__)

LossFunction = Callable[[Any], Tensor | Outputs | None]


@dataclass
class Evaluated:
    """What a task has given for one set. Each of the `parts` is some rows of a batch: their indices and outputs."""

    name: str
    dataset: Any
    parts: list[tuple[np.ndarray, Outputs]]

    def joined(self, task: str) -> Outputs:
        return per_sample.joined([outputs for _, outputs in self.parts], task)


class Task(LightningModule):
    """A model with its loss and its metrics. Write `loss` and `evaluate`; the other hooks are optional.

    The constructor's arguments come from the model's YAML and from the data set's `facts`.

    >>> class Regression(samestep.Task):
    ...     def __init__(self, num_features):
    ...         super().__init__()
    ...         self.net = torch.nn.Linear(num_features, 1)
    ...
    ...     def loss(self, batch):
    ...         return self.evaluate(batch)["loss"].mean()
    ...
    ...     def evaluate(self, batch):
    ...         inputs, targets = batch
    ...         return {"loss": (self.net(inputs)[:, 0] - targets).square()}
    >>> Regression(num_features=3).loss((torch.randn(8, 3), torch.randn(8))).shape
    torch.Size([])
    """

    training_only: tuple[str, ...] = ()
    """Prefixes of the tensors that `evaluate` does not use, and that a foreign checkpoint may therefore lack."""

    facts_without_data: Mapping[str, Any] = {}
    """What the constructor gets in place of a data set's facts, where predict.py has neither that nor a checkpoint."""

    units_per_sample: Mapping[str, int] = {}
    """Such as `{"tokens": 256}`. The progress bar then shows their number per second."""

    block_types: tuple[type, ...] = ()
    """The classes of the layers that `trainer.fsdp` gathers one at a time. A transformer's are found without it."""

    steps_schedulers: bool | None = None
    """Under manual optimisation, the run steps any scheduler that the task has left behind, unless this is True."""

    sharded: "Sharded | None" = None
    """A run sets it under `trainer.fsdp`. A hook can then use the model on all ranks: `self.sharded.run(work)`."""

    optimizers_for: Callable[["Task"], Any]
    """What `configure_optimizers` calls. A run sets it once, from the `optimizer` and `scheduler` groups."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: dict[str, float] = {}  # of the latest validation or test
        self._warned_of: set[str] = set()  # the sets of which samples are left out
        self.outputs: dict[str, Outputs] = {}  # of the latest test, by set, on rank zero
        # By loader, batch and first row: the samples' indices, and their outputs.
        self._evaluated: dict[tuple[int, int, int], tuple[np.ndarray, Outputs]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The scores are computed in two of Lightning's hooks. A task's own version need not call `super()`."""
        super().__init_subclass__(**kwargs)
        for name in ("on_validation_epoch_end", "on_test_epoch_end"):
            if (own := getattr(cls, name)) is not getattr(Task, name):
                setattr(cls, name, _followed_by(own, getattr(Task, name)))

    # The two methods that every task writes.

    def loss(self, batch: Any) -> Tensor | Outputs | None:
        """The mean loss of a training batch. With several devices, that is one device's share of the batch.

        Of a dict, the entry "loss" is minimised and the others are logged. None skips the batch.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a loss() method.")

    def evaluate(self, batch: Any) -> Outputs:
        """By name, a tensor with one row per sample, or a list with one entry per sample, such as a text or boxes."""
        raise NotImplementedError(f"{type(self).__name__} needs an evaluate() method.")

    # The optional hooks.

    def score(self, outputs: Outputs, dataset: Any) -> dict[str, float]:
        """Metrics from what `evaluate` gave for the whole data set, in its order. By default, the numbers' means.

        A list stays a list. A tensor whose width varies between batches becomes the list of its rows.
        """
        return per_sample.means(outputs)

    def initialize(self, data: Data) -> None:
        """Load pretrained weights or fit tables. This is skipped when all weights come from a checkpoint."""

    def adapt(self, data: Data) -> None:
        """Called when `init_from` has loaded. Fill anew what must come from this run's own data or files."""

    def check(self, data: Data) -> None:
        """Raise `UserError` if this trained model cannot be scored on `data`."""

    def parameter_groups(self, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """The optimiser's parameter groups. Override this to give layers rates of their own."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def load_weights(self, state: Mapping[str, Tensor]) -> list[str]:
        """Load the tensors that fit. Returns a line, "name: problem", for each that does not or is missing."""
        own = self.state_dict()
        fitting = {name: state[name] for name in own.keys() & state if state[name].shape == own[name].shape}
        if own and not fitting:
            raise UserError(
                f"None of the file's {len(state)} tensors fits {type(self).__name__}. Check model=."
            )
        self.load_state_dict(fitting, strict=False)
        notes = [f"{name}: the model has no such tensor" for name in state if name not in own]
        for name in own:
            if name not in state:
                notes.append(f"{name}: not in the file")
            elif name not in fitting:
                notes.append(f"{name}: {list(state[name].shape)} in the file, {list(own[name].shape)} here")
        return notes

    def pictures(self, outputs: Outputs, dataset: Any) -> Mapping[str, "Figure | str"]:
        """Figures or texts of the test results for the report, by title. See also `run.validation_pictures`."""
        return {}

    def batch_pictures(self, batch: Any) -> dict[str, "Figure"]:
        """Figures of one training batch for the report, by title."""
        return {}

    def texts(self) -> dict[str, str]:
        """Text for the report, by title, such as what the trained model writes."""
        return {}

    def answer(self, *args: Any, **kwargs: Any) -> None:
        """What `predict.py` calls. Its parameters are filled by name from the keys of the command line.

        It may also name `data`, a function that reads the checkpoint's data set, `dataset`, that set's config,
        and `cache`, a folder that belongs to these weights.
        """

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Self:
        """For a run's checkpoint, this is `samestep.load`. Lightning would not know the constructor's arguments."""
        if not (isinstance(checkpoint_path, str | PurePath) and _is_from_a_run(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, map_location, *args, **kwargs)
        changes = {name: value for name, value in kwargs.items() if name != "weights_only"}
        model = import_module("samestep").load(
            checkpoint_path, **changes
        )  # by name: it lies in a higher layer
        if not isinstance(model, cls):
            raise UserError(f"{checkpoint_path} holds a {type(model).__name__}. Open it with samestep.load.")
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    # What a run calls.

    def wrap_loss(self, wrapper: Callable[[LossFunction], LossFunction]) -> None:
        """Replace `loss` by `wrapper(loss)`, as `compile=true` does. Your own `training_step` gets it too."""
        self.loss = wrapper(self.loss)  # type: ignore[method-assign,assignment]

    def gather_evaluated(self, split: str) -> list[Evaluated]:
        """On all ranks: hand over to rank zero what `evaluate` has given since the last call, in the data's order."""
        ranks = Ranks(self.global_rank, self.trainer.world_size)
        parts = {key: part for own in ranks.gather(self._evaluated) for key, part in own.items()}
        self._evaluated.clear()
        loaders, sets = self._loaders(split), []
        for index, loader in enumerate(loaders):
            source = loader.combination.sources[0]
            name = (split if len(loaders) == 1 else f"{split}/{index}") if source.plain else source.name
            sets.append(
                Evaluated(name, source.dataset, [parts[key] for key in sorted(parts) if key[0] == index])
            )
        return sets

    def configure_optimizers(self) -> Any:
        return self.optimizers_for(self)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any] | None:
        """The mean of the losses of the sources that are in this step."""
        loader = self._loaders("train")[0]
        results = [None if part is None else self.loss(part) for part in loader.parts(batch)]
        named = []
        for result, weight in zip(results, map(loader.step.weight_of, loader.step.rows), strict=True):
            if result is not None:
                named.append(terms := result if isinstance(result, dict) else {"loss": result})
                if weight != 1:
                    terms.update({name: weight * value for name, value in terms.items()})
        if not named:
            return {"terms": {}}
        terms = named[0] if len(named) == 1 else _averaged(named)
        return {"loss": terms["loss"], "terms": {name: value.detach() for name, value in terms.items()}}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate_and_keep(self._loaders("val"), batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate_and_keep(self._loaders("test"), batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        """The rows of `evaluate`, and their `index` in the data set."""
        loader = self._loaders("predict")[dataloader_idx]
        ((name, rows),) = loader.step.rows.items()
        outputs = per_sample.checked(self.evaluate(batch), batch, rows, type(self).__name__)
        return outputs | {"index": torch.tensor(loader.step.indices[name])}

    def on_validation_epoch_end(self) -> None:
        self._gather_and_score("val")

    def on_test_epoch_end(self) -> None:
        self.outputs = self._gather_and_score("test") or self.outputs

    def _loaders(self, kind: str) -> list[Loader]:
        if not hasattr(self.trainer, "loaders"):
            raise UserError(f"{type(self).__name__} is a samestep.Task, and so needs a samestep.Trainer.")
        return [each for _, each in leaves(getattr(self.trainer.loaders, kind))]

    def _evaluate_and_keep(self, loaders: list[Loader], batch: Any, index: int) -> None:
        step = loaders[index].step
        ((name, rows),) = step.rows.items()
        outputs = per_sample.checked(
            {} if step.emptied else self.evaluate(batch), batch, rows, type(self).__name__
        )
        if not rows.padding and (rows.split or self.global_rank == 0):
            self._evaluated[index, step.batch, rows.start] = step.indices[name].copy(), outputs

    def _gather_and_score(self, split: str) -> dict[str, Outputs]:
        """Gather every rank's outputs on rank zero, score each set there, and log the scores everywhere."""
        sets, joined = self.gather_evaluated(split), dict[str, Outputs]()

        def score_all() -> dict[str, float] | None:
            if not any(each.parts for each in sets):
                return None  # they are scored already, or the task has a step of its own
            by_set = {}
            for each in sets:
                joined[each.name] = outputs = each.joined(type(self).__name__)
                scored, total = per_sample.count_of(outputs), sum(len(indices) for indices, _ in each.parts)
                if 0 < scored < total and each.name not in self._warned_of:
                    self._warned_of.add(each.name)
                    log.warning(f"collate leaves {total - scored} of {total} samples out of {each.name}.")
                by_set[each.name] = self.score(outputs, each.dataset)
            by_set.setdefault(split, _averaged(list(by_set.values())))
            return {f"{name}/{key}": float(value) for name in by_set for key, value in by_set[name].items()}

        scores = Ranks(self.global_rank, self.trainer.world_size).on_rank_zero(score_all)
        self.scores = self.scores if scores is None else scores
        for name, value in (scores or {}).items():
            self.log(name, torch.tensor(value, dtype=torch.float64), add_dataloader_idx=False)
        return joined


def _followed_by(hook: Callable[[Task], None], then: Callable[[Task], None]) -> Callable[[Task], None]:
    @wraps(hook)
    def both(task: Task) -> None:
        hook(task)
        then(task)

    return both


def _is_from_a_run(path: str | PurePath) -> bool:
    try:
        return "config" in TrainingState.of(read_outline(local_path(path))).run
    except UserError:
        return False


def _averaged(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each key that all the entries have."""
    shared = [key for key in entries[0] if all(key in entry for entry in entries)]
    return {key: sum(entry[key] for entry in entries) / len(entries) for key in shared}
