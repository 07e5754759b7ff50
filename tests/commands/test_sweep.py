import csv
import signal
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from harness import Command, Run, assert_identical, job, lines_in

from samestep.commands.sweep import identify, run_job
from samestep.errors import RunError
from samestep.reporting.summary import records_of
from samestep.system.files import csv_text


def table(tmp_path, name="summary.csv"):
    (path,) = tmp_path.glob(f"outputs/*/{name}")
    with path.open() as file:
        return list(csv.DictReader(file))


def runs(rows):
    return [Run(Path(row["folder"])) for row in rows]


@pytest.mark.slow
def test_devices_and_sampler_replacement(tmp_path):
    command = Command("sweep=devices", "dataset=toy")
    assert command.wait() == 0, command.output
    rows = table(tmp_path)
    assert [(row["world_size"], row["trainer.use_distributed_sampler"]) for row in rows] == [
        (devices, replaced) for devices in "124" for replaced in ("True", "False")
    ]
    assert len({row["folder"] for row in rows}) == 6 and all(
        float(row["samples_per_second"]) > 0 for row in rows
    )
    assert command.output.count("the work is repeated") == 3
    for number, run in enumerate(runs(rows)):
        assert_identical(run, runs(rows)[number % 2])
    assert next(tmp_path.glob("outputs/*/summary.png")).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_killed_sweep_skips_what_is_done_and_continues_the_rest(tmp_path, notes):
    arguments = ("--multirun", "dataset=toy", "trainer.devices=2,1,3")
    command = Command(*arguments, env={"TOY_SLEEP_TRAIN": "0.05"})
    command.until(lambda: any(lines_in(path) >= 7 for path in tmp_path.glob("outputs/*/1-*/trace.jsonl")))
    for process in (frozen := command.processes()):
        process.suspend()
    twin = Command(*arguments)
    assert twin.wait() == 2 and "running already" in twin.output
    for process in frozen:
        process.resume()
    command.process.send_signal(signal.SIGKILL)
    command.wait(linger=10)
    notes("reads")
    again = Command(*arguments, "loader.num_workers=1")
    assert again.wait() == 0, again.output
    said = [
        line.split()[0]
        for line in again.output.splitlines()
        if line.startswith(("This run", "Resuming", "Starting"))
    ]
    assert said == ["This", "Resuming", "Starting"]
    first, second, third = runs(table(tmp_path))
    assert [run.result["world_size"] for run in (first, second, third)] == [2, 1, 3]
    assert_identical(third, first)


@pytest.mark.slow
def test_a_failed_job_fails_the_sweep_but_not_the_others(tmp_path):
    command = Command("sweep=seeds", "dataset=toy", "loader.batch_size=0,5")
    assert command.wait() == 1, command.output
    rows = table(tmp_path)
    assert [row["status"] for row in rows] == ["failed", "finished"] * 3 and "batch_size=0" in rows[0][
        "error"
    ]
    (group,) = table(tmp_path, "seeds.csv")
    losses = [run.result["metrics"]["test/loss"] for run in runs(rows[1::2])]
    assert float(group["test/loss mean"]) == pytest.approx(statistics.mean(losses))
    assert float(group["test/loss std"]) == pytest.approx(statistics.stdev(losses))


@pytest.mark.slow
def test_optuna_searches_on_the_validation_score(tmp_path):
    pytest.importorskip("optuna")
    command = Command("sweep=optuna", "dataset=toy", "hydra.sweeper.n_trials=4", "loader.batch_size=0,5")
    assert command.wait() == 1, command.output
    rows = table(tmp_path)
    assert len(rows) == 4 and {row["status"] for row in rows} == {"failed", "finished"}
    found = yaml.safe_load(next(tmp_path.glob("outputs/*/optimization_results.yaml")).read_text())
    assert found["best_value"] == min(float(row["val/loss"]) for row in rows if row["val/loss"])


def test_a_sweep_is_known_by_what_affects_its_results():
    sweep = identify(["--multirun", "seed=0,1"])
    assert sweep == identify(["-m", "seed=0,1", "trainer.devices=4", "logger=[csv,wandb]"])
    assert len({sweep, identify(["seed=0,2"]), identify(["seed=0,1", "trainer.devices=1,2"])}) == 3


@pytest.mark.parametrize(
    "more", ["run.name=b", "--config-name other", "loader.per_device=true trainer.devices=4"]
)
def test_and_by_what_names_its_runs(more):
    assert identify(["seed=0,1"]) != identify(["seed=0,1", *more.split()])


def test_text_stays_text_in_a_spreadsheet():
    assert list(map(csv_text, ["=1+1", "+a=b", "-1e-3", "a"])) == ["'=1+1", "'+a=b", "-1e-3", "a"]


@pytest.mark.slow
def test_a_rerun_that_is_stopped_keeps_the_summary(tmp_path):
    arguments = ("--multirun", "dataset=toy", "run.name=Müller,it's (1)", "seed=0,1,2")
    assert Command(*arguments).wait() == 0
    before, again = table(tmp_path), Command(*arguments)
    again.until(lambda: "Job 1:" in again.output, pause=0.001).process.send_signal(signal.SIGTERM)
    assert again.wait() == 143, again.output
    assert table(tmp_path) == before and len(before) == 6


@pytest.mark.slow
def test_a_new_sweep_has_no_job_under_false(tmp_path):
    assert Command("--multirun", "dataset=toy", "virtual_devices=null,false").wait() == 1
    assert [row["status"] for row in table(tmp_path)] == ["finished", "failed"]


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("The loss is nan at step 3.\nLower optimizer.lr.", "The loss is nan at step 3. Lower optimizer.lr."),
        (
            'Rank 0 failed.\nTraceback:\n  File "a.py", line 1\n    f()\nKeyError: 3\nA note.',
            "KeyError: 3 A note.",
        ),
    ],
)
def test_a_failed_jobs_record_begins_with_the_cause(message, line, tmp_path):
    def fail(job):
        raise RunError(message)

    run_job(replace(job("dataset=toy"), sweep_folder=tmp_path), fail, remote=False)
    assert records_of(tmp_path)[0]["error"] == line
