"""After an exception, a run goes on from its last checkpoint, and ends as it would have."""

import errno

import harness
import pytest
import torch
import toy
from harness import Run, assert_identical
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from toy.mishaps import TASK

import samestep
from samestep.errors import Crash
from samestep.system.hooks import Wrapped

TWO, TURNS = "trainer.devices=2", "virtual_devices=4"


def model(name):
    return f"model._target_=toy.mishaps.{name}"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("plan", "options", "saved"),
    [
        ("loss 8 raise", [], 5),
        ("backward 8 raise", [], 5),
        ("batch-end 8 raise", [], 5),
        ("evaluate 10 raise", [], 5),
        ("epoch-end 10 raise", [], 5),
        ("loss 8 raise", ["resume.every_n_steps=1"], 8),
        ("loss 8 raise", [TURNS, "callbacks=ema"], 5),
        ("loss 8 raise", [model("Teaching")], 5),
        ("loss 4 raise", ["trainer.accumulate_grad_batches=2"], 3),
        ("loss 8 raise", [TWO], 5),
        slow("loss 8 raise first", [TWO], 5),
        slow("backward 8 raise", [TWO, TURNS], 5),
        slow("evaluate 10 raise", [TWO, "callbacks=ema"], 5),
    ],
)
def test_an_exception_is_recorded_and_the_run_goes_on(plan, options, saved, tmp_path, monkeypatch):
    def train(dir):
        return harness.train(*TASK, *options, dir=dir)

    reference, run = train(tmp_path / "reference"), Run(tmp_path / "run")
    monkeypatch.setenv("TOY_MISHAP", plan)
    with pytest.raises(Crash if TWO in options else toy.PlannedCrash, match="as planned"):
        train(run.dir)
    assert (run.result["status"], run.result["error"]) == ("failed", "PlannedCrash('as planned')")
    assert run.result["step"] == run.checkpoint("last")["global_step"] == saved
    assert_identical(train(run.dir), reference)


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_call_of_exit_is_a_failure_too(devices, train, tmp_path):
    with pytest.raises(Crash if devices > 1 else SystemExit, match="as planned"):
        train(*TASK, model("Exiting"), f"trainer.devices={devices}", dir=tmp_path / "run")
    result = Run(tmp_path / "run").result
    assert (result["status"], result["error"]) == ("failed", "SystemExit('as planned')")


def test_a_script_gets_its_own_exception_and_model_back(tmp_path):
    class Failing(BoringModel):
        def training_step(self, batch, batch_idx):
            if batch_idx == 3:
                raise PermissionError(errno.EACCES, "as planned")
            return super().training_step(batch, batch_idx)

        def on_train_epoch_start(self):
            pass

    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    with pytest.raises(PermissionError):
        samestep.fit(trainer, failing := Failing(), folder=tmp_path)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 0
    assert not [name for name, value in vars(failing).items() if isinstance(value, Wrapped)]
