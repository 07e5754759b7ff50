"""`samestep.fit` on an ordinary Lightning script."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
import toy
from clusters import until
from harness import Python
from pytorch_lightning.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import samestep


class Model(pl.LightningModule):
    """It has what a resume tends to lose: BatchNorm, epoch means, a plateau on them, and hooks with effects."""

    def __init__(self, lr=0.05, root=Path("somewhere")):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(9, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 5)
        )
        self.register_buffer("scale", torch.tensor(1.0))
        self.means = {}

    def on_train_epoch_start(self):
        self.scale *= 0.9
        self.smoothing = 0.1 * self.current_epoch

    def training_step(self, batch, batch_idx):
        logits = self.net(batch["image"]) * self.scale
        loss = nn.functional.cross_entropy(logits, batch["label"], label_smoothing=self.smoothing)
        self.log("train_loss", loss, on_epoch=True, batch_size=len(logits), sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])
        self.log("val_loss", loss, batch_size=len(batch["label"]), sync_dist=True)

    def on_train_epoch_end(self):
        self.means[self.current_epoch] = {k: v.item() for k, v in self.trainer.callback_metrics.items()}

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "train_loss_epoch"}}


class Module(pl.LightningDataModule):
    def train_dataloader(self):
        sampler = WeightedRandomSampler(torch.arange(22), 12, generator=torch.Generator().manual_seed(1))
        return DataLoader(toy.read().train, 4, sampler=sampler)

    def val_dataloader(self):
        return DataLoader(toy.read().val, 5)


def fit(folder, stop_at=None, with_module=False, devices=1, batch_size=6, max_time=None, **hparams):
    pl.seed_everything(3, verbose=False)
    model, data = Model(**hparams), toy.read(size=18)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        max_time=max_time,
        callbacks=[EarlyStopping("val_loss", patience=9), toy.Events(stop_at)],
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    if with_module:
        samestep.fit(trainer, model, Module(), folder=folder)
    else:
        samestep.fit(
            trainer,
            model,
            DataLoader(data.train, batch_size, shuffle=True),
            DataLoader(data.val, 5),
            folder=folder,
        )
    return model


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("with_module", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_plain_script_resumes_exactly_from_any_moment(with_module, tmp_path, notes):
    reference = fit(tmp_path / "reference", with_module=with_module)
    for number, moment in enumerate(notes("events")):
        with pytest.raises(SystemExit, match="143"):
            fit(tmp_path / str(number), moment, with_module)
        resumed = fit(tmp_path / str(number), with_module=with_module)
        torch.testing.assert_close(resumed.state_dict(), reference.state_dict(), rtol=0, atol=0)
        assert resumed.means == reference.means, moment
    notes("events")
    finished = fit(tmp_path / "reference", with_module=with_module)
    torch.testing.assert_close(finished.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert finished.means == reference.means and not [each for each in notes("events") if "train" in each]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 1.0}, "lr: 0.05 -> 1.0"),
        ({"batch_size": 3}, "3 batches"),
        ({"batch_size": 7}, "batches differ"),
    ],
)
def test_a_changed_script_is_refused(change, message, tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, "train after 1")
    with pytest.raises(samestep.UserError, match=message):
        fit(tmp_path, **change)


@pytest.mark.slow
def test_max_time_is_a_stop_and_not_the_end(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path / "run", max_time={"microseconds": 1})
    torch.testing.assert_close(fit(tmp_path / "run").state_dict(), fit(tmp_path).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_under_lightnings_own_ddp_launcher(tmp_path):
    def script(name, *stop_at):
        return Python(__file__, tmp_path / name, *stop_at).wait(linger=10)

    assert script("stopped", "train after 3") == 128 + signal.SIGTERM
    assert script("stopped") == script("reference") == 0
    ours, theirs = (
        torch.load(tmp_path / name / "last.ckpt")["state_dict"] for name in ("stopped", "reference")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        fit(*sys.argv[1:], devices=2)
    except SystemExit:
        # As an upload would, rank zero outlasts the other. Lightning looks for failed ranks every five seconds.
        for rank in psutil.Process().children():
            until(lambda rank=rank: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)
            time.sleep(5.5)
        raise
