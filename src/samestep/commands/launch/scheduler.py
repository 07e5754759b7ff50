"""Which of this machine's GPUs and cores the jobs of a sweep have taken."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from omegaconf import DictConfig

log = logging.getLogger(__name__)

FREE = 0.8  # the share of a GPU's memory. With less, another program is taken to be using it
MOST_ON_ALL_CORES = 4  # jobs that each have a thread on every core


def free_shares_of_gpus() -> list[float]:
    import torch

    shares = []
    for index in range(torch.cuda.device_count()):
        try:
            free, total = torch.cuda.mem_get_info(index)
        except RuntimeError:  # it is full, or another program holds it exclusively
            free, total = 0, 1
        shares.append(free / total)
    return shares


@dataclass(eq=False)
class Place:
    cores: float = 0
    gpus: list[int] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


class Scheduler:
    def __init__(self, free_shares: list[float], max_jobs: int | None) -> None:
        self.free_shares, self.max_jobs, self.taken = free_shares, max_jobs, list[Place]()
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def take(self, config: DictConfig) -> Place | None:
        """None if the job has to wait for others. Alone, it always starts, and says itself what it lacks."""
        if len(self.taken) == self.max_jobs:
            return None
        kind = config.trainer.accelerator
        on_gpus = kind in ("gpu", "cuda") or (kind == "auto" and self.free_shares)
        if place := self._on_gpus(config.trainer.devices) if on_gpus else self._on_cores(config):
            self.taken.append(place)
        return place

    def give_back(self, place: Place) -> None:
        self.taken.remove(place)

    def _on_cores(self, config: DictConfig) -> Place | None:
        """A job keeps the threads that it would have alone, because rounding depends on their number."""
        ranks = devices if type(devices := config.trainer.devices) is int else 1
        threads = os.environ.get("OMP_NUM_THREADS", "1" if config.get("virtual_devices") else "")
        cores = ranks * int(threads) if threads.isdecimal() else max(ranks, self.cores / MOST_ON_ALL_CORES)
        fits = self.max_jobs or sum(place.cores for place in self.taken) + cores <= self.cores
        return Place(cores) if fits or not self.taken else None

    def _on_gpus(self, devices: int | str | float | Iterable[int] | None) -> Place | None:
        every, busy = range(len(self.free_shares)), {gpu for place in self.taken for gpu in place.gpus}
        if type(devices) is not int or not 0 < devices <= len(every):  # all of them, or those that it names
            named = list(every) if isinstance(devices, int | str | float | None) else list(devices)
            return None if busy.intersection(named) else Place(gpus=named)
        gpus = [gpu for gpu in every if gpu not in busy and self.free_shares[gpu] >= FREE][:devices]
        if len(gpus) < devices:
            if busy:
                return None
            gpus = sorted(every, key=lambda gpu: -self.free_shares[gpu])[:devices]
            log.warning(f"Other programs leave too few GPUs free, so a job takes the emptiest: {gpus}.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, every))
        return Place(gpus=gpus, environment={"CUDA_VISIBLE_DEVICES": ",".join(names[gpu] for gpu in gpus)})
