"""Whether torchrun or srun has started the ranks already, and their places if so."""

import os
import subprocess

from samestep.errors import UserError
from samestep.run.job import Config


def _srun_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def started_ranks() -> bool:
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys() or _srun_tasks() > 1


def rank() -> int:
    return int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]) if started_ranks() else 0


def adopt(trainer: Config) -> None:
    """Put srun's variables in torchrun's terms, and the launcher's layout in `trainer`."""
    env = os.environ
    if "RANK" not in env:
        tasks, nodes = _srun_tasks(), int(env["SLURM_STEP_NUM_NODES"])
        if "," in env["SLURM_STEP_TASKS_PER_NODE"]:
            raise UserError(
                f"srun put {env['SLURM_STEP_TASKS_PER_NODE']} tasks on the nodes. Give each the same number, "
                "with --ntasks-per-node."
            )
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], GROUP_RANK=env["SLURM_NODEID"])
        env.update(WORLD_SIZE=str(tasks), LOCAL_WORLD_SIZE=str(tasks // nodes))
        if "MASTER_ADDR" not in env:
            listing = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
            env["MASTER_ADDR"] = (
                subprocess.check_output(listing, text=True).split()[0] if nodes > 1 else "127.0.0.1"
            )
        env.setdefault("MASTER_PORT", str(15000 + int(env["SLURM_JOB_ID"]) % 15000))
    world = int(env["WORLD_SIZE"])
    local = int(env.setdefault("LOCAL_WORLD_SIZE", str(world)))
    for key, actual in (("devices", local), ("num_nodes", world // local)):
        asked = len(trainer[key]) if isinstance(trainer[key], list) else trainer[key]
        if asked not in (1, -1, "auto", actual):
            raise UserError(
                f"trainer.{key}={trainer[key]}, but the launcher started {local} ranks on each of "
                f"{world // local} nodes. Leave trainer.{key} out: the launcher decides."
            )
        if asked != actual:
            trainer[key] = actual
