"""Whether torchrun or srun has started this process, and its rank if so. Nothing here imports torch."""

import logging
import os
import re
import subprocess
from contextlib import suppress

from samestep.config.job import Job
from samestep.config.settings import TrainerSettings
from samestep.errors import UserError
from samestep.system import signals

log = logging.getLogger(__name__)


def _under_torchrun() -> bool:
    env = os.environ
    # A container under pyxis copies srun's numbers to some of torchrun's names.
    sruns = (env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS"))
    are_copies = "LOCAL_WORLD_SIZE" not in env and (env.get("RANK"), env.get("WORLD_SIZE")) == sruns
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys() and not are_copies


def _in_an_interactive_shell() -> bool:
    """After `srun -n8 --pty bash`, a command that is typed there is alone, though it has a task's variables."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    import psutil

    try:
        _, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (psutil.Error, KeyError, ValueError):
        return True
    return all(argument.startswith("-") for argument in arguments)  # it was given no script or command


def _step_count(name: str) -> int:
    # Not SLURM_NTASKS: a batch script has that too, where no task has been started.
    return int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1))


def under_launcher() -> bool:
    return _under_torchrun() or (_step_count("TASKS") > 1 and not _in_an_interactive_shell())


def end_with_the_agent() -> None:
    """If a torchrun agent is killed, its ranks would train on, and the other agents would not miss it."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        signals.exit_with_parent(os.getppid())


def rank() -> int:
    return int(os.environ["RANK" if _under_torchrun() else "SLURM_PROCID"]) if under_launcher() else 0


def one_task_per_node() -> bool:
    """Under srun with one task per node, `trainer.devices` says how many ranks this task forks."""
    return not _under_torchrun() and _step_count("TASKS") == _step_count("NODES")


def rank_environments(count: int) -> list[dict[str, str]]:
    """The environment variables, by torchrun's names, of the `count` ranks that this process forks."""
    env = os.environ
    if _under_torchrun():
        return [{"LOCAL_WORLD_SIZE": env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"])}]
    step = int(env["SLURM_JOB_ID"]) + 1009 * int(env["SLURM_STEP_ID"])
    common = {
        "WORLD_SIZE": str(count * _step_count("TASKS")),
        "LOCAL_WORLD_SIZE": str(count * _step_count("TASKS") // _step_count("NODES")),
        "GROUP_RANK": env["SLURM_NODEID"],
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_node(),
        # Its own for each step that shares the node, and below the ports that Linux hands out by itself.
        "MASTER_PORT": env.get("MASTER_PORT") or str(15000 + step % 15000),
    }
    first, local = count * rank(), count * int(env["SLURM_LOCALID"])
    return [common | {"RANK": str(first + i), "LOCAL_RANK": str(local + i)} for i in range(count)]


def _first_node() -> str:
    if _step_count("NODES") == 1:
        return "127.0.0.1"
    # Of "gpu[07-09,12],fat1" that is gpu07.
    name = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"]).partition(",")[0]
    with suppress(OSError, subprocess.SubprocessError):  # a container has no scontrol
        if address := re.search(r"NodeAddr=(\S+)", ask("scontrol", "show", "node", name)):
            return address[1]  # SLURM's name for a node need not be a host name
    return name


def ask(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def check(job: Job) -> None:
    """Refuse what cannot work where this job was started."""
    if not job.trains:
        return
    if under_launcher() and job.settings.verify:
        raise UserError("debug=verify starts ranks of its own. Run it without torchrun or srun.")
    if under_launcher() and (most := job.settings.run.max_restarts):
        raise UserError(
            f"run.max_restarts={most} restarts only ranks that the command has started itself. Leave it out, and "
            "use torchrun's --max-restarts or SLURM's requeueing."
        )
    env = os.environ
    for launcher, count in (
        ("SLURM has requeued", "SLURM_RESTART_COUNT"),
        ("torchrun has restarted", "TORCHELASTIC_RESTART_COUNT"),
    ):
        if job.settings.resume.policy == "never" and int(env.get(count, 0)):
            raise UserError(
                f"{launcher} this job, and resume=never would start it from step 0 every time. Submit it "
                "again without resume=never, which continues the newest run."
            )
    may_restart = int(env.get("TORCHELASTIC_MAX_RESTARTS", 0))
    may_grow = may_restart and env.get("TORCHELASTIC_RUN_ID", "none") != "none"
    if may_grow and job.settings.resume.policy == "never":  # torchrun does not count such a restart
        log.warning("With resume=never, the job starts a new run whenever a node joins. Leave it out.")
    if may_grow and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and env.get("GROUP_WORLD_SIZE") != "1":
        log.warning(
            "This job can take a new node in, or outlive rank 0's, only if all agents start with "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
        )


def layout(trainer: TrainerSettings) -> dict[str, int]:
    """In a rank: the `trainer` settings that must change to fit what the launcher has started."""
    world_size, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if "," in (tasks := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        raise UserError(f"srun put {tasks} tasks on the nodes. Make them equal with --ntasks-per-node.")
    if world_size % local:
        raise UserError(f"A node has {local} of the {world_size} ranks. Give all the same --nproc-per-node.")
    changes, nodes = {}, world_size // local
    for key, value, actual in (("devices", trainer.devices, local), ("num_nodes", trainer.num_nodes, nodes)):
        asked = len(value) if isinstance(value, list) else value
        if asked not in (1, -1, "auto", actual):
            raise UserError(
                f"trainer.{key}={value}, but the launcher started {local} ranks on each of {nodes} nodes. "
                f"Leave trainer.{key} out: the launcher decides."
            )
        if asked != actual:
            changes[key] = actual
    return changes
