"""What `samestep.fit` says and refuses, and scripts that are not written as ours are."""

import enum
import os
from datetime import timedelta
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from harness import Python, in_bash, on_ranks, open_as
from torch.utils import data
from toy import scripts, stateful

import samestep

pytestmark = pytest.mark.filterwarnings("ignore")

SCRIPT = """
import os, signal, sys
import lightning as L, torch, samestep
from lightning.pytorch.callbacks import EMAWeightAveraging

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.steps = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout()), 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.log("loss", loss := self.net(batch).square().mean() / self.steps, on_epoch=True)
        if self.steps == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(24.0).view(12, 2), 2, shuffle=True)

def fit(folder, source, **options):
    L.seed_everything(0)
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False,
                        max_time="01:00:00:00", enable_progress_bar=False, callbacks=[EMAWeightAveraging(decay=0.5)])
    samestep.fit(trainer, model := Model(), source, folder=folder, **options)
    return model.net[0].weight.tolist(), trainer.callback_metrics["loss_epoch"].item()

resumed = fit(sys.argv[1], Data().train_dataloader(), virtual_devices=int(sys.argv[3]))
assert resumed == fit(sys.argv[1] + "-whole", Data(), virtual_devices=int(sys.argv[3]))
"""


@pytest.mark.slow
def test_a_script_that_imports_lightning_stops_with_a_line_and_fails_without_a_traceback(
    tmp_path, monkeypatch
):
    pytest.importorskip("lightning")
    (tmp_path / "script.py").write_text(SCRIPT)

    monkeypatch.chdir(tmp_path)

    stopped = Python("script.py", "run", 4, 2, before=[partial(open_as, os.devnull, 1)])  # leaves stderr
    assert stopped.wait() == 143 and "Stopped at step 4, which is saved in run." in stopped.output
    # In a new interpreter, which reports the error itself.
    mistaken = Python("script.py", "run", 0, 3, prefix=in_bash('"$@" >/dev/null'))
    assert mistaken.wait() == 2 and "Traceback" not in mistaken.output
    assert mistaken.output.splitlines()[-1].startswith(
        "error: run/last.ckpt was trained with virtual_devices=2"
    )
    resumed = Python("script.py", "run", 0, 2)
    assert resumed.wait() == 0, resumed.output


def _by_subset():
    return data.random_split(
        scripts.points(40),
        [30, 10],
        torch.Generator().manual_seed(np.random.default_rng().integers(2**31).item()),
    )


def _by_tensors():
    order = np.random.default_rng().permutation(40)
    return [data.TensorDataset(*scripts.points(40)[part]) for part in (order[:30], order[30:])]


@pytest.mark.parametrize("split", [_by_subset, _by_tensors])
def test_a_split_without_a_seed_is_noticed(split, tmp_path):
    class Splitting(stateful.Plain):
        def setup(self, stage):
            self.sets = split()

        def train_dataloader(self):
            return data.DataLoader(self.sets[0], 5)

    assert stateful.fit(Splitting, tmp_path, "train after 2") == 143
    with pytest.raises(samestep.UserError, match=r"training set has other samples.*seed_everything"):
        stateful.fit(Splitting, tmp_path)


def test_a_changed_sample_is_left_to_the_check(tmp_path):
    class Mended(stateful.Plain):
        def train_dataloader(self):
            (dataset := scripts.points(12)).tensors[0][0] = 0
            return data.DataLoader(dataset, 4, shuffle=True)

    assert stateful.fit(stateful.Plain, tmp_path, "train after 2") == 143
    with pytest.raises(samestep.UserError, match="differs in the batch of step 3"):
        stateful.fit(Mended, tmp_path)


Mode = enum.Enum("Mode", "FAST SLOW")
VALUES = {
    "nan": (float("nan"), 1.0),
    "enum": (Mode.FAST, Mode.SLOW),
    "keys": ({Mode.FAST: 1, (1, 2): 2, None: 3}, {Mode.FAST: 2}),
    "set": ({"a", "b"}, {"a"}),
    "array": (np.ones(3), np.ones(4)),
    "tensor": (torch.ones(2), torch.ones(3)),
    "class": (torch.nn.ReLU, torch.nn.GELU),
    "function": (torch.tanh, torch.sin),
    "dtype": (torch.float32, torch.float64),
    "other": (timedelta(1), Fraction(1, 2)),
}


@pytest.mark.parametrize("name", VALUES)
def test_any_hyperparameter_survives_a_resume_and_a_change_is_refused(name, tmp_path):
    def with_value(value):
        class Model(stateful.Plain):
            def __init__(self):
                super().__init__()
                self.save_hyperparameters({"value": value})

            def on_train_end(self):
                assert self.hparams.value is value

        return Model

    value, other = VALUES[name]
    assert stateful.fit(with_value(value), tmp_path, "train after 2", max_epochs=1) == 143
    with pytest.raises(samestep.UserError, match="other hyperparameters"):
        stateful.fit(with_value(other), tmp_path, max_epochs=1)
    assert stateful.fit(with_value(value), tmp_path, max_epochs=1)["step"] == 3


@pytest.mark.slow
def test_the_scripts_own_ddp_options_hold(tmp_path):
    """Reentrant checkpointing fails if DDP looks for unused parameters."""
    options = {"size": 24}
    reference, resumed = on_ranks(
        3, stateful.stopped_again_and_again, stateful.Wide, tmp_path, ["train after 3"], options
    )
    assert resumed == reference


def test_a_strategy_that_pickles_the_model_is_refused():
    with pytest.raises(samestep.UserError, match="pickles the model"):
        stateful.fit(stateful.Plain, strategy="ddp_spawn")


def test_a_trial_run_leaves_no_checkpoint(tmp_path):
    assert stateful.fit(stateful.Plain, tmp_path, fast_dev_run=True)["step"] == 1
    assert not (tmp_path / "resume").exists()
