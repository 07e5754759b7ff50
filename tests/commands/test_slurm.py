"""The batch script and the submitit launcher on a real SLURM: make test-slurm"""

import csv
import os
import signal
import sys
from pathlib import Path

import clusters
import psutil
import pytest
import yaml
from clusters import HOLD, until
from harness import ROOT, TOY_CONF, Command, Run, assert_identical, lines_in, with_defaults

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def daemons():
    with clusters.slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(daemons, notes):
    yield daemons
    daemons.clear()


class Batch:
    """A job of scripts/slurm.sbatch."""

    def __init__(self, slurm, folder, options, *overrides, **env):
        self.slurm, self.folder, self.run = slurm, folder, Run(folder / "run")
        overrides = with_defaults(["dataset=toy", f"run.dir={folder}/run", *overrides])
        line = [
            f"--output={folder}/log",
            *options.split(),
            "scripts/slurm.sbatch",
            f"--config-dir={TOY_CONF}",
        ]
        env = {**os.environ, "PYTHON": sys.executable, **env}
        self.id = slurm("sbatch", "--parsable", *line, *overrides, cwd=ROOT, env=env)

    def output(self):
        return (self.folder / "log").read_text()

    def holding(self):
        until(lambda: lines_in(self.folder / "holding") or not self.slurm.queued(), self.output)
        assert self.slurm.queued(), self.output()
        return self

    def ending(self):
        """The job's last state, and how often it was requeued."""
        until(lambda: not self.slurm.queued(), self.output)
        print(self.output())
        return self.slurm.field(self.id, "State"), int(self.slurm.field(self.id, "RestartCnt"))


@pytest.fixture
def sbatch(slurm, tmp_path):
    return lambda *arguments, **env: Batch(slurm, tmp_path, *arguments, **env)


@pytest.mark.parametrize(
    ("options", "overrides", "ranks"),
    [
        ("--partition=sudden --nodes=2", ["trainer.devices=2"], 4),
        ("--partition=graceful --nodes=2 --ntasks-per-node=2", [], 4),
        ("--partition=graceful", ["logger=wandb", "loader.num_workers=1"], 1),  # these get the signal too
    ],
)
def test_a_preempted_job_continues(slurm, sbatch, train, notes, options, overrides, ranks):
    name = "a b; $(false) *"
    job = sbatch(options, HOLD, f"run.name='{name}'", *overrides).holding()
    slurm.preempt()
    assert job.ending() == ("COMPLETED", 1)
    assert notes("starts") == [f"step 0 on {ranks}", f"step 3 on {ranks}"]
    assert yaml.safe_load((job.run.dir / "config.yaml").read_text())["run"]["name"] == name
    assert_identical(job.run, train("dataset=toy", f"trainer.devices={ranks}"))


def test_a_job_at_its_time_limit_continues(sbatch, train, notes):
    job = sbatch("--time=4", HOLD)  # warned after one to two minutes
    assert job.ending() == ("COMPLETED", 1)
    assert notes("starts") == ["step 0 on 1", "step 3 on 1"]
    assert_identical(job.run, train("dataset=toy"))


def test_max_time_ends_a_start_and_not_the_job(sbatch, train):
    job = sbatch("", "trainer.max_time=6", TOY_SLEEP_TRAIN="0.2")  # 44 samples take 9 seconds
    state, restarts = job.ending()
    assert state == "COMPLETED" and restarts >= 1
    assert_identical(job.run, train("dataset=toy"))


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, sbatch):
    job = sbatch("--nodes=2", HOLD).holding()
    slurm("scancel", job.id)
    assert job.ending() == ("CANCELLED", 0)
    assert (job.run.result["status"], job.run.result["step"]) == ("interrupted", 3)


def test_a_job_with_a_mistake_is_told_once_and_not_requeued(sbatch):
    job = sbatch("--ntasks=2", "seed=-1")
    assert job.ending() == ("FAILED", 0)
    assert job.output().count("seed=-1 must be") == 1


def test_a_job_with_a_killed_rank_is_not_requeued(sbatch, notes):
    job = sbatch("--nodes=2", HOLD).holding()
    os.kill(int(notes("holding")[0]), signal.SIGKILL)
    assert job.ending() == ("FAILED", 0)
    assert "Rank 1 was killed by SIGKILL" in job.output()


@pytest.fixture
def submit(slurm, tmp_path):
    def start(*overrides, **launcher):
        settings = [f"hydra.launcher.{key}={value}" for key, value in launcher.items()]
        settings += ["--multirun", "hydra/launcher=slurm", f"hydra.sweep.dir={tmp_path}/sweep"]
        return Command("dataset=toy", *overrides, *settings, prefix=[*slurm.prefix, sys.executable])

    return start


