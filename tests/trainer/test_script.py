"""`samestep.Trainer` and `samestep.resumable`."""

import pickle

import pytest
import pytorch_lightning as pl
import torch
from harness import COLD, Python, on_ranks
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader
from toy import libraries as lib

import samestep

pytestmark = pytest.mark.filterwarnings("ignore")

CLI = """
import os, signal, torch, samestep
from PACKAGE import LightningDataModule, LightningModule
from PACKAGE.cli import LightningCLI
from samestep.resume.store import weights_sha256

class Model(LightningModule):
    def __init__(self, width: int = 2):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Dropout())

    def training_step(self, batch, index):
        if str(self.global_step) == os.environ["STOP"]:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.net(batch).square().mean()

class Data(LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(24.0).view(12, 2), 2, shuffle=True)

cli = LightningCLI(Model, Data, trainer_class=samestep.Trainer, seed_everything_default=0, save_config_callback=None)
print(cli.trainer.global_step, weights_sha256(cli.model.state_dict()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_it_is_lightning_clis_trainer(package, tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cli.py").write_text(CLI.replace("PACKAGE", package))

    def run(folder, stop=""):
        options = [
            "--optimizer=Adam",
            "--model.width=3",
            "--trainer.max_epochs=2",
            "--trainer.accelerator=cpu",
        ]
        options += [f"--trainer.folder={folder}", "--trainer.virtual_devices=2", "--trainer.logger=false"]
        prefix = COLD if package == "pytorch_lightning" else None  # the server has imported the other
        command = Python("cli.py", "fit", *options, env={"STOP": stop}, prefix=prefix)
        return command.wait(), command.output.splitlines()[-1]

    assert run("stopped", stop="3") == (
        143,
        "Stopped at step 4, which is saved in stopped. Run the script again to continue.",
    )
    assert run("stopped") == (whole := run("whole")) and whole[1].startswith("6 ")


def test_it_takes_a_model_of_either_package(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.demos.boring_classes import BoringModel

    for number, model in enumerate((BoringModel(), lib.Base())):
        (trainer := samestep.Trainer(folder=tmp_path / str(number), **lib.QUIET, max_steps=2)).fit(model)
        assert trainer.global_step == 2 and isinstance(trainer, (lightning.Trainer, pl.Trainer)[number])
    changed = samestep.Trainer(folder=tmp_path, **lib.QUIET)
    changed.limit_train_batches = 1
    with pytest.raises(samestep.UserError, match="Import only that"):
        changed.fit(lib.Base())


def test_a_fit_needs_a_folder_unless_it_is_a_trial():
    with pytest.raises(samestep.UserError, match="needs a folder"):
        lib.trainer_for().fit(lib.Base())
    (trainer := lib.trainer_for(fast_dev_run=True)).fit(lib.Base())
    assert trainer.global_step == 1


def test_another_seed_needs_another_folder(tmp_path):
    lib.fit(lib.Base, tmp_path)
    pl.seed_everything(2)
    with pytest.raises(samestep.UserError, match="seed_everything: 1 -> 2"):
        lib.trainer_for(tmp_path).fit(lib.Base())


def test_plugins_are_lightnings(tmp_path):
    def options():
        return {"plugins": [MixedPrecision("bf16-mixed", "cpu")]}

    assert lib.fit(lib.Base, **options()) == lib.fit_stock(lib.Base, **options()) != lib.fit_stock(lib.Base)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "virtual"), [(1, None), (1, 4), (3, None), (2, 1)])
def test_each_sample_counts_once(devices, virtual):
    for kind, factor in ((DataLoader, 1), (lib.Doubling, 2)):
        run = lib.evaluate if devices == 1 else lambda *given: on_ranks(devices, lib.evaluate, *given)
        scores, predicted, indices = run(kind, virtual)
        assert scores == [{"mean": pytest.approx(factor * lib.POINTS[:23].mean().item()), "rows": 23}] * 2
        assert predicted == (factor * lib.POINTS[:23, 0]).tolist() and indices == list(range(23))


def test_hooks_find_the_users_own_loader(tmp_path):
    seen = []

    class Looks(lib.Base):
        def on_train_epoch_start(self):
            seen.append(self.trainer.train_dataloader)

    loader = DataLoader(lib.ROWS, 6)
    for count in (1, 2):
        lib.trainer_for(tmp_path / str(count), max_epochs=1, virtual_devices=count).fit(Looks(), loader)
    assert seen[0] is loader
    assert isinstance(seen[1], DataLoader) and (seen[1].dataset, len(seen[1])) == (
        lib.ROWS,
        2,
    )  # as under DDP


def test_lightnings_warnings_still_come(tmp_path):
    with pytest.warns(PossibleUserWarning, match="turn shuffling off"):
        lib.trainer_for(tmp_path).fit(lib.Scored(), val_dataloaders=DataLoader(lib.ROWS, 6, shuffle=True))
    with pytest.warns(PossibleUserWarning, match="have no `val_dataloader`"):
        lib.trainer_for(tmp_path / "other").fit(lib.Scored())


@pytest.mark.parametrize("steps", [4, 6])
def test_ckpt_path_is_the_start_until_there_is_a_checkpoint_of_its_own(steps, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "stock", every_n_train_steps=steps)
    lib.fit_stock(lib.Base, max_steps=steps, callbacks=[saver], enable_checkpointing=True)
    with pytest.raises(SystemExit):
        lib.trainer_for(tmp_path / "ours", stop=9).fit(lib.Base(), ckpt_path=tmp_path / "stock.ckpt")
    for folder, start in (("ours", "stock.ckpt"), ("another", "ours/previous.ckpt")):
        lib.trainer_for(tmp_path / folder).fit(model := lib.Base(), ckpt_path=tmp_path / start)
        assert lib.outcome(model) == lib.fit_stock(lib.Base)


def test_each_fit_of_one_trainer_has_its_own_folder(tmp_path):
    def script(trainer):
        trainer.fit(model := lib.new(lib.Base))
        trainer.fit_loop.epoch_loop.max_steps = 11
        trainer.fit(model, DataLoader(lib.ROWS, 4))
        return lib.outcome(model)

    with pytest.raises(SystemExit):
        script(lib.trainer_for(tmp_path, stop=8, max_steps=6))
    assert script(lib.trainer_for(tmp_path, max_steps=6)) == script(pl.Trainer(**lib.QUIET, max_steps=6))


@pytest.mark.slow
def test_a_librarys_fits_resume(tmp_path):
    lightnings = pl.Trainer.fit
    with pytest.raises(SystemExit):
        lib.library(tmp_path / "stopped", stop=7)
    assert [torch.load(tmp_path / f"stopped/fit-{n}/last.ckpt")["global_step"] for n in (1, 2)] == [12, 7]
    assert lib.library(tmp_path / "stopped") == lib.library(tmp_path / "whole")
    assert pl.Trainer.fit is lightnings


def test_it_can_be_pickled_after_a_fit(tmp_path):
    (trainer := lib.trainer_for(tmp_path)).fit(lib.Base())
    assert pickle.loads(pickle.dumps(trainer)).global_step == 12


def test_hooks_come_in_lightnings_order(tmp_path):
    """Our loops are written out, so this is the alarm for a Lightning that has changed its own."""
    hooks = [name for name in vars(pl.Callback) if name.startswith("on_") and "checkpoint" not in name]

    def calls_of(make_trainer):
        calls = []

        def noting(name):
            return lambda self, trainer, *_: calls.append((name, trainer.current_epoch, trainer.global_step))

        noter = type("Noter", (pl.Callback,), {name: noting(name) for name in hooks})()
        trainer = make_trainer(callbacks=[noter], num_sanity_val_steps=1, val_check_interval=0.5)
        model, loaders = lib.Scored(), [DataLoader(lib.ROWS, 12)]
        trainer.fit(model, val_dataloaders=loaders)
        for stage in (trainer.validate, trainer.test, trainer.predict):
            stage(model, loaders)
        return calls

    stock = calls_of(lambda **options: pl.Trainer(**lib.QUIET | options))
    assert calls_of(lambda **options: lib.trainer_for(tmp_path, **options)) == stock
