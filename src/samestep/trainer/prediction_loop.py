"""The loop of `Trainer.predict`. Hooks see their own rank's batches, and every rank gets all results, in order."""

from typing import TYPE_CHECKING, Any

from pytorch_lightning import loops as lightnings

from samestep.data.loader import Loader, Place
from samestep.data.source import leaves
from samestep.system.lightnings import is_a
from samestep.trainer.fetcher import Fetcher

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

_PredictionLoop = lightnings._PredictionLoop if TYPE_CHECKING else object


class PredictionLoop(_PredictionLoop):  # type: ignore[misc,valid-type]
    trainer: "ExactTrainer"
    epoch_batch_indices: list[list[list[int]]]
    _predictions: list[list[Any]]
    _data_fetcher: Any

    def run(self) -> list[Any] | None:
        trainer = self.trainer
        with trainer.without_gradients(self.inference_mode):
            self.setup_data()
            if self.skip:
                return None
            loaders = [each for _, each in leaves(trainer.loaders.predict)]
            self.batch_progress.reset_on_run()
            self.epoch_batch_indices, self._predictions = [[] for _ in loaders], [[] for _ in loaders]
            self.on_run_start()
            indices = [self._predict(loader, number) for number, loader in enumerate(loaders)]
            if self.on_run_end() is None:
                return None
        results = []
        for own in zip(indices, self._predictions, strict=True):
            by_rank = trainer.ranks.all_gather(dict(zip(*own, strict=True)))
            by_index = {index: each for theirs in by_rank for index, each in theirs.items()}
            results.append([by_index[index] for index in sorted(by_index)])
        return results[0] if len(results) == 1 else results

    def setup_data(self) -> None:
        self.trainer.loaders.set_up(self, "predict", super().setup_data)

    def _predict(self, loader: Loader, number: int) -> list[int]:
        """Returns the indices of this rank's batches, among those of all virtual devices."""
        trainer, indices = self.trainer, []
        idles = loader.devices.is_single and trainer.ranks.rank > 0
        with Fetcher(loader, Place(), self.max_batches[number], number) as fetcher:
            while step := fetcher.peek(trainer.profiler, "[_PredictionLoop].predict"):
                if ending := trainer.options.stopping.agree(trainer, loader, step).ending:
                    raise ending
                next(fetcher)
                for turn, batch in zip(step.turns, loader.batches, strict=True):
                    if turn.device in step.rows_by_device and not idles:
                        loader.begin_turn(turn)
                        indices.append(step.batch * loader.devices.count + turn.device)
                        self._data_fetcher = fetcher
                        self._predict_step(batch, indices[-1], number, None)
        return indices

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        """Note the batch's samples. Returns whether a writer needs the whole epoch's predictions."""
        writers = [each for each in self.trainer.callbacks if is_a(each, "callbacks.BasePredictionWriter")]
        step = self._data_fetcher.loader.step
        self.current_batch_indices = [
            key for each in (step.indices | step.keys).values() for key in each.tolist()
        ]
        if needs_all := any(writer.interval.on_epoch for writer in writers):
            self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return needs_all

    def teardown(self) -> None:
        self._data_fetcher = None