def summary(tmp_path):
    with (tmp_path / "sweep/summary.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("overrides", "launcher"),
    [
        (["seed=0,1", "trainer.devices=2"], {"partition": "graceful"}),
        (["seed=0"], {"partition": "sudden", "nodes": 2}),
    ],
)
def test_a_preempted_sweep_continues_and_ends_with_its_summary(
    slurm, submit, train, tmp_path, notes, overrides, launcher
):
    seeds = overrides[0].removeprefix("seed=").split(",")
    sweep = submit(HOLD, *overrides, **launcher).until(lambda: lines_in(tmp_path / "holding") == len(seeds))
    slurm.preempt()
    assert sweep.wait(linger=60) == 0, sweep.output
    assert notes("starts") == ["step 0 on 2"] * len(seeds) + ["step 3 on 2"] * len(seeds)
    for seed, row in zip(seeds, summary(tmp_path), strict=True):
        assert row["status"] == "finished"
        assert "hydra/launcher=slurm" in Path(row["folder"], "provenance/commands.txt").read_text()
        assert_identical(Run(Path(row["folder"])), train("dataset=toy", "trainer.devices=2", f"seed={seed}"))


def test_a_sweeps_job_at_its_time_limit_continues(submit, train, tmp_path, notes):
    sweep = submit(HOLD, timeout_min=4, nodes=2, tasks_per_node=2)
    assert sweep.wait(linger=60) == 0, sweep.output
    assert notes("starts") == ["step 0 on 4", "step 3 on 4"]
    (row,) = summary(tmp_path)
    assert_identical(Run(Path(row["folder"])), train("dataset=toy", "trainer.devices=4"))


def test_a_sweep_reports_its_failed_cancelled_and_timed_out_jobs(slurm, submit, tmp_path, notes):
    # submitit counts any warning in a job's last ten minutes as a timeout.
    sweep = submit(HOLD, "seed=-1,0,1", timeout_min=10, max_num_timeout=0)
    sweep.until(lambda: lines_in(tmp_path / "holding") == 2)
    array = slurm.queued()[0].partition("_")[0]
    slurm("scancel", f"{array}_1")
    slurm("scancel", "--signal=USR2", f"{array}_2")
    assert sweep.wait(linger=60) == 1
    assert [row["status"] for row in summary(tmp_path)] == ["failed", "interrupted", "interrupted"]
    assert [Run(path.parent).result["step"] for path in tmp_path.glob("sweep/*/result.json")] == [3, 3]
    until(lambda: not slurm.queued())
    assert notes("starts") == ["step 0 on 1"] * 2


def test_a_sweep_whose_job_vanishes_says_so(submit, tmp_path, notes):
    sweep = submit(HOLD).until(lambda: lines_in(tmp_path / "holding"))
    task = psutil.Process(int(notes("holding")[0])).parent()
    task.kill()
    assert sweep.wait(linger=60) == 1
    assert "run the same command to finish the sweep" in sweep.output
    assert [row["status"] for row in summary(tmp_path)] == ["interrupted"]


def test_a_sweep_that_slurm_refuses_says_why(submit):
    sweep = submit(partition="absent")
    assert sweep.wait() == 1
    assert "invalid partition" in sweep.output and "Traceback" not in sweep.output


def test_an_arrays_task_that_stops_leaves_its_siblings_alone(slurm, train, tmp_path, notes):
    own = "${oc.env:SLURM_ARRAY_TASK_ID}"
    job = Batch(
        slurm, tmp_path, "--array=0-1", HOLD, f"seed=${{oc.decode:{own}}}", f"run.dir={tmp_path}/{own}"
    )
    until(lambda: lines_in(tmp_path / "holding") == 2, job.output)
    for task in (1, 0):  # the last has the id of the whole array
        assert slurm.field(f"{job.id}_{task}", "RestartCnt") == "0"
        slurm("scancel", "--signal=USR1", f"{job.id}_{task}")
        until(lambda task=task: slurm.field(f"{job.id}_{task}", "RestartCnt") == "1", job.output)
    until(lambda: not slurm.queued(), job.output)
    assert sorted(notes("starts")) == ["step 0 on 1"] * 2 + ["step 3 on 1"] * 2
    for task in (0, 1):
        assert_identical(Run(tmp_path / str(task)), train("dataset=toy", f"seed={task}"))


def test_an_exclusive_job_gives_its_tasks_all_cores(sbatch, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho cores $SLURM_CPUS_PER_TASK\n")
    python.chmod(0o755)
    job = sbatch("--exclusive --nodes=2 --ntasks-per-node=2", PYTHON=str(python))
    assert job.ending() == ("COMPLETED", 0) and job.output().count("cores 2") == 4
