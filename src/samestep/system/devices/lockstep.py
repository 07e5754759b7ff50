"""Virtual devices in lockstep: each turn runs until it needs the others, and then hands over to the next.

There is one primitive, the *meeting*: every virtual device gives a value, and each gets all of them in order. A
turn that waits at one keeps its place on a thread. Only one thread runs at a time, and a turn that never waits
needs none.
"""

import contextvars
import inspect
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from samestep.errors import UserError
from samestep.system.devices import messages, world
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.digests import digest
from samestep.system.lightnings import PACKAGES

T = TypeVar("T")
_END = "the end of the step"
_LIBRARIES = ("torch.", "torchmetrics.", "lightning_", "lightning.", "contextlib", "samestep.", *PACKAGES)


class Again(Exception):
    """The step is to be run again from its start. The meetings so far keep their answers."""


class _Abandoned(BaseException):
    """Ends a turn without being caught by the user's code."""


@dataclass
class _Arrival:
    what: str  # such as "all_reduce"
    where: str  # the line that has called it
    value: Any


class Meetings:
    """Outside a step, code runs once on each rank. What it gives then stands for all the rank's virtual devices."""

    def __init__(self, devices: VirtualDevices, device: torch.device) -> None:
        self.devices, self.device = devices, device
        self.turn = devices.turns[0]

    def meet(self, what: str, value: object, then: Callable[[list[Any]], Any] = list) -> Any:
        """`then(every device's value)`, which runs once on each rank. Change neither the value nor the answer."""
        return self._answer(_Arrival(what, callers_line(), value), lambda own: then(self._all_gather(own)))

    def deal(self, what: str, pieces: Sequence[T]) -> list[T]:
        """A meeting at which each device has a piece for each, and gets those that are meant for it."""
        by_receiver = self._answer(_Arrival(what, callers_line(), list(pieces)), self._all_to_all)
        return by_receiver[self.devices.shown_as(self.turn)]

    def _answer(self, arrival: _Arrival, exchange: Callable[[dict[int, _Arrival]], T]) -> T:
        return exchange(dict.fromkeys(self.devices.turns, arrival))

    def _all_gather(self, own: dict[int, _Arrival]) -> list[Any]:
        _require_one_place(own)
        counting = {turn: each for turn, each in own.items() if turn < self.devices.count}
        arrivals = messages.all_gather(self.devices.ranks, counting, self.device)
        _require_one_place(arrivals | own)
        return [each.value for each in arrivals.values()]

    def _all_to_all(self, own: dict[int, _Arrival]) -> dict[int, list[Any]]:
        devices = self.devices
        self._all_gather({turn: _Arrival(each.what, each.where, None) for turn, each in own.items()})
        for_fillers = [] if devices.deals_evenly else [0]
        by_rank = [
            {
                (sender, receiver): own[sender].value[receiver]
                for sender in devices.own
                for receiver in (*devices.of_rank(rank), *for_fillers)
            }
            for rank in range(devices.ranks.world_size)
        ]
        received = messages.all_to_all(devices.ranks, by_rank, self.device)
        pieces = {key: piece for theirs in received for key, piece in theirs.items()}
        return {
            receiver: [pieces[sender, receiver] for sender in range(devices.count)]
            for receiver in map(devices.shown_as, devices.turns)
        }


