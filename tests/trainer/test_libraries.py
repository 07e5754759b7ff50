"""What stock Lightning runs, our Trainer runs: to the same weights, and through any stop."""

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from harness import on_ranks
from toy import libraries as lib

import samestep

pytestmark = pytest.mark.filterwarnings("ignore")

LOADERS = [
    lib.Iterable,
    lib.OwnIter,
    lib.OwnGenerator,
    lib.OneIterator,
    lib.Curriculum,
    lib.Rollouts,
    lib.Replays,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        lib.SavesObjects,
        lib.NestsSchedulers,
        lib.ValidatesOnDraws,
        lib.ReplaysFromADict,
        lib.IsAGlobal,
        *LOADERS,
    ],
)
def test_it_trains_as_stock_lightning_does_and_resumes_after_any_batch(kind, tmp_path):
    whole = lib.fit(kind)
    if kind is not lib.OwnGenerator:  # torch's sampler draws once more if it is read to its very end
        assert whole == lib.fit_stock(kind)
    for stop in (4, 6, 9):
        assert lib.fit(kind, tmp_path / str(stop), stop) == 143
        assert lib.fit(kind, tmp_path / str(stop)) == whole


def fit_all(folder, stop):
    return [lib.fit(kind, folder / kind.__name__, stop, virtual_devices=2) for kind in LOADERS]


@pytest.mark.slow
def test_such_loaders_move_between_devices(tmp_path):
    whole = [lib.fit(kind, virtual_devices=2) for kind in LOADERS]
    assert on_ranks(2, fit_all, tmp_path, 3) == [143] * len(LOADERS)
    assert fit_all(tmp_path, None) == whole


@pytest.mark.parametrize(("kind", "saved"), [(lib.Curriculum, 3), (lib.Iterable, 3), (lib.Rollouts, 0)])
def test_only_a_stream_whose_source_has_changed_goes_back_to_its_epochs_start(kind, saved, tmp_path, caplog):
    lib.fit(kind, tmp_path, 3)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == saved
    assert ("goes back to the epoch's start" in caplog.text) == (saved == 0)


@pytest.mark.parametrize(("kind", "steps"), [(lib.Iterable, 12), (lib.OwnIter, 9)])
def test_two_devices_take_as_many_steps_as_under_ddp(kind, steps):
    assert lib.fit(kind, virtual_devices=2)[0] == steps


