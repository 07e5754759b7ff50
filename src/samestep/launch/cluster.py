"""Whether torchrun or srun has started this process, and its rank if so. Nothing here imports torch."""

import os
import re
import subprocess

from samestep.config.job import Job
from samestep.config.settings import TrainerSettings
from samestep.errors import UserError


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()


def _step_count(name: str) -> int:
    # Not SLURM_NTASKS: a batch script has that too, where no task has been started.
    return int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1))


def under_launcher() -> bool:
    return _under_torchrun() or _step_count("TASKS") > 1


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
    name = ask("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    address = re.search(r"NodeAddr=(\S+)", ask("scontrol", "show", "node", name))
    return address[1] if address else name  # SLURM's name for a node need not be a host name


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
    if job.settings.resume.policy == "never" and int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        raise UserError(
            "SLURM has requeued this job, and resume=never would start it from step 0 every time. Submit it "
            "again without resume=never, which continues the newest run."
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
