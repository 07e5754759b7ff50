"""Any LightningModule and any LightningDataModule under the commands."""

import ast
import inspect
import json

import pytest
import torch
from harness import (
    COLD,
    ROOT,
    TOY_CONF,
    Command,
    Python,
    assert_identical,
    evaluate,
    execute,
    export,
    job,
    with_defaults,
)

import samestep
from samestep.commands import train as train_command
from samestep.errors import UserError

pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")

TEMPLATE = ("dataset=template", "model=template", "trainer.max_epochs=3", "virtual_devices=2")


@pytest.mark.slow
def test_lightning_is_quiet_although_the_model_imports_it_late():
    command = Command(*TEMPLATE, "trainer.max_steps=1", prefix=COLD)
    assert command.wait() == 0 and "TPU" not in command.output, command.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text", "way_out"),
    [
        ("experiment/theirs", "defaults: [override /data: mnist]", "called dataset"),
        ("experiment/theirs", "logger: {csv: {save_dir: '${paths.output_dir}'}}", "delete that entry"),
        ("trainer/default", "trainer: {accelerator: cpu, devices: 1}", "replaces samestep's"),
    ],
)
def test_yaml_that_is_copied_as_it_was_gets_a_way_out(file, text, way_out, tmp_path):
    for name, content in ({"experiment/theirs": "seed: 0"} | {file: text}).items():
        (path := tmp_path / "theirs" / f"{name}.yaml").parent.mkdir(parents=True)
        path.write_text(f"# @package _global_\n{content}")
    command = Command("dataset=roads", "experiment=theirs", f"--config-dir={tmp_path}/theirs", quick=False)
    assert command.wait() == 2 and way_out in command.output, command.output


@pytest.mark.slow
def test_a_project_of_the_template_stops_and_moves(train, tmp_path):
    settings = (*TEMPLATE, "callbacks=ema", "best.patience=9", "run.report=true")
    whole = train(*settings)
    train(*settings, "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 7")
    moved = train(*settings, dir=tmp_path / "run")
    assert moved.result["weights_sha256"] == whole.result["weights_sha256"] and moved.trace == whole.trace
    assert moved.result["metrics"] == pytest.approx(whole.result["metrics"])
    assert {"val/loss", "val/acc", "test/acc"} <= whole.result["metrics"].keys() and whole.result[
        "step"
    ] == 15
    assert train(*settings).dir == whole.dir  # although `prepare_data` has filled its folder


def test_it_is_scored_exported_and_loaded(train):
    run = train(*TEMPLATE)
    for split in ("val", "test"):
        scores = evaluate(f"checkpoint={run.dir}", f"split={split}")["metrics"]
        assert scores[f"{split}/acc"] == run.result["metrics"][f"{split}/acc"]
    model = samestep.load(export(f"checkpoint={run.dir}"), config_dir=TOY_CONF)
    torch.testing.assert_close(model.state_dict(), run.checkpoint("best")["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_eval_keeps_to_the_splits_of_the_run(train, tmp_path):
    run = train(*TEMPLATE)
    scores = evaluate(f"checkpoint={run.dir}", "seed=5", "+dataset.batch_size=4")["metrics"]
    assert scores["test/test_loss"] == pytest.approx(run.result["metrics"]["test/test_loss"])
    with pytest.raises(UserError, match="may hold training samples"):
        evaluate(f"checkpoint={run.dir}", "+dataset.split.sizes=[10,10,40]")
    torch.save(torch.randn(60, 4), tmp_path / "points/points.pt")
    with pytest.raises(UserError, match="may hold training samples"):
        evaluate(f"checkpoint={run.dir}")


@pytest.mark.slow
def test_layers_may_be_built_in_setup(train, tmp_path):
    settings, target = TEMPLATE, "model._target_=toy.template.BuiltLate"
    parent = train(*settings, target, dir=tmp_path / "parent", stop_at="train after 7")
    fork = train(*settings, target, f"resume.fork={parent.path('last')}", "+model.smoothing=0.1")
    scores = evaluate(f"checkpoint={fork.dir}", f"+{target}")["metrics"]
    assert scores["test/test_loss"] == fork.result["metrics"]["test/test_loss"]


@pytest.mark.slow
def test_a_fork_takes_another_rate_from_the_models_config(train, tmp_path):
    parent = train(*TEMPLATE, dir=tmp_path / "parent", stop_at="train after 7")
    fork = (*TEMPLATE, f"resume.fork={parent.path('last')}")
    assert {row["lr"] for row in train(*fork, "model.optimizer.lr=0.002").rows if int(row["step"]) >= 7} == {
        "0.002"
    }
    assert train(*fork).result["weights_sha256"] == train(*TEMPLATE).result["weights_sha256"]
    with pytest.raises(UserError, match="how the optimiser is set up"):
        train(*fork, "model.scheduler.patience=1")


@pytest.mark.slow
def test_lightnings_count_of_steps_holds(train, tmp_path, caplog):
    settings = (*TEMPLATE, "model._target_=toy.template.TwoSteps")
    train(*settings, dir=tmp_path / "run", stop_at="train after 7")
    assert_identical(run := train(*settings, dir=tmp_path / "run"), train(*settings))
    assert run.result["step"] == 30 and "damaged" not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        ("dataset=template", "+model._target_=toy.libraries.OnADataModule", "scheduler=cosine_by_step"),
        ("dataset=toy", "~model", "+model._target_=toy.libraries.OnAReader", "loader.batch_size=5"),
    ],
)
def test_either_goes_with_one_of_ours(settings, train, tmp_path):
    settings = (*settings, "trainer.max_epochs=2")
    train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    assert_identical(run := train(*settings, dir=tmp_path / "run"), train(*settings))
    assert {"val/loss", "test/loss"} <= run.result["metrics"].keys()


@pytest.mark.parametrize("key", ["optimizer.lr=1", "loader.batch_size=2", "scheduler=cosine", "compile=true"])
def test_a_setting_without_effect_is_refused(key, train):
    with pytest.raises(UserError, match=key.partition("=")[0]):
        train(*TEMPLATE, key)


def test_plugins_come_from_the_config(train):
    plugin = "+trainer.plugins=[{_target_:lightning.pytorch.plugins.DoublePrecision}]"
    assert {each.dtype for each in train(*TEMPLATE, plugin).weights.values()} == {torch.float64}


@pytest.mark.slow
def test_it_is_verified(capsys):
    execute(job(*TEMPLATE, "debug=verify"))
    assert "The promise holds" in capsys.readouterr().out


def test_the_clones_steps_are_those_of_the_installed_command():
    (ours,) = (each for each in ast.parse((ROOT / "src/train.py").read_text()).body if hasattr(each, "args"))
    installed = ast.parse(inspect.getsource(train_command.train)).body[0]
    assert list(map(ast.dump, ours.body[2:])) == list(map(ast.dump, installed.body[1:]))


LISTING = """
import atexit, json, runpy, sys
atexit.register(lambda: print(json.dumps([name for name in sys.modules if name.startswith("samestep.")])))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_a_plain_run_imports_no_feature_that_it_does_not_use():
    settings = with_defaults(["dataset=project", "trainer.max_epochs=1"])
    command = Python("-c", LISTING, ROOT / "src/train.py", *settings, prefix=COLD)
    assert command.wait() == 0
    unused = ("streams", "sharding", "federated", "verification", "tasks", "remote.bucket", "remote.mirror")
    imported = json.loads(command.output.splitlines()[-1])
    assert "samestep.task" in imported
    assert [name for name in imported if name.removeprefix("samestep.").startswith(unused)] == []
