"""Real torchrun agents, and real processes with srun's variables. test_slurm.py has the real srun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import clusters
import pytest
from clusters import HOLD
from harness import ROOT, Command, Run, assert_identical, job, lines_in

from samestep.commands import sweep
from samestep.errors import UserError
from samestep.launch import cluster


@pytest.fixture
def network():
    with clusters.loopback_only() as prefix:
        yield prefix


@pytest.fixture
def agents(network):
    def start(*overrides, second=(), each=1, options=()):
        """Two nodes. The `second` has these overrides as well."""
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={each}"]
        torchrun += ["--master-addr=127.0.0.1", *options]
        return [
            Command("dataset=toy", *overrides, *own, prefix=[*network, *torchrun, f"--node-rank={node}"])
            for node, own in enumerate([(), second])
        ]

    return start


def srun_variables(task, tasks, nodes):
    variables = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "PROCID": task}
    each = tasks // nodes
    variables |= {"STEP_TASKS_PER_NODE": f"{each}(x{nodes})", "NODEID": task // each, "LOCALID": task % each}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def tasks(network):
    def start(*overrides, second=(), folders=(".", ".")):
        """As under `srun --nodes=2`."""
        return [
            Command(
                "dataset=toy",
                *overrides,
                *own,
                prefix=[*network, "env", f"--chdir={folders[task]}", sys.executable],
                env=srun_variables(task, 2, 2),
            )
            for task, own in enumerate([(), second])
        ]

    return start


def ended(commands):
    """The exit codes, and the lines that tell of an error."""
    codes = [command.wait(linger=10) for command in commands]
    lines = [line for command in commands for line in command.output.splitlines()]
    return codes, [line for line in lines if line.startswith("error: ")]


@pytest.mark.slow
def test_two_torchrun_agents_train_as_two_local_ranks(agents, train, tmp_path):
    nodes = agents(f"run.dir={tmp_path}/run")
    assert ended(nodes) == ([0, 0], [])
    assert [node.output.count("Finished at step") for node in nodes] == [1, 0]
    assert Run(tmp_path / "run").result["world_size"] == 2
    assert_identical(Run(tmp_path / "run"), train("dataset=toy", "trainer.devices=2"))


@pytest.mark.slow
def test_a_stop_at_one_agent_saves_and_the_rerun_continues(agents, train, tmp_path, notes):
    overrides = (f"run.dir={tmp_path}/run", HOLD)
    nodes = agents(*overrides, each=2)
    nodes[1].until(lambda: lines_in(tmp_path / "holding")).process.terminate()
    codes, errors = ended(nodes)
    assert all(codes) and not errors
    run = Run(tmp_path / "run")
    assert (run.result["status"], run.result["step"]) == ("interrupted", 3)
    assert ended(agents(*overrides, each=2)) == ([0, 0], [])
    assert notes("starts") == ["step 0 on 4", "step 3 on 4"]
    assert_identical(run, train("dataset=toy", "trainer.devices=4"))


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank(agents, train, tmp_path, notes):
    nodes = agents(f"run.dir={tmp_path}/run", HOLD, "resume.every_n_steps=1", options=["--max-restarts=1"])
    nodes[1].until(lambda: lines_in(tmp_path / "holding"))
    os.kill(int(notes("holding")[0]), signal.SIGKILL)
    nodes[1].until(lambda: lines_in(tmp_path / "holding"))
    assert notes("starts") == ["step 0 on 2", "step 2 on 2"]
    nodes[1].process.terminate()
    assert "error: Rank 1 was killed by SIGKILL. Run the same command to continue." in ended(nodes)[1]
    run = train("dataset=toy", HOLD, "trainer.devices=2", dir=tmp_path / "run")
    assert_identical(run, train("dataset=toy", "trainer.devices=2"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "second", "message"),
    [
        (["optimizer.rate=1"], [], "error: optimizer.rate is not a setting"),
        ([], ["seed=-1"], "error: On rank 1: seed=-1 must be"),
    ],
)
def test_a_mistake_under_torchrun_is_told_once_and_ends_both_agents(agents, both, second, message):
    codes, errors = ended(agents(*both, second=second))
    assert codes == [1, 1]  # torchrun's own, whatever its workers return
    assert len(errors) == 1 and errors[0].startswith(message)


def test_tasks_with_sruns_variables_save_on_its_warning(tasks, train, tmp_path, notes):
    started = tasks(f"run.dir={tmp_path}/run", HOLD)
    started[1].until(lambda: lines_in(tmp_path / "holding"))
    for task in started:
        os.killpg(task.process.pid, signal.SIGUSR1)
    assert ended(started) == ([128 + signal.SIGUSR1] * 2, [])
    assert Run(tmp_path / "run").result["step"] == 3
    run = train("dataset=toy", HOLD, "trainer.devices=2", dir=tmp_path / "run")
    assert_identical(run, train("dataset=toy", "trainer.devices=2"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "second", "message"),
    [
        (["trainer.num_nodes=3"], [], "trainer.num_nodes=3, but the launcher started 1 ranks on each of 2"),
        (["trainer.val_check_interval=99"], [], "trainer.val_check_interval=99 is more than"),
        ([], ["optimizer.lr=0.5"], "optimizer.lr is 0.05 on rank 0 and 0.5 on rank 1"),
        (["run.dir=run"], [], "Rank 1 does not see what rank 0 writes in run."),
    ],
)
def test_a_mistake_under_srun_is_told_once(tasks, tmp_path, both, second, message):
    folders = [tmp_path / "n1", tmp_path / "n2"]  # a relative path is then each node's own
    for folder in folders:
        folder.mkdir()
    codes, errors = ended(tasks(*both, second=second, folders=folders))
    assert codes == [2, 2]
    assert len(errors) == 1 and message in errors[0]
    assert not [*tmp_path.glob("n?/*"), *tmp_path.glob(".samestep-*"), *tmp_path.glob("outputs/*")]


@pytest.mark.slow
def test_evaluation_under_srun_prints_the_runs_scores_once(network, train):
    run = train("dataset=toy")
    options = {"script": "eval", "prefix": [*network, sys.executable], "quick": False}
    started = [Command(f"checkpoint={run.path()}", env=srun_variables(i, 2, 2), **options) for i in range(2)]
    assert ended(started) == ([0, 0], [])
    score = f"{run.result['metrics']['test/loss']:.4f}"
    assert [task.output.count(score) for task in started] == [1, 0]


@pytest.mark.slow
def test_a_rank_that_waits_in_vain_says_where(network):
    code = "from samestep.launch import rendezvous as r; r.START_TIMEOUT /= 300; r._rendezvous(r.Ranks(0, 2), '')"
    line = [*network, "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", "RANK=0", "WORLD_SIZE=2", sys.executable]
    output = subprocess.run([*line, "-c", code], capture_output=True, text=True, timeout=300).stderr
    assert "RunError: The 2 ranks did not meet at 127.0.0.1:29500" in output


@pytest.fixture
def environment(monkeypatch):
    def set_to(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_to


@pytest.mark.parametrize(("count", "each"), [(6, 1), (2, 3)])
def test_a_task_per_device_and_a_task_per_node_give_the_same_ranks(environment, count, each):
    places = []
    for task in range(count):
        environment(srun_variables(task, count, 2))
        assert cluster.one_task_per_node() == (each > 1)
        places += cluster.rank_environments(each)
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert [[int(place[name]) for name in names] for place in places] == [
        [rank, rank % 3, rank // 3, 6, 3] for rank in range(6)
    ]


def test_a_batch_script_without_srun_starts_its_own_ranks(environment):
    environment({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"})
    assert not cluster.under_launcher()


@pytest.mark.parametrize(
    ("variables", "devices", "message"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "3,1"}, 1, "--ntasks-per-node"),
        ({"WORLD_SIZE": "3"}, 1, "--nproc-per-node"),
        ({}, 4, "trainer.devices=4, but"),
        ({}, [0, 1, 2], "Leave trainer.devices out"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(environment, variables, devices, message):
    environment({"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"} | variables)
    with pytest.raises(UserError, match=message):
        cluster.layout(job("dataset=toy").changed(trainer={"devices": devices}).settings.trainer)


def test_resume_never_is_refused_once_requeued(environment):
    cluster.check(job("dataset=toy", "resume=never"))
    environment({"SLURM_RESTART_COUNT": "1"})
    cluster.check(job("dataset=toy"))
    with pytest.raises(UserError, match="without resume=never"):
        cluster.check(job("dataset=toy", "resume=never"))


def test_verify_is_refused_under_a_launcher(environment):
    environment(srun_variables(0, 2, 1))
    with pytest.raises(UserError, match="debug=verify"):
        cluster.check(job("dataset=toy", "debug=verify"))


def test_the_launcher_without_multirun_is_refused():
    command = Command("dataset=toy", "hydra/launcher=slurm")
    assert command.wait() == 2
    assert "Add --multirun" in command.output


def test_the_launcher_does_not_change_which_sweep_it_is():
    launcher = ["hydra/launcher=slurm", "hydra.launcher.partition=gpu"]
    assert sweep.identify([*launcher, "seed=0,1"]) == sweep.identify(["--multirun", "seed=0,1"])


@pytest.mark.parametrize(
    ("code", "restarts", "requeued"),
    [
        *((code, 0, False) for code in (0, 1, 2, 128 + signal.SIGKILL, 128 + signal.SIGINT)),
        (128 + signal.SIGTERM, 0, True),
        (128 + signal.SIGUSR1, 49, True),
        (128 + signal.SIGUSR1, 50, False),
    ],
)
def test_the_batch_script_requeues_only_a_stopped_run(tmp_path, code, restarts, requeued):
    for name, status in (("srun", code), ("scontrol", 0)):
        Path(tmp_path, name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "$0.log"\nexit {status}\n')
        Path(tmp_path, name).chmod(0o755)
    text = "run.name='a b; $(false) *'"
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    assert subprocess.run(["bash", ROOT / "scripts/slurm.sbatch", text], env=env).returncode == code
    assert (tmp_path / "srun.log").read_text().splitlines()[-2:] == ["src/train.py", text]
    assert (tmp_path / "scontrol.log").exists() == requeued
