"""Nothing flatters a score or drops one."""

import csv

import pytest
import torch
import toy
from harness import TOY_CONF, Command, Run, evaluate, execute, export, job
from omegaconf.errors import OmegaConfBaseException
from toy.readers import TASK, write_table

import samestep
from samestep.commands.launch.command_line import explained
from samestep.errors import UserError


def configured(folder, text):
    (folder / "conf/experiment").mkdir(parents=True)
    (folder / "conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return f"hydra.searchpath=[{TOY_CONF},{folder}/conf]", "experiment=mine"


@pytest.mark.slow
def test_the_best_accuracy_is_the_highest(train, tmp_path):
    run = train("dataset=toy", "trainer.max_epochs=4", *configured(tmp_path, "best: {metric: accuracy}"))
    scores = [float(row["val/accuracy"]) for row in run.rows if "val/accuracy" in row]
    assert min(scores) < run.result["best"]["score"] == pytest.approx(max(scores))


def test_a_direction_is_never_inherited_from_another_metric(tmp_path):
    with pytest.raises(OmegaConfBaseException) as unknown:
        job("dataset=toy", "best.metric=top1")
    assert explained(unknown.value).startswith(
        "Set best.mode=... on the command line: the name top1 does not"
    )
    own = configured(tmp_path, "best: {metric: accuracy, mode: max}")
    with pytest.raises(UserError, match=r"best\.metric=loss is usually best at its min.*best\.mode=min"):
        execute(job("dataset=toy", *own, "best.metric=loss"))
    assert job("dataset=toy", "best.metric=top1", "best.split=null").settings.best.mode == "min"


@pytest.mark.slow
def test_a_held_out_fold_chooses_no_checkpoint(train, tmp_path):
    settings = (
        *TASK,
        "dataset._target_=toy.readers.in_folds",
        f"dataset.root={write_table(tmp_path / 'data')}",
    )
    sweep = Command(*settings, "sweep=folds", "dataset.folds=2", f"hydra.sweep.dir={tmp_path}/sweep")
    assert sweep.wait() == 0, sweep.output
    runs = [train(*settings, f"+dataset.fold={fold}", "+dataset.folds=2") for fold in range(2)]
    last = [float(run.rows[-1]["val/loss"]) for run in runs]
    assert sum(run.result["best"]["score"] for run in runs) < sum(last)  # the labels are noise
    with (tmp_path / "sweep/folds.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["test/loss mean"]) == pytest.approx(sum(last) / 2) and "val/loss mean" not in row
    fold = min(tmp_path.glob("sweep/*/run.json")).parent
    scored = evaluate(f"checkpoint={fold}", *(each for each in settings if "_target_" in each))
    assert scored["metrics"] == Run(fold).result["metrics"] and "test/loss" in scored["in_tables_as"]


@pytest.mark.slow
def test_hooks_without_super_lose_no_score_and_all_that_is_logged_is_kept(train, uninterrupted):
    plain, own = uninterrupted("dataset=toy").result["metrics"], "model._target_=toy.readers.Forgetful"
    run, logged = train("dataset=toy", own), {"test/mine": 1, "test/plain": 2, "test/group/other": 3}
    assert run.result["metrics"] == plain | logged | {"val/seen": 1}
    tested = {name: value for name, value in run.result["metrics"].items() if name.startswith("test/")}
    assert evaluate(f"checkpoint={run.dir}", own)["metrics"] == tested


@pytest.mark.parametrize("more", [(), pytest.param(("virtual_devices=3",), marks=pytest.mark.slow)], ids=str)
def test_a_metric_whose_lists_differ_in_length_counts_each_sample_once(more, train):
    settings = ("dataset=toy", "model._target_=toy.readers.Detecting", "dataset.val=11", "dataset.test=1")
    metrics = train(*settings, "trainer.devices=2", *more).result["metrics"]
    for split in ("val", "test"):
        points = getattr(toy.read(val=11, test=1), split)
        pixels = sum(
            image[:, : 1 + n % 3].sum() for image, n in zip(points.images, points.labels, strict=True)
        )
        expected = pixels + 100 * points.labels.sum() + 10_000 * len(points)
        assert metrics[f"{split}/by_image"] == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("in_setup", [False, True])
def test_every_command_has_the_attributes_of_the_best_checkpoint(in_setup, train):
    own = "model._target_=toy.readers.Averaging"
    settings = ("dataset=toy", own, f"+model.in_setup={in_setup}", "best.mode=max", "seed=1")
    run, short = train(*settings, "trainer.max_epochs=3"), train(*settings, "trainer.max_epochs=1")
    assert run.result["best"]["step"] == short.result["step"] == 5
    assert run.result["metrics"] == short.result["metrics"]
    scored = evaluate(f"checkpoint={run.dir}", own, "split=val")["metrics"]
    assert scored["val/loss"] == pytest.approx(run.result["best"]["score"])

    data = toy.read().val
    for path in (run.dir, export(f"checkpoint={run.dir}", own)):
        model = samestep.load(path)
        losses = model.evaluate({"image": data.images, "label": torch.from_numpy(data.labels)})["loss"]
        assert losses.mean().item() == pytest.approx(run.result["best"]["score"])
        assert (model.steps, next(model.loaded)) == (5, "after 5")


@pytest.mark.slow
def test_the_users_config_wins_over_ours(tmp_path, monkeypatch):
    (tmp_path / "conf/optimizer").mkdir(parents=True)
    (tmp_path / "conf/optimizer/adam.yaml").write_text("_target_: torch.optim.Adam\nbetas: [0.5, 0.6]\n")
    for group in ("dataset", "model"):
        (tmp_path / "conf" / group).symlink_to(TOY_CONF / group)
    monkeypatch.chdir(tmp_path)
    command = Command("dataset=toy", "run.dir=run", config_dir=None)
    assert command.wait() == 0, command.output
    (state,) = Run(tmp_path / "run").checkpoint("last")["optimizer_states"]
    assert list(state["param_groups"][0]["betas"]) == [0.5, 0.6]
