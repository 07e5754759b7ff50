"""The loop of a validation or a test. Its loaders give each sample once, on any number of devices."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from pytorch_lightning import loops as lightnings
from pytorch_lightning.trainer import call

from samestep.data.loader import Place
from samestep.data.source import leaves
from samestep.strategy.fetching import takes_iterator
from samestep.system.redirection import throwing_writes_away
from samestep.trainer.fetcher import Fetcher, call_hooks

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

_EvaluationLoop = lightnings._EvaluationLoop if TYPE_CHECKING else object


class EvaluationLoop(_EvaluationLoop):  # type: ignore[misc,valid-type]
    trainer: "ExactTrainer"
    _logged_outputs: list[dict[str, Any]]

    @property
    def _kind(self) -> str:
        return "test" if self.trainer.testing else "val"

    @property
    def _name(self) -> str:
        """As in `validation_step` and `on_test_end`."""
        return "test" if self.trainer.testing else "validation"

    def run(self) -> list[dict[str, Any]]:
        trainer, checkpointer = self.trainer, self.trainer.checkpointer
        stopping = trainer.options.stopping
        with trainer.without_gradients(self.inference_mode):
            self.setup_data()
            if self.skip:
                return []
            self._start()
            loaders = [each for _, each in leaves(getattr(trainer.loaders, self._kind))]
            for number, (loader, limit) in enumerate(zip(loaders, self.max_batches, strict=True)):
                start = Place(as_earlier=self.trainer.options.state.streams_as_earlier)
                with Fetcher(loader, start, limit, number) as fetcher, suppress(StopIteration):
                    while step := fetcher.peek(trainer.profiler, f"[_EvaluationLoop].{self._kind}"):
                        agreed = stopping.agree(trainer, loader, step, batches_left=limit - step.batch)
                        if agreed.ending:  # this validation is abandoned, and done again on resume
                            stopping.end(trainer, agreed)
                        self._step(fetcher, number if len(loaders) > 1 else None)
                self._store_dataloader_outputs()
            # A resumed fit's sanity check does not know the best score yet. A hook might overwrite its best model.
            is_repeated = trainer.sanity_checking and checkpointer and checkpointer.restart
            with throwing_writes_away() if is_repeated else nullcontext():
                return self.on_run_end()

    def setup_data(self) -> None:
        self.trainer.loaders.set_up(self, self._kind, super().setup_data)

    def _start(self) -> None:
        self._has_run, self._logged_outputs = False, []
        self._fetches = takes_iterator(getattr(self.trainer.lightning_module, f"{self._name}_step"))
        self.batch_progress.reset_on_run()
        self.trainer.loaders.tell_samplers(self, self.trainer.current_epoch)
        if not self._fetches:
            self._verify_dataloader_idx_requirement()
        self._on_evaluation_model_eval()
        self.trainer.loaders.seed_after_training()
        self._on_evaluation_start()
        self._on_evaluation_epoch_start()

    def _step(self, fetcher: Fetcher, number: int | None) -> None:
        """`number` is that of the loader, if there are several."""
        trainer, loader, name, fetches = self.trainer, fetcher.loader, self._name, self._fetches
        if not fetches:
            next(fetcher)
        batch, index = fetcher.latest
        batch = batch if fetches else trainer.strategy.transfer(loader, fetcher.number)
        arguments = self._build_kwargs(batch, index, number)
        self.batch_progress.is_last_batch = fetcher.done and fetcher.number == len(self.max_batches) - 1
        self.batch_progress.increment_ready()
        trainer._logger_connector.on_batch_start(batch, number)
        trainer.strategy.begin_batch(loader, fetcher.number)
        call_hooks(trainer, f"on_{name}_batch_start", *arguments.values())
        self.batch_progress.increment_started()

        of_step = [fetcher] if fetches else self._build_step_args_from_hook_kwargs(arguments, f"{name}_step")
        output = call._call_strategy_hook(trainer, f"{name}_step", *of_step)
        self.batch_progress.increment_processed()

        arguments = self._build_kwargs(*fetcher.latest, number) if fetches else arguments
        call_hooks(trainer, f"on_{name}_batch_end", output, *arguments.values())
        trainer._logger_connector.on_batch_end()
        self.batch_progress.increment_completed()
        if not trainer.sanity_checking:
            self._has_run = True
            trainer._logger_connector.update_eval_step_metrics(
                self._seen_batches_per_dataloader[fetcher.number]
            )
            self._seen_batches_per_dataloader[fetcher.number] += 1

    def _on_evaluation_end(self) -> None:
        trainer, hook = self.trainer, f"on_{self._name}_end"
        call._call_callback_hooks(trainer, hook)
        if trainer.checkpointer and not trainer.sanity_checking:
            trainer.checkpointer.save_if_best()  # before the model can swap the weights that it has validated
        call._call_lightning_module_hook(trainer, hook)
        call._call_strategy_hook(trainer, hook)
        trainer._logger_connector.reset_results()
