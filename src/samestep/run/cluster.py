"""Whether torchrun or srun has started this process, and its place if so. Nothing here imports torch."""

import os
import re
import subprocess

from samestep.errors import UserError
from samestep.run.job import Config, Job


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()


def _step(name: str) -> int:
    # Not SLURM_NTASKS: a batch script has that too, where no task has been started.
    return int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1))


def started_ranks() -> bool:
    return _under_torchrun() or _step("TASKS") > 1


def rank() -> int:
    return int(os.environ["RANK" if _under_torchrun() else "SLURM_PROCID"]) if started_ranks() else 0


def owns_node() -> bool:
    """srun has started one task on each node, so `trainer.devices` says how many ranks this one starts."""
    return not _under_torchrun() and _step("TASKS") == _step("NODES")


def places(count: int) -> list[dict[str, str]]:
    """The variables of the `count` ranks that this process stands for, in torchrun's terms."""
    env = os.environ
    if _under_torchrun():
        return [{"LOCAL_WORLD_SIZE": env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"])}]
    step = int(env["SLURM_JOB_ID"]) + 1009 * int(env["SLURM_STEP_ID"])
    common = {
        "WORLD_SIZE": str(count * _step("TASKS")),
        "LOCAL_WORLD_SIZE": str(count * _step("TASKS") // _step("NODES")),
        "GROUP_RANK": env["SLURM_NODEID"],
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_node(),
        # Its own for each step that shares the node, and below the ports that Linux hands out by itself.
        "MASTER_PORT": env.get("MASTER_PORT") or str(15000 + step % 15000),
    }
    first, local = count * rank(), count * int(env["SLURM_LOCALID"])
    return [common | {"RANK": str(first + i), "LOCAL_RANK": str(local + i)} for i in range(count)]


def _first_node() -> str:
    if _step("NODES") == 1:
        return "127.0.0.1"
    name = ask("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    address = re.search(r"NodeAddr=(\S+)", ask("scontrol", "show", "node", name))
    return address[1] if address else name  # SLURM's name for a node need not be a host name


def ask(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def check(job: Job) -> None:
    """Refuse what cannot work where this job was started."""
    if job.action != "train":
        return
    if started_ranks() and job.cfg["verify"]:
        raise UserError("debug=verify starts ranks of its own. Run it without torchrun or srun.")
    if job.cfg["resume"]["policy"] == "never" and int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        raise UserError(
            "SLURM has requeued this job, and resume=never would start it from step 0 every time. Submit it "
            "again without resume=never, which continues the newest run."
        )


def adopt(trainer: Config) -> None:
    """In a rank: put the launcher's layout in `trainer`."""
    world, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if "," in (tasks := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        raise UserError(f"srun put {tasks} tasks on the nodes. Make them equal with --ntasks-per-node.")
    if world % local:
        raise UserError(f"A node has {local} of the {world} ranks. Give all the same --nproc-per-node.")
    for key, actual in (("devices", local), ("num_nodes", world // local)):
        asked = len(trainer[key]) if isinstance(trainer[key], list) else trainer[key]
        if asked not in (1, -1, "auto", actual):
            raise UserError(
                f"trainer.{key}={trainer[key]}, but the launcher started {local} ranks on each of "
                f"{world // local} nodes. Leave trainer.{key} out: the launcher decides."
            )
        if asked != actual:
            trainer[key] = actual
