"""A process group whose ranks are the virtual devices. Each of `torch.distributed`'s collectives is one meeting."""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.errors import UserError
from samestep.system.devices import internals, lockstep, world
from samestep.system.devices.ordered_sum import in_order
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.hooks import replaced
from samestep.system.lightnings import PACKAGES

T = TypeVar("T")
Tensors = list[Tensor]

_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_ProcessGroup: Any = dist.ProcessGroup  # torch calls fewer forms of each method than it declares
_GIVE_THE_RANK = ("rank", "get_rank", "global_rank", "local_rank")
# Each `iter` of a DataLoader asks for it too, and only a DataPipe gets the answer.
_OF_TORCH = ("torch.distributed.distributed_c10d", "torch.utils.data.dataloader")
_KNOW_THEIR_RANK = (*_OF_TORCH, "samestep.", "lightning.", "lightning_", *PACKAGES)


class Uneven(UserError):
    """The devices have given tensors of different shapes to a collective that needs one."""


class Groups:
    """A group for each of this rank's turns, until `cleanup` closes."""

    def __init__(self, devices: VirtualDevices, device: torch.device, cleanup: ExitStack) -> None:
        self.devices, self.device, self._real_rank = devices, device, world.shown_rank()
        self.readings: list[str] = []  # the lines of the user's code that have read the rank, outside a step
        self.read_in_setup = ""  # one such line of a hook that sets the fit up
        self._groups = {turn: VirtualGroup(self, devices.shown_as(turn)) for turn in devices.turns}
        like = world.real_group() if devices.are_the_ranks else None
        for group in self._groups.values():
            cleanup.enter_context(internals.registered(group, group.getBackendName(), like))

    def _of(self, turn: int) -> tuple[dist.ProcessGroup | None, int]:
        """A run on one device has no group. What is for rank zero only is not for a turn that repeats it."""
        return (self._groups[turn], turn) if self.devices.count > 1 else (None, self._real_rank)

    def showing(self) -> AbstractContextManager[None]:
        """That of the first turn."""
        return world.showing(*self._of(self.devices.turns[0]))

    def show(self, turn: int) -> None:
        world.show(*self._of(turn))

    def meetings(self) -> lockstep.Meetings:
        return lockstep.running() or lockstep.Meetings(self.devices, self.device)

    @contextmanager
    def noting_the_rank(self) -> Iterator[list[str]]:
        with replaced(self, "readings", []), self.showing():
            yield self.readings


