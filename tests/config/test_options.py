"""Adding a YAML adds a test."""

import importlib.util

import pytest
import torch
from harness import ROOT, execute, job
from omegaconf import MissingMandatoryValue

from samestep.config import checks
from samestep.config.instantiate import target
from samestep.errors import UserError
from samestep.system.nodes import flattened

CONF = ROOT / "conf"
OPTIONS = sorted(
    f"{path.parent.name}={path.stem}"
    for path in CONF.glob("*/*.yaml")
    if path.parent.name not in ("hydra", "local")
)
# These need a GPU, several jobs or a task of their own kind, and have tests of their own beside these.
ELSEWHERE = (
    "callbacks=finetune",
    "dataset=",
    "model=",
    "experiment=",
    "federation=",
    "sweep=",
    "debug=verify",
    "logger=wandb",
)
SHORT = (
    "trainer.max_epochs=1",
    "trainer.max_steps=2",
    "trainer.limit_val_batches=1",
    "trainer.limit_test_batches=1",
)
LACKS = {
    "cuhkpedes": r"CUHK-PEDES.*dataset\.root",
    "icfgpedes": r"ICFG-PEDES.*dataset\.root",
    "rstpreid": r"RSTPReid.*dataset\.root",
    "pedes_all": r"CUHK-PEDES.*dataset\.root",
    "retrieval_folder": r"something.*imgs",
    "traffic_file": r"dataset\.path=FILE",
    "hzmetro": r"dataset\.path.*hzmetro\.csv",
    "text_files": r"dataset\.path='data",
    "text_windows": r"dataset\.path=input",
    "metr_la": r"metr-la\.h5.*dataset\.root",
    "pems_bay": r"pems-bay\.h5.*dataset\.root",
    **{f"pems0{number}": rf"PEMS0{number}\.npz.*dataset\.root" for number in "3478"},
}


def filled(*overrides):
    """The job, with a word in each setting that has no default."""
    try:
        return job(*overrides)
    except MissingMandatoryValue as missing:
        return filled(*overrides, f"{missing.full_key}=something")


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_names_real_code(option):
    if option == "sweep=optuna" and not importlib.util.find_spec("optuna"):
        pytest.skip("the optuna extra is not installed")
    composed = filled(option, *([] if option.startswith(("dataset=", "experiment=")) else ["dataset=toy"]))
    checks.check(composed)
    for key, value in flattened(composed.cfg):
        if key.endswith("_target_"):
            assert callable(target(key, {"_target_": value}))
    assert (CONF / option.replace("=", "/")).with_suffix(".yaml").read_text().startswith("#"), (
        "say what it is"
    )


@pytest.mark.slow
@pytest.mark.parametrize("option", [option for option in OPTIONS if not option.startswith(ELSEWHERE)])
def test_every_general_option_trains(option, train, tmp_path):
    settings = ["dataset=toy", "loader.batch_size=8", option]
    if option in ("trainer=gpu", "trainer=ddp", "trainer=mps"):
        kind = "mps" if option == "trainer=mps" else "gpu"
        settings.append(f"trainer.accelerator={kind}")
        if not (torch.mps if kind == "mps" else torch.cuda).device_count():
            with pytest.raises(UserError, match="more GPUs than the 0"):
                train(*settings, "trainer.devices=2")
            return
    if option == "resume=must":
        train(*settings[:2], dir=tmp_path / "run", stop_at="train after 1")
    run = train(*settings, dir=tmp_path / "run")
    assert run.result["status"] == "finished" and run.result["step"] == len(run.rows) > 0


@pytest.mark.slow
@pytest.mark.parametrize("option", [option for option in OPTIONS if option.startswith("dataset=")])
def test_every_data_set_trains_or_says_what_it_lacks(option):
    """A data set whose name is not here must train without a download. Each task's tests read files for these."""
    lacks = LACKS.get(option.removeprefix("dataset="))
    if lacks is None:
        assert execute(filled(option, *SHORT))["step"] == 2
    else:
        with pytest.raises(UserError, match=lacks):
            execute(filled(option, *SHORT))


@pytest.mark.slow
def test_overfitting_overfits(train):
    rows = train("dataset=toy", "debug=overfit", "model._target_=toy.broken.Noiseless").rows
    losses = [float(row["train/loss"]) for row in rows]
    assert sum(losses[-20:]) / 20 < 0.75 * losses[0]  # one step's loss is mostly its augmentation's luck


def test_several_callbacks_at_once(train):
    run = train(
        "dataset=toy", "callbacks=[learning_rate,throughput,early_stopping]", "trainer.log_every_n_steps=1"
    )
    assert {"lr-Adam", "time/samples_per_second"} <= set(
        (run.dir / "metrics.csv").read_text().split()[0].split(",")
    )
    assert "EarlyStopping" in str(run.checkpoint("last")["callbacks"])


@pytest.mark.slow
def test_compiling_changes_only_rounding(train, tmp_path):
    compiled, plain = train("dataset=toy", "compile=true", dir=tmp_path / "run"), train("dataset=toy")
    torch.testing.assert_close(compiled.weights, plain.weights)
