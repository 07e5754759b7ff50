"""eval.py on many runs, and what the table makes of it."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import toy
from harness import Command, Python, Run, evaluate
from toy.readers import TASK, write_table

from samestep.errors import UserError
from samestep.runs.entries import entries_in
from samestep.system.urls import local_path

LAB = "import toy\n\n\nclass Net(toy.Net):\n    pass\n"
METRIC = """
    def score(self, outputs, dataset):
        return super().score(outputs, dataset) | {"worst_loss": outputs["loss"].max()}
"""


def losses(run, **settings):
    points = toy.read(**settings).test
    model = toy.Net(5).eval()
    model.load_state_dict(Run(run).checkpoint("best")["state_dict"])
    return model.evaluate({"image": points.images, "label": torch.from_numpy(points.labels)})["loss"].detach()


@pytest.mark.slow
def test_a_new_metric_reaches_the_table_without_training(tmp_path, monkeypatch, notes):
    def score(*more):
        command = Command("checkpoint=outputs/sweep", own, *more, script="eval")
        return command.wait(), command.output

    def table(score):
        options = ("--rows=optimizer.lr", f"--scores={score}", "--table=table.csv")
        command = Python("-m", "samestep.runs.listing", "outputs/sweep", *options)
        assert command.wait() == 0, command.output
        return pd.read_csv("table.csv", dtype={"flaws": str}).fillna({"flaws": ""})

    monkeypatch.chdir(tmp_path)
    Path("lab.py").write_text(LAB)
    own, swept = "model._target_=lab.Net", ("-m", "optimizer.lr=0.01,0.1", "hydra.sweep.dir=outputs/sweep")
    sweep = ("dataset=toy", own, "trainer.max_epochs=1", *swept)
    assert Command(*sweep).wait() == 0
    runs = sorted(entries_in(Path("outputs/sweep")), key=lambda each: each.settings["optimizer.lr"])
    runs = [each.folder for each in runs]
    Path("lab.py").write_text(LAB + METRIC)

    whole = Run(runs[0]).path().read_bytes()
    Run(runs[0]).path().write_bytes(whole[:100])
    code, said = score()
    assert code == 1 and "Scored: 1. Up to date: 0. Failed: 1." in said, said
    assert table("test/worst_loss").flaws[0] == "without a finite test/worst_loss: seed=0"
    Run(runs[0]).path().write_bytes(whole)
    code, said = score("trainer.devices=2")
    assert code == 0 and "Scored: 1. Up to date: 1. Failed: 0." in said, said
    cells = table("test/worst_loss")
    assert cells["mean"].tolist() == pytest.approx([losses(run).max().item() for run in runs])
    assert set(cells.flaws) == {"trained with other code than there is now, but scored with this: seed=0"}
    assert cells.best.sum() == 1

    code, said = score("dataset.seed=1")
    assert code == 0 and "dataset.seed=1:test/loss" in said, said
    for name, seed in (("test/loss", 0), ("dataset.seed=1:test/loss", 1)):
        assert table(name)["mean"].tolist() == pytest.approx(
            [losses(run, seed=seed).mean().item() for run in runs]
        )

    Path("lab.py").write_text(LAB + METRIC.replace("worst_", ""))
    assert all("; scored with other code" in each for each in table("test/worst_loss").flaws)
    assert "Scored: 2." in score()[1] and Command(*sweep, "resume.accept_edits=[lab]").wait() == 0
    redefined = table("test/loss")
    assert redefined["mean"].tolist() == cells["mean"].tolist() and not redefined.flaws.any()


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ("loader.batch_size=3", ""),
        ("dataset.test=3", "dataset.test=3:"),
        ("trainer.limit_test_batches=1", "trainer.limit_test_batches=1:"),
        ("checkpoint=RUN/checkpoints/last.ckpt", "last.ckpt:"),
    ],
)
def test_only_scores_on_a_runs_own_terms_have_its_own_names(change, label, uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted("dataset=toy").dir, tmp_path / "run")
    result = evaluate(f"checkpoint={run}", change.replace("RUN", str(run)), "allow_overlap=true")
    (entry,) = entries_in(run)
    assert entry.later[-1].by_name == {label + name: value for name, value in result["metrics"].items()}
    assert entry.scores.items() >= Run(run).result["metrics"].items()


@pytest.mark.slow
def test_a_score_counts_for_its_own_data_and_checkpoint_only(train, tmp_path):
    run = train(*TASK, f"dataset.root={write_table(tmp_path / 'data')}")
    asked = f"checkpoint={run.dir}", *(each for each in TASK if "_target_" in each), "allow_overlap=true"
    assert evaluate(*asked)["in_tables_as"][0].startswith("test/")
    assert evaluate(*asked, "rescore=false")["status"] == "up to date"
    write_table(tmp_path / "data", flipped=range(40))
    assert evaluate(*asked, "rescore=false")["in_tables_as"][0].startswith("other-data:test/")
    assert len(entries_in(run.dir)[0].later) == 2

    checkpoint = run.checkpoint("best")
    next(iter(checkpoint["state_dict"].values())).add_(1)
    run.path().unlink()
    torch.save(checkpoint, run.path())
    assert entries_in(run.dir)[0].scores == run.result["metrics"] and not entries_in(run.dir)[0].later


@pytest.mark.slow
def test_a_list_of_runs_in_a_bucket(train, tmp_path, monkeypatch):
    urls = [f"file://{tmp_path}/bucket/{name}" for name in ("done", "stopped")]
    train("dataset=toy", dir=urls[0])
    train("dataset=toy", dir=urls[1], stop_at="train after 2")
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "second"))
    command = Command(f"checkpoint=[{urls[1]},{urls[0]},{urls[0]}]", "dataset.seed=1", script="eval")
    assert command.wait() == 1 and "Its status is interrupted" in command.output, command.output
    assert "Scored: 1. Up to date: 0. Failed: 1." in command.output, command.output
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "third"))
    assert "dataset.seed=1:test/loss" in entries_in(local_path(urls[0]))[0].scores


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["checkpoint=[RUN,nowhere]"], "no run in 'nowhere'"),
        (["checkpoint=[RUN]", "output=a.jsonl"], "is for one"),
    ],
)
def test_what_cannot_be_meant_for_several_is_refused(more, message, uninterrupted):
    with pytest.raises(UserError, match=message):
        evaluate(*(each.replace("RUN", str(uninterrupted("dataset=toy").dir)) for each in more))
