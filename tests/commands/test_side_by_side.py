"""Folds, `hydra/launcher=local` and pruning."""

import csv
import signal
import statistics
from functools import partial
from pathlib import Path

import pytest
import yaml
from harness import COLD, Command, Run, assert_identical, lines_in
from omegaconf import OmegaConf

from samestep.commands.launch.scheduler import Scheduler
from samestep.errors import UserError

LOCAL = ("--multirun", "hydra/launcher=local")


def table(folder, name="summary.csv"):
    with (folder / name).open() as file:
        return list(csv.DictReader(file))


def runs(folder):
    return [Run(Path(row["folder"])) for row in table(folder)]


def has_trained(folder, job, steps):
    return any(lines_in(path) >= steps for path in folder.glob(f"{job}-*/trace.jsonl"))


def swept(folder, *arguments, code=0, prefix=None):
    command = Command(*arguments, f"hydra.sweep.dir={folder}", prefix=prefix)
    assert command.wait() == code, command.output
    return command


@pytest.mark.slow
def test_folds_side_by_side_are_the_single_runs_and_are_averaged(train, tmp_path):
    data = ("dataset=tunable", "dataset._target_=toy.tunable.in_folds", "trainer.max_epochs=1")
    swept(tmp_path, *data, *LOCAL, "sweep=folds", "dataset.folds=3", "seed=0,1")
    found = {
        (row["dataset.fold"], row["seed"]): run
        for row, run in zip(table(tmp_path), runs(tmp_path), strict=True)
    }
    means, data = [], (*data, "dataset._target_=toy.tunable.tested_on_folds", "best.split=null")
    for fold in "012":
        alone = [train(*data, f"+dataset.fold={fold}", "+dataset.folds=3", f"seed={seed}") for seed in "01"]
        for seed, run in zip("01", alone, strict=True):
            assert_identical(found.pop((fold, seed)), run)
        means.append(statistics.mean(run.result["metrics"]["test/loss"] for run in alone))
    (row,) = table(tmp_path, "folds.csv")
    assert not found and row["folds"] == "3" and len(table(tmp_path, "seeds.csv")) == 3
    assert float(row["test/loss mean"]) == pytest.approx(statistics.mean(means))
    assert float(row["test/loss std"]) == pytest.approx(statistics.stdev(means))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT to all", "SIGKILL", "SIGTERM to a job"])
def test_it_stops_and_resumes_as_a_whole(how, tmp_path):
    settings = ("dataset=toy", "trainer.max_epochs=6", "seed=0,1,2")
    line = (*settings, *LOCAL, "hydra.launcher.max_jobs=2", f"hydra.sweep.dir={tmp_path}/local")
    command = Command(*line, env={"TOY_SLEEP_TRAIN": "0.1"})
    command.until(lambda: all(has_trained(tmp_path / "local", job, steps=2) for job in (0, 1)))
    number, children = signal.Signals[how.split()[0]], command.ranks()[0].children()
    for process in {"all": command.processes(), "job": children[:1]}.get(how.split()[-1], [command.process]):
        process.send_signal(number)
    assert command.wait(linger=10) == (-9 if how == "SIGKILL" else 128 + number), command.output
    assert not list(tmp_path.glob("local/2-*"))
    if how != "SIGKILL":
        assert [row["status"] for row in table(tmp_path / "local")] == ["interrupted"] * 2
    assert (again := Command(*line)).wait() == 0 and again.output.count("Resuming") == 2, again.output
    swept(tmp_path / "in turn", "--multirun", *settings)
    for run, reference in zip(runs(tmp_path / "local"), runs(tmp_path / "in turn"), strict=True):
        assert_identical(run, reference)


