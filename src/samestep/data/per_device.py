"""A script whose loaders differ by rank gets one for each virtual device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from samestep.data.plan import Plan, Sampler
from samestep.data.torch_samplers import plan_of
from samestep.errors import UserError
from samestep.system.devices.group import Groups
from samestep.system.devices.lockstep import Lockstep
from samestep.system.devices.seeding import generator_states
from samestep.system.devices.virtual import VirtualDevices


class _Making(Lockstep):
    """In lockstep, as the hook may wait at a barrier."""

    def __init__(
        self, groups: Groups, threads: ThreadPoolExecutor, make: Callable[[], Any], seed: Callable[[], None]
    ) -> None:
        super().__init__(groups.devices, groups.device, threads)
        self.groups, self.make, self.made = groups, make, dict[int, Any]()
        self._paused = dict.fromkeys(self.devices.turns, seed)  # puts each one's generators back

    def take_turn(self) -> None:
        self.resume()
        turn = self.turn
        self.made[turn] = self.make()

    def pause(self) -> None:
        self._paused[self.turn] = generator_states()

    def resume(self) -> None:
        self.groups.show(self.turn)
        self._paused[self.turn]()


def made_for_each(groups: Groups, make: Callable[[], Any]) -> tuple[dict[int, Any], str]:
    """By turn, what a `*_dataloader` hook returns, and a line that has read the rank. Without one, it runs once."""
    devices, at_start = groups.devices, generator_states()
    with groups.noting_the_rank() as readings:
        first = make()
    reading = next((each[0] for each in devices.ranks.all_gather(readings) if each), "")
    if not reading or devices.count <= devices.ranks.world_size:
        return dict.fromkeys(devices.turns, first), reading
    with ThreadPoolExecutor(len(devices.turns)) as threads, groups.showing():
        making = _Making(groups, threads, make, at_start)
        making.run()
    return making.made, reading


class Joined(Sampler):
    """A batch from each virtual device's own sampler makes a step. `samplers` has those of this rank's turns."""

    def __init__(self, samplers: dict[int, Sampler], devices: VirtualDevices) -> None:
        self.samplers, self.devices = samplers, devices
        own = {f"device_{turn}": each.foreign for turn, each in samplers.items()}
        self.foreign = SimpleNamespace(**own)  # so that a checkpoint keeps each one's attributes
        self.about = next(iter(samplers.values())).about

    def _of_all(self, ask: Callable[[Sampler], Any]) -> list[Any]:
        """Devices that share a sampler share its answer."""
        answers = {id(each): ask(each) for each in dict.fromkeys(self.samplers.values())}
        own = [answers[id(self.samplers[device])] for device in self.devices.own]
        return [answer for theirs in self.devices.ranks.all_gather(own) for answer in theirs]

    def __len__(self) -> int:
        return self.devices.count * self._of_all(len)[0]

    def plan(self, turn: int) -> Plan:
        plans = self._of_all(lambda sampler: sampler.plan(turn))
        if len(plans[0]) < max(lengths := [len(each) for each in plans]):
            raise UserError(
                f"The devices have from {min(lengths)} to {max(lengths)} batches in epoch {turn}, and device 0 has "
                "not the most. Give all as many, and seed any generator that a sampler keeps for itself."
            )
        batches = [_keys(plan, batch) for batch in range(len(plans[0])) for plan in plans]
        return plan_of([key for batch in batches for key in batch], np.cumsum([0, *map(len, batches)]))


def _keys(plan: Plan, batch: int) -> list[Any]:
    if batch >= len(plan):
        return []
    return list(plan.keys_at(plan[batch]) if plan.keys else plan[batch].tolist())  # type: ignore[arg-type]