class Lockstep(Meetings):
    """The turns of one step. A subclass says what a turn does, and what it has for itself.

    Without `threads`, no turn can wait. Each is then given up at a meeting, and `run` raises `Again`.
    """

    def __init__(self, devices: VirtualDevices, device: torch.device, threads: Executor | None) -> None:
        super().__init__(devices, device)
        self.threads = threads
        self.answers: list[Any] = []  # of the meetings so far
        self.passed: Counter[int] = Counter()  # by turn, how many of them
        self.arrived: dict[int, _Arrival] = {}  # at the next one
        self._given: dict[tuple[int, int], object] = {}  # by turn and meeting

    def take_turn(self) -> Any:
        """The work of `self.turn`."""
        raise NotImplementedError

    def pause(self) -> None:
        """`self.turn` is about to wait."""

    def resume(self) -> None:
        """It has waited."""

    def give_up(self) -> None:
        """It has been left at a meeting, since it cannot wait."""

    def reach(self, meeting: int) -> None:
        """It has come to the meeting of this number."""

    def run(self) -> list[Any]:
        """What `take_turn` has returned on every virtual device."""
        self._queue, self._batons = deque(self.devices.turns), dict[int, threading.Semaphore]()
        self._failure: BaseException | None = None
        self._finished, self._results = threading.Semaphore(0), list[Any]()
        self._as_on_this_thread = _thread_settings(self.device)
        self.turn, self.passed, self.arrived = self._queue.popleft(), Counter(), {}
        _running.append(self)
        try:
            self._begin_turns()
            self._wait_for(self._finished)
        finally:
            _running.pop()
        if failure := self._failure:
            self._failure = None  # its traceback holds the turn's tensors
            try:
                raise failure
            finally:
                del failure
        if not self._results:
            raise Again
        return self._results

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Within a turn: the block runs among the real ranks, as if no step were under way."""
        _running.append(None)
        try:
            with world.showing_the_real():
                yield
        finally:
            _running.pop()

    def _begin_turns(self) -> None:
        """On this thread, one after the other, until the next is one that has begun already."""
        while True:
            self._batons[self.turn] = threading.Semaphore(0)
            try:
                # On a GPU, autograd's own thread would run the backward pass, and a wait there would block all.
                with torch.autograd.set_multithreading_enabled(False):
                    result = self.take_turn()
                self.arrived[self.turn] = _Arrival(_END, "", result)
                if len(self.arrived) == len(self.devices.turns):
                    self._results = self._all_gather(self.arrived)
            except _Abandoned:
                if not self._failure:
                    self.give_up()
            except BaseException as error:
                self._failure = self._failure or error
            if self._failure or not self._queue or self._queue[0] in self._batons:
                return self._hand_over()
            self.turn = self._queue.popleft()

    def _hand_over(self) -> None:
        if self._failure:
            self._queue = deque(turn for turn in self._queue if turn in self._batons)
        if not self._queue:
            return self._finished.release()
        self.turn = self._queue.popleft()
        if self.turn in self._batons:
            return self._batons[self.turn].release()
        assert self.threads
        self.threads.submit(self._as_on_this_thread, self._begin_turns)

    def _answer(self, arrival: _Arrival, exchange: Callable[[dict[int, _Arrival]], Any]) -> Any:
        turn, number = self.turn, self.passed[self.turn]
        if self._failure:  # the turn is being unwound
            raise _Abandoned
        if number < len(self.answers):
            self._require_a_repeat(arrival, self._given[turn, number])
        self.reach(number)
        if number == len(self.answers):
            self.arrived[turn], self._given[turn, number] = arrival, arrival.value
            if len(self.arrived) == len(self.devices.turns):
                self.answers.append(exchange(self.arrived))
                self.arrived = {}
            if len(self.devices.turns) > 1:
                self._wait_for_the_others()
        self.passed[turn] += 1
        return self.answers[number]

    def _wait_for_the_others(self) -> None:
        if not self.threads:
            raise _Abandoned
        baton = self._batons[self.turn]
        self.pause()
        self._queue.append(self.turn)
        self._hand_over()
        self._wait_for(baton)
        if self._failure:
            raise _Abandoned
        self.resume()

    def _wait_for(self, baton: threading.Semaphore) -> None:
        """A signal's handler may raise on the main thread, while it is another thread's turn."""
        while True:
            try:
                baton.acquire()
                return
            except BaseException as error:
                self._failure = self._failure or error

    def _require_a_repeat(self, arrival: _Arrival, earlier: object) -> None:
        if self.devices.ordered and digest(arrival.value, whole=True) != digest(earlier, whole=True):
            raise UserError(
                f"A turn had to be run again, and gave another value to {arrival.what} at {arrival.where}. So the "
                "model has a generator or other state of its own. Draw from the global generators and keep state "
                "in buffers, or use a device for each virtual one."
            )


_running: list[Lockstep | None] = []


def running() -> Lockstep | None:
    """The step that is under way, if any."""
    return _running[-1] if _running else None


def _thread_settings(device: torch.device) -> Callable[[Callable[[], None]], None]:
    """A function that does some work on another thread, with all that torch has set for this one."""
    has_gradients, threads, variables = (
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        contextvars.copy_context(),
    )
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    default_device = torch.get_default_device()

    def run(work: Callable[[], None]) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            if stream:
                torch.cuda.set_device(device)
                stack.enter_context(torch.cuda.stream(stream))
            if default_device.type != "cpu":
                stack.enter_context(default_device)
            variables.copy().run(work)

    return run


def callers_line() -> str:
    """The innermost line of the user's code. A collective in a backward pass has none of its own."""
    frame: Any = inspect.currentframe()
    while frame and frame.f_code.co_name != "_engine_run_backward":
        module = frame.f_globals.get("__name__", "")
        if module.startswith("samestep.tasks.") or not module.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "the backward pass"


def _require_one_place(arrivals: dict[int, _Arrival]) -> None:
    (first, theirs), *others = arrivals.items()
    for turn, own in others:
        if own.what != theirs.what:
            places = [f"{each.what} at {each.where}" if each.where else each.what for each in (theirs, own)]
            raise UserError(
                f"The virtual devices have gone different ways. Device {first} has reached {places[0]}, and device "
                f"{turn} {places[1]}. As under DDP, all must make the same collective calls in the same order, "
                "whatever their rows hold."
            )