class History(pl.loggers.Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.frames = {}

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.frames.setdefault("loss", pd.DataFrame(columns=["loss"])).loc[step, "loss"] = metrics["loss"]


class Logs(lib.Base):
    def training_step(self, batch, index):
        self.log("loss", loss := super().training_step(batch, index))
        return loss


def test_a_logger_keeps_its_history(tmp_path):
    loggers = [History() for _ in range(4)]
    lib.fit_stock(Logs, logger=loggers[0], log_every_n_steps=1)
    for logger, stop in zip(loggers[1:], (6, None, None), strict=True):  # the last finds it finished
        lib.fit(Logs, tmp_path, stop, logger=logger, log_every_n_steps=1)
    for logger in loggers[2:]:
        pd.testing.assert_frame_equal(logger.frames["loss"], loggers[0].frames["loss"])


def test_the_trainers_devices_may_be_among_the_hyperparameters(tmp_path):
    class Model(lib.Base):
        def __init__(self, trainer_arguments):
            super().__init__()
            self.save_hyperparameters()

    assert lib.fit(lambda: Model({"devices": 2, "strategy": "ddp"}), tmp_path, 3) == 143
    assert lib.fit(lambda: Model({"devices": 1, "strategy": "auto"}), tmp_path) == lib.fit_stock(lib.Base)
    with pytest.raises(samestep.UserError, match="other hyperparameters"):
        lib.fit(lambda: Model({"devices": 1, "strategy": "greedy"}), tmp_path)


class ReadsInSetup(lib.Base):
    def setup(self, stage):
        self.first = next(iter(self.train_dataloader()))


class KeepsItsPrediction(lib.Base):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.prediction = self(batch[0])
        self.optimizers().zero_grad()
        self.manual_backward(self.prediction.square().mean())
        self.optimizers().step()


@pytest.mark.parametrize("kind", [ReadsInSetup, KeepsItsPrediction])
def test_it_resumes_in_turns(kind, tmp_path):
    assert lib.fit(kind, tmp_path, 3, virtual_devices=2) == 143
    assert lib.fit(kind, tmp_path, virtual_devices=2) == lib.fit(kind, virtual_devices=2)


def test_the_tuner_searches_before_the_fit(tmp_path, monkeypatch):
    class Tunable(Logs):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def tuned(trainer):
        pl.tuner.Tuner(trainer).lr_find(model := lib.new(Tunable), num_training=20)
        trainer.fit(model)
        return model.lr, lib.outcome(model)

    monkeypatch.chdir(tmp_path)
    assert tuned(lib.trainer_for(tmp_path / "run")) == tuned(pl.Trainer(**lib.QUIET))


def test_an_object_that_a_new_model_does_not_save_is_named(tmp_path):
    class Late(lib.Base):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["late"] = lib.Scaler(1) if self.global_step else None

    class Later(Late):
        def on_save_checkpoint(self, checkpoint):
            pass

    assert lib.fit(Late, tmp_path, 2) == 143
    with pytest.raises(samestep.UserError, match="entry late was a Scaler"):
        lib.fit(Later, tmp_path)


class NoOptimizer(lib.Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(6))

    def training_step(self, batch, index):
        self.total += batch[0].sum(0)

    def configure_optimizers(self):
        return None


class NoValidation(lib.Base):
    validation_step = None


@pytest.mark.parametrize("kind", [NoOptimizer, NoValidation])
def test_a_model_may_lack_a_part(kind, tmp_path):
    assert lib.fit(kind, tmp_path, 6) == 143
    assert lib.fit(kind, tmp_path) == lib.fit_stock(kind)
    assert lib.fit(kind, virtual_devices=2)[0] == 6


def test_a_datamodules_buffer_is_read_as_it_is_now(tmp_path):
    class Memory(pl.LightningDataModule):
        def setup(self, stage):
            self.memory = list(lib.ROWS)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(lib.Sampled(self.memory), 4)

    class Fills(lib.Base):
        def on_train_batch_end(self, *_):
            self.trainer.datamodule.memory.append(lib.ROWS[self.global_step])

    def trained(trainer):
        trainer.fit(model := lib.new(Fills), Memory())
        return lib.outcome(model)

    with pytest.raises(SystemExit):
        trained(lib.trainer_for(tmp_path, stop=6))
    assert trained(lib.trainer_for(tmp_path)) == trained(pl.Trainer(**lib.QUIET))


class EmptyValidation(lib.Scored):
    def val_dataloader(self):
        return torch.utils.data.DataLoader([])


class TakesThree(lib.Base):
    def training_step(self, dataloader_iter):
        batches = [next(dataloader_iter)[0] for _ in range(3)]
        return sum(lib.Base.training_step(self, batch, 0) for batch in batches)


@pytest.mark.parametrize("kind", [EmptyValidation, TakesThree])
def test_a_loader_may_run_out(kind):
    assert lib.fit(kind) == lib.fit_stock(kind)


def test_validation_by_time(tmp_path):
    class Counts(lib.Scored):
        validations = 0
        val_dataloader = lib.Base.train_dataloader

        def on_validation_end(self):
            self.validations += 1

    for seconds, expected in ((1e-6, 12), (3600, 0)):
        trainer = lib.trainer_for(tmp_path / str(seconds), val_check_interval={"seconds": seconds})
        trainer.fit(model := Counts())
        assert model.validations == expected


def test_a_compiled_module(tmp_path):
    model = lib.new(lib.Base)
    lib.trainer_for(tmp_path).fit(torch.compile(model, backend="eager"))
    assert lib.outcome(model) == lib.fit_stock(lib.Base)


def test_a_subclass_whose_fit_is_ours(tmp_path):
    class Trainer(pl.Trainer):
        def fit(self, model, **data):
            samestep.fit(self, model, **data, folder=tmp_path)

    with pytest.raises(SystemExit):
        Trainer(**lib.QUIET, callbacks=[lib.StopAfter(5)]).fit(lib.new(lib.Base))
    (trainer := Trainer(**lib.QUIET)).fit(model := lib.new(lib.Base), ckpt_path=None)
    assert lib.outcome(model) == lib.fit_stock(lib.Base) and type(trainer) is Trainer


def test_an_error_in_a_loaders_hook_leaves_torch_as_it_was():
    class Failing(lib.Iterable):
        def train_dataloader(self):
            raise KeyError("no data")

    before = dict(vars(torch.utils.data.DataLoader))
    with pytest.raises(KeyError, match="no data"):
        lib.fit(Failing)
    assert dict(vars(torch.utils.data.DataLoader)) == before
