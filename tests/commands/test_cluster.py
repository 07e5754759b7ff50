"""Real torchrun agents, and real processes with srun's variables. test_slurm.py has the real srun."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import clusters
import pytest
import torch.distributed as dist
from buckets import Folder
from clusters import HOLD
from harness import ROOT, Command, Python, Run, assert_identical, job, lines_in
from toy import large

from samestep.commands import sweep
from samestep.commands.launch import cluster, rendezvous
from samestep.errors import UserError
from samestep.system.devices.ranks import Ranks, cores_per_rank


@pytest.fixture
def network():
    with clusters.loopback_only() as network:
        yield network


@pytest.fixture
def agents(network):
    def start(*overrides, second=(), each=1, options=(), cold=False):
        """Two nodes. The `second` has these overrides as well."""
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={each}"]
        torchrun += ["--master-addr=127.0.0.1", *options]
        before = [network.enter] if cold else [network.enter, clusters.fork_workers]
        return [
            Command(
                "dataset=toy",
                *overrides,
                *own,
                launcher=[*torchrun, f"--node-rank={node}"],
                before=before,
            )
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
                before=[network.enter, partial(os.chdir, folders[task])],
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
    nodes = agents(f"run.dir={tmp_path}/run", cold=True)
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


@pytest.mark.slow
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
    options = {"script": "eval", "before": [network.enter], "quick": False}
    started = [Command(f"checkpoint={run.path()}", env=srun_variables(i, 2, 2), **options) for i in range(2)]
    assert ended(started) == ([0, 0], [])
    score = f"{run.result['metrics']['test/loss']:.4f}"
    assert [task.output.count(score) for task in started] == [1, 0]


def one_of_two(rank, code, network):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "RANK": str(rank)}
    return Python("-c", code, env=env, before=[network.enter])


@pytest.mark.slow
def test_a_rank_that_waits_in_vain_says_where(network):
    code = "import samestep.commands.launch.rendezvous as r; r.START_TIMEOUT /= 300; r._rendezvous(r.Ranks(0, 2), '')"
    alone = one_of_two(0, code, network)
    assert alone.wait() == 1 and "RunError: The 2 ranks did not meet at 127.0.0.1:29500" in alone.output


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


@pytest.mark.parametrize("count", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_resume_never_is_refused_once_requeued(count, environment):
    cluster.check(job("dataset=toy", "resume=never"))
    environment({count: "1"})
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


@pytest.mark.slow
def test_a_job_outlives_a_node_and_takes_a_new_one(network, train, tmp_path, notes):
    settings = (
        "dataset=toy",
        "dataset.size=120",
        "loader.batch_size=12",
        "virtual_devices=6",
        "trainer.max_epochs=6",
    )
    settings += ("resume.every_n_steps=2", "+callbacks.sizes._target_=clusters.Sizes")
    run, torchrun = Run(tmp_path / "run"), ["-m", "torch.distributed.run", "--nnodes=2:3"]
    torchrun += [
        "--max-restarts=9",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:29400",
        "--rdzv-id=job",
    ]

    def agent(is_host=False):
        options = ["--local-addr=127.0.0.1", f"--rdzv-conf=is_host={is_host},last_call_timeout=10"]
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TOY_HOLD_AT": "3:7,2:25"}
        return Command(
            *settings,
            f"run.dir={run.dir}",
            launcher=[*torchrun, *options],
            before=[network.enter, clusters.fork_workers],
            env=variables,
        )

    host, second, third = agent(is_host=True), agent(), agent()
    host.until(lambda: lines_in(tmp_path / "holding") == 1)
    third.process.kill()
    assert third.wait(linger=20) == -9
    host.until(lambda: lines_in(tmp_path / "holding") == 2)
    late = agent()
    assert [each.wait(linger=10) for each in (host, second, late)] == [0, 0, 0], host.output
    assert [int(line.split()[-1]) for line in notes("starts")] == [3, 2, 3]
    reference = train(*settings)
    assert (run.result["weights_sha256"], run.rows) == (reference.result["weights_sha256"], reference.rows)


def test_ranks_agree_on_an_attempt_whatever_earlier_ones_have_left():
    store = dist.HashStore()
    for rank in (1, 2):  # they asked in an attempt that was cut short
        store.set(f"question {rank}", f"old {rank}")
    names = []
    for size in (3, 2, 3):
        with ThreadPoolExecutor(size) as pool:
            (name,) = set(
                pool.map(partial(rendezvous._this_attempt, store), [Ranks(r, size) for r in range(size)])
            )
        names.append(name)
    assert len(set(names)) == 3


@pytest.mark.slow
def test_nodes_whose_accelerators_differ_are_refused(network):
    code = "import os; from samestep.commands.launch import rendezvous as r; rank = int(os.environ['RANK']); "
    code += (
        "store, mistakes = r._rendezvous(r.Ranks(rank, 2), '', ['cuda', 'cpu'][rank]); print(mistakes[0]); "
    )
    code += "r._exit_barrier(store, r.Ranks(rank, 2), None)"
    started = [one_of_two(rank, code, network) for rank in range(2)]
    assert all(each.wait() == 0 and "cuda on rank 0 and cpu on rank 1" in each.output for each in started)


@pytest.mark.parametrize(
    ("task", "is_launched"), [(["bash"], False), (["bash", "-l"], False), (["sh", "-c", "cat; :"], True)]
)
def test_a_command_in_an_interactive_shell_is_alone(task, is_launched, environment):
    with subprocess.Popen(task, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"echo\n")
        process.stdin.flush()
        process.stdout.readline()  # until it runs, the kernel may show an empty command line
        environment(srun_variables(0, 8, 1) | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(process.pid)})
        assert cluster.under_launcher() == is_launched


@pytest.mark.parametrize(("tasks", "nodes"), [(16, 2), (2, 2), (1, 1)])
def test_a_container_under_pyxis_is_sruns(tasks, nodes, environment):
    environment(srun_variables(tasks - 1, tasks, nodes))
    expected = cluster.under_launcher(), cluster.one_task_per_node(), cluster.rank_environments(1)
    environment({"RANK": str(tasks - 1), "WORLD_SIZE": str(tasks), "LOCAL_RANK": os.environ["SLURM_LOCALID"]})
    assert (cluster.under_launcher(), cluster.one_task_per_node(), cluster.rank_environments(1)) == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[07-09,12],fat1", "gpu07"), ("r[1-2]n[03,05]", "r1n03"), ("x1,y[1-2]", "x1")],
)
def test_without_scontrol_the_first_node_is_read_from_the_list(nodes, first, environment):
    environment(srun_variables(0, 2, 2) | {"MASTER_ADDR": "", "SLURM_STEP_NODELIST": nodes, "PATH": ""})
    assert cluster.rank_environments(1)[0]["MASTER_ADDR"] == first


def calls_of_the_batch_script(folder, **variables):
    for name, status in (("srun", 143), ("scontrol", 0)):
        Path(folder, name).write_text(f'#!/bin/sh\necho "$@" > "$0.log"\nexit {status}\n')
        Path(folder, name).chmod(0o755)
    env = {"PATH": f"{folder}:{os.defpath}"} | {
        f"SLURM_{name}": str(value) for name, value in variables.items()
    }
    subprocess.run(["bash", ROOT / "scripts/slurm.sbatch"], env=env)
    return [Path(folder, f"{name}.log").read_text().split() for name in ("srun", "scontrol")]


def test_an_arrays_task_requeues_itself_alone(tmp_path):
    assert calls_of_the_batch_script(tmp_path, JOB_ID=7, ARRAY_JOB_ID=7, ARRAY_TASK_ID=2)[1][-1] == "7_2"


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({"CPUS_PER_TASK": 3, "JOB_CPUS_PER_NODE": "64"}, 3),
        ({"JOB_CPUS_PER_NODE": "64(x2)", "JOB_NUM_NODES": 2}, 64),
        ({"JOB_CPUS_PER_NODE": "64(x2),32", "JOB_NUM_NODES": 3, "NTASKS_PER_NODE": 4}, 8),
        ({"JOB_CPUS_PER_NODE": "16(x2)", "JOB_NUM_NODES": 2, "NTASKS": 8}, 4),
    ],
)
def test_the_tasks_share_the_cores_that_the_job_has(variables, cores, tmp_path):
    assert f"--cpus-per-task={cores}" in calls_of_the_batch_script(tmp_path, JOB_ID=7, **variables)[0]


ELASTIC = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "1",
    "GROUP_WORLD_SIZE": "2",
}
ELASTIC |= {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RESTART_COUNT": "0"}


def test_a_job_that_may_grow_is_warned_of_never_resuming(environment, caplog):
    environment(ELASTIC)
    cluster.check(job("dataset=toy", "resume=never"))
    assert "a new run whenever a node joins" in caplog.text


@pytest.mark.parametrize("shares_store", [True, False])
def test_agents_that_could_take_no_new_node_are_told_so(shares_store, environment, caplog):
    environment(ELASTIC | {"TORCHELASTIC_USE_AGENT_STORE": str(shares_store)})
    cluster.check(job("dataset=toy"))
    assert ("only if all agents start with" in caplog.text) is shares_store


def test_tasks_without_a_count_of_cores_share_the_nodes(environment, monkeypatch):
    environment(srun_variables(0, 4, 1) | {"SLURM_CPUS_ON_NODE": "32", "LOCAL_WORLD_SIZE": "4"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(Ranks, "world", lambda: Ranks(0, 4))
    assert cores_per_rank() == 8


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "keeps_store"), [(0, False), (2, True)])
def test_the_survivors_go_on_without_rank_zero_and_in_a_store_that_torchrun_keeps(
    lost, keeps_store, network, train, tmp_path, notes
):
    settings = ("dataset=toy", "dataset.size=120", "loader.batch_size=12", "virtual_devices=6")
    run, torchrun = Run(tmp_path / "run"), ["-m", "torch.distributed.run", "--nnodes=2:3"]
    torchrun += [
        "--max-restarts=9",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:29400",
        "--rdzv-id=job",
    ]

    def agent(rank):  # torchrun ranks the agents by their addresses
        options = [
            f"--local-addr=127.0.0.{rank + 1}",
            f"--rdzv-conf=is_host={rank == 1},last_call_timeout=10",
        ]
        arguments = (*settings, "resume.every_n_steps=2", "+callbacks.sizes._target_=clusters.Sizes")
        variables = {"TOY_HOLD_AT": "3:7", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(not keeps_store))}
        return Command(
            *arguments,
            f"run.dir={run.dir}",
            launcher=[*torchrun, *options],
            before=[network.enter, clusters.fork_workers],
            env=variables,
        )

    agents = [agent(rank) for rank in range(3)]
    agents[1].until(lambda: lines_in(tmp_path / "holding") == 1)
    victim = agents.pop(lost)
    assert f"{lost} {victim.log}" in notes("ranks")
    victim.process.kill()
    assert victim.wait(linger=20) == -9
    assert [each.wait(linger=10) for each in agents] == [0, 0], agents[0].output
    assert run.result["weights_sha256"] == train(*settings).result["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["default", "fsdp"])
def test_nodes_that_share_nothing_but_a_bucket(trainer, network, train, tmp_path, notes):
    bucket, settings = (
        Folder(tmp_path / "bucket"),
        (*large.TASK, HOLD, "virtual_devices=2", "optimizer.fused=false"),
    )

    def start(disks):
        return [
            Command(
                *settings,
                f"trainer={trainer}",
                f"run.dir={bucket.url}/run",
                "resume.every_n_steps=1",
                before=[network.enter],
                env=srun_variables(task, 2, 2) | {"SAMESTEP_LOCAL": str(tmp_path / disk)},
            )
            for task, disk in enumerate(disks)
        ]

    nodes = start("ab")
    nodes[1].until(lambda: lines_in(tmp_path / "holding")).process.terminate()
    assert ended(nodes) == ([128 + signal.SIGTERM] * 2, [])
    assert ended(start("cd")) == ([0, 0], [])
    assert notes("starts") == ["step 0 on 2", "step 3 on 2"]
    assert_identical(bucket.run(), train(*(each for each in settings if each != HOLD)))