class VirtualGroup(_ProcessGroup):
    """Its methods are those that torch calls. Compiled code tells the devices apart by having a group for each."""

    is_machinery = True

    def __init__(self, groups: Groups, rank: int) -> None:
        super().__init__(rank, groups.devices.count)
        self.groups, self._rank = groups, rank
        self._sends: list[tuple[int, int, Tensor]] = []  # each with its receiver and its tag, as for the next
        self._receives: list[tuple[int, int, Tensor]] = []
        self._mail: dict[tuple[int, int], deque[Tensor]] = defaultdict(deque)  # by sender and tag

    @property
    def group_name(self) -> str:
        return f"virtual {id(self)}"

    def getBackendName(self) -> str:
        return "nccl" if self.groups.device.type == "cuda" else "gloo"

    def _get_backend(self, device: torch.device) -> SimpleNamespace:
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    @property
    def bound_device_id(self) -> None:
        """`new_group` asks this first, and `barrier` asks too."""
        caller: Any = inspect.currentframe()
        if "new_group" in caller.f_back.f_code.co_name and not self.groups.devices.are_the_ranks:
            raise UserError(
                f"new_group at {lockstep.callers_line()} needs a real device for each of the {self.size()} virtual "
                "ones. Use the default group."
            )
        return None

    def rank(self) -> int:
        if step := lockstep.running():  # the user's code may have kept another turn's group
            return step.devices.shown_as(step.turn)
        frame: Any = inspect.currentframe()
        while frame.f_code.co_name in _GIVE_THE_RANK:
            frame = frame.f_back
        if not (self.groups.readings or frame.f_globals.get("__name__", "").startswith(_KNOW_THEIR_RANK)):
            self.groups.readings.append(lockstep.callers_line())
        return self._rank

    def _all(self, what: str, tensor: Tensor) -> list[Tensor]:
        return self.groups.meetings().meet(what, _kept(tensor), partial(_of_one_shape, what))

    def _from(self, what: str, root: int, value: Callable[[], T]) -> T:
        return self.groups.meetings().meet(f"{what} from {root}", value() if self.rank() == root else None)[
            root
        ]

    def _reduced(self, what: str, tensor: Tensor, options: object) -> Tensor:
        return self.groups.meetings().meet(what, _kept(tensor), partial(_reduce, what, options))

    def _dealt(self, what: str, pieces: Sequence[Tensor]) -> list[Tensor]:
        return self.groups.meetings().deal(what, [_kept(each) for each in pieces])

    def allreduce(self, tensors: Tensors, opts: object = None) -> dist.Work:
        return _filled(tensors, [self._reduced("all_reduce", each, opts) for each in tensors])

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: dist.ReduceOptions) -> dist.Work:
        total = self._reduced("reduce", tensors[0], opts)
        return _filled(tensors, [total]) if self.rank() == opts.rootRank else _filled([], [])

    def broadcast(self, tensors: Tensors, opts: dist.BroadcastOptions) -> dist.Work:
        return _filled(tensors, [self._from("broadcast", opts.rootRank, lambda: _kept(tensors[0]))])

    def allgather(self, outputs: list[Tensors], tensors: Tensors, opts: object = None) -> dist.Work:
        if len({each.shape for each in outputs[0]}) > 1:  # NCCL allows that
            return _filled(outputs[0], self.groups.meetings().meet("all_gather", _kept(tensors[0])))
        return _filled(outputs[0], self._all("all_gather", tensors[0]))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: object = None) -> dist.Work:
        return _filled([output], [torch.stack(self._all("all_gather", tensor))])

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: object = None
    ) -> dist.Work:
        return _filled(outputs, [torch.stack(self._all("all_gather", each)) for each in tensors])

    def gather(self, outputs: list[Tensors], tensors: Tensors, opts: dist.GatherOptions) -> dist.Work:
        values = self._all("gather", tensors[0])
        return _filled(outputs[0], values) if self.rank() == opts.rootRank else _filled([], [])

    def gather_single(self, output: Tensor, tensor: Tensor, opts: dist.GatherOptions) -> dist.Work:
        values = self._all("gather", tensor)
        return _filled([output], [torch.stack(values)]) if self.rank() == opts.rootRank else _filled([], [])

    def scatter(self, outputs: Tensors, tensors: list[Tensors], opts: dist.ScatterOptions) -> dist.Work:
        pieces = self._from("scatter", opts.rootRank, lambda: [_kept(each) for each in tensors[0]])
        return _filled(outputs, [pieces[self.rank()]])

    def reduce_scatter(
        self, outputs: Tensors, tensors: Sequence[Sequence[Tensor]], opts: object = None
    ) -> dist.Work:
        what = "reduce_scatter"
        return _filled(outputs, [_reduce(what, opts, self._dealt(what, pieces)) for pieces in tensors])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: object = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: object = None
    ) -> dist.Work:
        return self.reduce_scatter(
            outputs, [each.reshape(self.size(), -1).unbind() for each in tensors], opts
        )

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: object = None) -> dist.Work:
        return _filled(outputs, self._dealt("all_to_all", tensors))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, _: object, sizes: list[int], opts: object = None
    ) -> dist.Work:
        pieces = tensor.split(sizes) if sizes else tensor.tensor_split(self.size())
        return _filled([output], [torch.cat(self._dealt("all_to_all", pieces))])

    def barrier(self, opts: object = None) -> dist.Work:
        self.groups.meetings().meet("barrier", None)
        return _filled([], [])

    def send(self, tensors: Tensors, receiver: int, tag: int) -> dist.Work:
        self._sends.append((receiver, tag, _kept(tensors[0])))
        return _Posted(self)

    def recv(self, tensors: Tensors, sender: int, tag: int) -> dist.Work:
        self._receives.append((sender, tag, tensors[0]))
        return _Posted(self)

    def deliver(self) -> None:
        """The first wait for a send or a receive is a meeting, at which all that were posted take place."""
        if not (self._sends or self._receives):
            return
        pieces = [[each[1:] for each in self._sends if each[0] == rank] for rank in range(self.size())]
        receives, self._sends, self._receives = self._receives, [], []
        for sender, letters in enumerate(self.groups.meetings().deal("send or recv", pieces)):
            for tag, tensor in letters:
                self._mail[sender, tag].append(tensor)
        for sender, tag, tensor in receives:
            if not self._mail[sender, tag]:
                raise UserError(
                    f"Virtual device {self.rank()} waits for a tensor that device {sender} has not sent. Post the "
                    "sends and the receives of one exchange together, as torch.distributed.batch_isend_irecv does."
                )
            _filled([tensor], [self._mail[sender, tag].popleft()])


class _Posted(dist.Work):
    def __init__(self, group: VirtualGroup) -> None:
        super().__init__()
        self.group = group

    def wait(self, timeout: object = None) -> bool:
        self.group.deliver()
        return True


def _kept(tensor: Tensor) -> Tensor:
    """The first turn goes on, and may change its tensor, before the others have read it."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _filled(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> dist.Work:
    for output, value in zip(outputs, values, strict=True):
        output.data.copy_(value.reshape(output.shape))  # like a back end, unseen by autograd
    return internals.finished_work(list(outputs))


def _of_one_shape(what: str, values: list[Tensor]) -> list[Tensor]:
    if len(shapes := sorted({tuple(each.shape) for each in values})) > 1:
        raise Uneven(
            f"{what} needs tensors of one shape, and the virtual devices gave {shapes[0]} and {shapes[-1]}."
        )
    return values


def _reduce(what: str, options: Any, values: list[Tensor]) -> Tensor:
    name = options.reduceOp.op.name if options else "SUM"
    total = in_order(_of_one_shape(what, values), _OPERATIONS[name])
    return total / len(values) if name == "AVG" else total
