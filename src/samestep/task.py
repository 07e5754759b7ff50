"""The base class of every model: write `loss` and `evaluate`, and the rest follows."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from samestep.data.dropout import key_dropout
from samestep.data.loader import Loader
from samestep.data.ranks import Ranks
from samestep.data.rows import set_current
from samestep.data.splits import Data
from samestep.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Outputs = dict[str, Tensor]


class Task(LightningModule):
    """A model with its loss and its metrics. Constructor arguments come from its YAML and from `Data.facts`."""

    private: tuple[str, ...]
    """The names, or prefixes, of the tensors that never leave a federated client. To federate, declare it."""

    training_only: tuple[str, ...] = ()
    """Prefixes of the tensors that `evaluate` does not use, and that a foreign checkpoint may therefore lack."""

    optimizers_for: Callable[["Task"], Any]
    """Set by the run, from the `optimizer` and `scheduler` groups."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: dict[str, float] = {}  # of the latest validation or test
        self.outputs: dict[str, Outputs] = {}  # of the latest test, by set, on rank 0
        self._pieces: dict[int, list[tuple[tuple[int, int], Outputs]]] = {}

    # What a task writes.

    def loss(self, batch: Any) -> Tensor | Outputs:
        """The loss of one source's batch, built with `samestep.mean` or `samestep.gather`.

        Of a dict, the entry "loss" is minimised and the others are logged.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a loss() method.")

    def evaluate(self, batch: Any) -> Outputs:
        """Whatever `score` needs, with one row per sample."""
        raise NotImplementedError(f"{type(self).__name__} needs an evaluate() method.")

    def score(self, outputs: Outputs, dataset: Any) -> dict[str, float]:
        """Metrics from the rows of `evaluate`, each sample's once and in order. By default, their means."""
        return {name: values.double().mean().item() for name, values in outputs.items()}

    # What a task may write.

    def initialize(self, data: Data) -> None:
        """Load pretrained weights or fit tables. Skipped when weights come from a checkpoint."""

    def check(self, data: Data) -> None:
        """Raise `UserError` if a trained model cannot be scored on this data."""

    def parameter_groups(self, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def load_weights(self, state: Mapping[str, Tensor]) -> list[str]:
        """Take the tensors that fit, and return a line for each that was left over or left unfilled."""
        own = self.state_dict()
        fitting = {
            name: state[name] for name in own if name in state and state[name].shape == own[name].shape
        }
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

    def pictures(self, outputs: Outputs, dataset: Any) -> dict[str, "Figure"]:
        """Figures of the test results for the report, by title."""
        return {}

    def batch_pictures(self, batch: Any) -> dict[str, "Figure"]:
        """Figures of one training batch for the report, by title."""
        return {}

    # Lightning's hooks.

    def configure_model(self) -> None:
        key_dropout(self)

    def configure_optimizers(self) -> Any:
        return self.optimizers_for(self)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """The mean of the losses of the sources that the step has."""
        loader: Any = self.trainer.train_dataloader
        results = [self.loss(part) for part in loader.parts(batch)]
        named = [result if isinstance(result, dict) else {"loss": result} for result in results]
        terms = named[0] if len(named) == 1 else _averaged(named)
        return {"loss": terms["loss"], "terms": {name: value.detach() for name, value in terms.items()}}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._keep(self.trainer.val_dataloaders, batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._keep(self.trainer.test_dataloaders, batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        """This device's rows of `evaluate`, and their `index` in the data set. No sample comes twice."""
        loader: Loader = self.trainer.predict_dataloaders[dataloader_idx]  # type: ignore[index]
        ((name, rows),) = loader.step.rows.items()
        outputs = {**self._evaluate(loader, batch), "index": torch.tensor(loader.step.indices[name])}
        return {key: values[:0] if rows.placeholder else values for key, values in outputs.items()}

    def on_validation_epoch_end(self) -> None:
        self._score("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self.outputs = self._score("test", self.trainer.test_dataloaders)

    def _evaluate(self, loader: Loader, batch: Any) -> Outputs:
        (rows,) = loader.step.rows.values()
        outputs = self.evaluate(batch)
        set_current(None)
        for name, values in outputs.items():
            if values.shape[:1] != (len(rows),):
                raise UserError(
                    f"{type(self).__name__}.evaluate() gave {name!r} the shape {list(values.shape)} for "
                    f"{len(rows)} samples. Return one row per sample, and leave the averaging to score()."
                )
        # A copy, since a batch from a loader worker keeps a file open for as long as it lives.
        return {name: values.to("cpu", copy=True) for name, values in outputs.items()}

    def _keep(self, loaders: Any, batch: Any, index: int) -> None:
        loader: Loader = loaders[index]
        outputs = self._evaluate(loader, batch)
        (rows,) = loader.step.rows.values()
        if not rows.placeholder and (rows.split or self.global_rank == 0):
            self._pieces.setdefault(index, []).append(((loader.step.batch, rows.start), outputs))

    def _score(self, split: str, loaders: Any) -> dict[str, Outputs]:
        ranks = Ranks(self.global_rank, self.trainer.world_size)
        everyones, self._pieces = ranks.collect(self._pieces), {}
        joined: dict[str, Outputs] = {}

        def score_all() -> dict[str, float]:
            by_set = {}
            for index, loader in enumerate(loaders):
                (source,) = loader.combination.sources
                pieces = sorted(
                    (piece for own in everyones for piece in own.get(index, [])), key=lambda p: p[0]
                )
                joined[source.name] = {
                    key: torch.cat([rows[key] for _, rows in pieces]) for key in pieces[0][1]
                }
                by_set[source.name] = self.score(joined[source.name], source.dataset)
            by_set.setdefault(split, _averaged(list(by_set.values())))
            return {f"{name}/{key}": float(value) for name in by_set for key, value in by_set[name].items()}

        self.scores = ranks.on_leader(score_all)
        for name, value in self.scores.items():
            self.log(name, torch.tensor(value, dtype=torch.float64), add_dataloader_idx=False)
        return joined


def _averaged(entries: list[dict[str, Any]]) -> dict[str, Any]:
    shared = [key for key in entries[0] if all(key in entry for entry in entries)]
    return {key: sum(entry[key] for entry in entries) / len(entries) for key in shared}