@pytest.mark.slow
def test_a_job_keeps_its_threads_and_a_failed_one_spares_the_others(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    settings = ("dataset=toy", "model.width=4096", "loader.batch_size=0,11", "trainer.devices=1,2")
    swept(tmp_path / "local", *LOCAL, *settings, code=1, prefix=COLD)
    swept(tmp_path / "in turn", "--multirun", *settings, code=1, prefix=COLD)
    ours, theirs = (
        [row["weights_sha256"] for row in table(tmp_path / name)] for name in ("local", "in turn")
    )
    assert ours == theirs and list(map(bool, ours)) == [False, False, True, True]


def asking(devices=1, accelerator="auto", **more):
    return OmegaConf.create({"trainer": {"devices": devices, "accelerator": accelerator}, **more})


def test_jobs_get_the_gpus_that_no_job_or_program_has(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    scheduler = Scheduler([1.0, 0.1, 0.95, 1.0], max_jobs=None)
    pair, single = scheduler.take(asking(2)), scheduler.take(asking())
    assert [place.environment["CUDA_VISIBLE_DEVICES"] for place in (pair, single)] == ["4,6", "7"]
    assert (
        scheduler.take(asking()) is None
        and scheduler.take(asking("auto")) is None
        and scheduler.take(asking([3])) is None
    )
    scheduler.give_back(pair)
    again = scheduler.take(asking())
    assert again.environment == {"CUDA_VISIBLE_DEVICES": "4"}
    scheduler.give_back(again), scheduler.give_back(single)
    assert scheduler.take(asking(4)).environment == {"CUDA_VISIBLE_DEVICES": "4,7,6,5"}


@pytest.mark.parametrize(
    ("threads", "job", "max_jobs", "at_once"),
    [
        (None, asking(), None, 4),
        (None, asking(virtual_devices=2), None, 16),
        ("2", asking(4), None, 2),
        ("1", asking(32), None, 1),
        ("1", asking(), 3, 3),
        ("8", asking(), 5, 5),
    ],
)
def test_jobs_share_sixteen_cores(threads, job, max_jobs, at_once, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads) if threads else monkeypatch.delenv("OMP_NUM_THREADS")
    (scheduler := Scheduler([], max_jobs)).cores = 16
    assert sum(scheduler.take(job) is not None for _ in range(40)) == at_once


SEARCH = (
    "dataset=toy",
    "sweep=optuna",
    "trainer.max_epochs=5",
    "hydra.sweeper.n_trials=8",
    "hydra.sweeper.n_jobs=2",
)
SEARCH += ("best.pruner.n_startup_trials=2",)


@pytest.mark.slow
def test_trials_are_pruned_by_the_median_and_a_killed_search_ends_at_the_same_best(tmp_path):
    pytest.importorskip("optuna")
    swept(tmp_path / "whole", *SEARCH, "best.pruner.n_startup_trials=99")
    swept(tmp_path / "pruned", *SEARCH)
    curves = [
        [float(row["val/loss"]) for row in run.rows if "val/loss" in row] for run in runs(tmp_path / "whole")
    ]
    lengths = []
    for number, curve in enumerate(curves):
        whole = [
            each for each, length in zip(curves[: number - number % 2], lengths, strict=False) if length == 5
        ]
        worse = (
            n + 1
            for n in (1, 2, 3)
            if whole and min(curve[: n + 1]) > statistics.median(each[n] for each in whole)
        )
        lengths.append(next(worse, 5))
    rows = table(tmp_path / "pruned")
    assert [(int(row["step"]), row["status"]) for row in rows] == [
        (5 * n, "pruned" if n < 5 else "finished") for n in lengths
    ]
    assert min(lengths) < 5

    line = (*SEARCH, "hydra/launcher=local", f"hydra.sweep.dir={tmp_path}/killed")
    for job in (2, 5):
        command = Command(*line, env={"TOY_SLEEP_TRAIN": "0.02"})
        command.until(partial(has_trained, tmp_path / "killed", job, steps=7))
        command.process.kill()
        command.wait(linger=10)
    assert (last := Command(*line)).wait() == 0, last.output
    for run, reference in zip(runs(tmp_path / "killed"), runs(tmp_path / "pruned"), strict=True):
        assert_identical(run, reference)
    ours, theirs = (
        yaml.safe_load((tmp_path / name / "optimization_results.yaml").read_text())
        for name in ("killed", "pruned")
    )
    assert ours == theirs and ours["best_value"] == min(map(min, curves))


def test_a_pruner_needs_a_search(train):
    with pytest.raises(UserError, match="needs other trials"):
        train("dataset=toy", "+best.pruner._target_=optuna.pruners.MedianPruner")
