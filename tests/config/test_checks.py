"""A mistake exits 2 before training, in a few lines that name the key."""

import re
import subprocess
import sys

import pytest
import toy
from harness import ROOT, TOY_CONF, Command, job

from samestep import Data, UserError

MISTAKES = {
    "sampler=identity loader.batch_size=6": "loader.batch_size=6 must be a multiple of sampler.num_instances=4",
    "sampler=identity loader.batch_size=24": "needs 6 identities .* has 5. Lower loader.batch_size to 20",
    "trainer.accelerator=gpu trainer.devices=99": "trainer.devices=99 asks for more GPUs",
    "dataset.val=0": "best.split=val, but dataset=toy has no val split. Use best.split=null",
    "best.split=null scheduler=plateau": "need validation",
    "loader.batch_size=0": "loader.batch_size=0 must be a whole number from 1",
    "seed=null": "seed=None must be",
    "trainer.max_time=1h": "trainer.max_time='1h' must be DD:HH:MM:SS",
    "trainer.precision=17": "Precision 17 is invalid",
    "trainer.val_check_interval=6": "more than an epoch's 5 batches",
    "trainer.limit_val_batches=0.1": "leaves no val batch",
    "trainer.limit_train_batches=0.1": "leaves none of the 5 batches",
    "trainer.max_epochs=null": "no end",
    "optimizer.lr=-1": "optimizer .*Invalid learning rate",
    "best.metric=r1": "best.metric=r1 is not among the metrics: loss, accuracy",
    "scheduler=plateau scheduler.factor=2": "scheduler .*Factor should be",
    "scheduler=multistep scheduler.milestones=3": "scheduler .*milestones",
    "scheduler=plateau trainer.check_val_every_n_epoch=null trainer.val_check_interval=7": "in each epoch",
    "sampler=weighted sampler.num_samples=1e2": "sampler.num_samples=100.0 must be a whole number",
    "+sampler.drop_last=no": "must be true or false",
    "model.width=2.5": "model .*'width': 2.5",
    "best.metric=val/accuracy": "Write best.metric=accuracy",
    "+data.size=7": "data.size would not reach the data set",
    "+datamodule.workers=4 run.name=${paths.data}": "datamodule.workers would not reach",
    "best.metric=null": "best.split=val needs a best.metric",
    "tags=foo": "tags='foo' must be a list",
    "paths.outputs=null": "paths.outputs=None must be a path",
    "loader=5": "loader=5 must be a group",
    "trainer.max_time=-5": "trainer.max_time=-5 must be",
    "optimizer.lr=fast": "optimizer.lr='fast' must be",
    "+trainer.strategy=ddp_spawn": "trainer.strategy cannot be set",
    "+trainer.max_epoch=1": "max_epoch",
    "+loader.batchsize=1": "loader.batchsize is not a setting",
    "+model.widht=3": "model.widht is not an argument of toy.Net. Try: width",
    "model._target_=toy.Nett": "model._target_=toy.Nett cannot be imported",
    "model._target_=toy.Points ~model.width": "model=toy does not fit dataset=toy",
    "dataset.size=0": "no samples to train on",
    "init_from=nowhere.ckpt": "init_from=nowhere.ckpt is not a file",
    "resume.path=nowhere.ckpt": "no checkpoint file at",
    "logger=csv logger.csv._target_=nowhere.Logger": "logger.csv._target_",
}


def test_a_group_named_data_may_feed_interpolations():
    assert job("dataset=toy", "+data.size=7", "dataset.size=${data.size}").cfg["dataset"]["size"] == 7


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_before_a_run_begins(mistake, train, tmp_path):
    with pytest.raises(UserError, match=MISTAKES[mistake]) as error:
        train("dataset=toy", *mistake.split())
    assert len(str(error.value).splitlines()) <= 3
    assert not list(tmp_path.glob("outputs/*/checkpoints"))


def test_a_wrong_metric_that_a_callback_might_have_logged_is_named_at_the_first_validation(train):
    with pytest.raises(UserError, match=r"best\.metric=r1 is not among the metrics: loss, accuracy"):
        train("dataset=toy", "best.metric=r1", "best.patience=1", "+callbacks.mine._target_=toy.Events")


def test_a_generator_is_no_data_set(train, monkeypatch):
    monkeypatch.setattr(toy, "read", lambda **_: Data((each for each in [0]), [0], facts={"num_classes": 2}))
    with pytest.raises(UserError, match=r"is a generator.*IterableDataset"):
        train("dataset=toy")


@pytest.mark.slow
def test_on_several_ranks_it_is_told_once():
    command = Command("dataset=toy", "sampler=identity", "trainer.devices=3")
    assert command.wait() == 2
    assert command.output.startswith("error: loader.batch_size=5") and len(command.output.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        ("--help", 0, r"Examples.*sampler: identity, random, sequential, weighted"),
        ("--cfg job", 0, "batch_size: 5"),
        ("sampler=identy", 2, "^error: sampler=identy is unknown. Choose from: identity, random"),
        ("trainer.device=2", 2, "^error: trainer.device is not a setting here. Did you mean trainer.devices"),
        ("trainer.devices=1,2", 2, "--multirun"),
        ("loader.batch_size=half", 2, "^error: loader.batch_size='half'"),
        ("+model.size=???", 2, r"^error: Set model.size=\.\.\. on the command line"),
        ("seed", 2, "^error: .*seed"),
    ],
)
def test_these_answer_without_importing_torch(arguments, code, expected):
    line = [sys.executable, "-X", "importtime", ROOT / "src/train.py", f"--config-dir={TOY_CONF}"]
    flags = arguments.split()
    done = subprocess.run([*line, *flags, "dataset=toy"], capture_output=True, text=True)
    said = "\n".join(
        line for line in (done.stdout + done.stderr).splitlines() if not line.startswith("import time")
    )
    assert done.returncode == code and re.search(expected, said, re.DOTALL), said
    assert "Traceback" not in said and not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)
