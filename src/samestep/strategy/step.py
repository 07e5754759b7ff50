"""One of Lightning's steps, taken in lockstep by this rank's virtual devices."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from torch import Tensor, nn

from samestep.data.loader import Step
from samestep.errors import UserError
from samestep.strategy import following, layers, recompute
from samestep.strategy.batches import Batches
from samestep.strategy.collected import Collected, MetricSums
from samestep.strategy.contents import Contents
from samestep.strategy.gradients import Expected, Gradients, Use
from samestep.strategy.inventory import Inventory
from samestep.strategy.logs import Call, Logs, mean_terms, terms_of, with_terms
from samestep.strategy.model_state import Changes, ModelState
from samestep.strategy.own_attributes import OwnAttributes
from samestep.strategy.parts import Key, name_of
from samestep.system.devices import rows
from samestep.system.devices.group import Groups, Uneven
from samestep.system.devices.lockstep import Again, Lockstep
from samestep.system.devices.seeding import generator_states
from samestep.system.hooks import replaced
from samestep.system.lightnings import has_hook

if TYPE_CHECKING:
    from samestep.fsdp.sharded import Sharded

log = logging.getLogger(__name__)

_QUICK = 0.2  # seconds. A step that takes less holds too little to be worth a look at the free memory


@dataclass
class Between:
    """What lasts from one step to the next."""

    groups: Groups
    threads: ThreadPoolExecutor
    sync_batchnorm: bool
    sharded: "Sharded | None"
    broadcasts_buffers: bool  # if not, they stay each device's own, as they do in an evaluation
    attributes: OwnAttributes = field(default_factory=OwnAttributes)
    was_training: bool | None = None  # in the latest step
    # None of these changes a bit.
    inventory: Inventory | None = None
    expected: Expected = field(default_factory=Expected)
    touched: set[str] = field(default_factory=set)  # see `ModelState`
    compared: set[str] = field(default_factory=set)  # the paths that need no more warning
    drops: bool = False  # whether a turn that waits drops its activations
    seconds: float = _QUICK  # that the latest training step took


@dataclass
class _Turn:
    step: Step
    loaded: Any  # its batch
    logs: list[Call] = field(default_factory=list)
    changes: Changes = field(default_factory=Changes)
    resume: Callable[[], None] | None = None  # puts back all else that it had when it paused
    earlier_contents: list[Any] | None = None  # of lists and dicts, when it last went on
    uncounted: Collected | None = None  # for padding: what had been collected before it
    activations: recompute.Activations | None = None
    goes_back: bool = False
    output: Any = None


@dataclass
class _Report:
    """What a virtual device tells the others at the step's end."""

    logs: list[Call]
    terms: dict[str, Tensor]
    sums: Any  # what it has added to metrics
    use: Use | None
    new_attributes: set[Key]
    changes: Changes | None  # of device 0, which all follow


class _Recomputed(BaseException):
    """A forward pass that is run again has come far enough."""


class StepInTurns(Lockstep):
    """`forward(batch)` runs the model's step. In training, `gradients` are then the mean over all devices."""

    def __init__(
        self,
        trainer: Trainer,
        batches: Batches,
        between: Between,
        forward: Callable[[Any], Any],
        training: bool,
    ) -> None:
        self.trainer, self.model, self.loader = trainer, trainer.lightning_module, batches.loader
        self.batches, self.between, self.forward, self.training = batches, between, forward, training
        # FSDP's backward pass frees the weights that a waiting turn would need.
        can_wait = not (between.sharded and training)
        super().__init__(
            self.loader.devices, trainer.strategy.root_device, between.threads if can_wait else None
        )
        options = {
            "parameters": not between.sharded,
            "own_buffers": not (training and between.broadcasts_buffers),
        }
        if not (between.inventory and between.inventory.still_holds(options)):
            between.inventory = Inventory(trainer, options)
        self.inventory = between.inventory
        self.first, self.layers = self.loader.step, self.inventory.layers
        self.parameters = self.inventory.parameters if training else []
        self.logs = Logs(self.layers, self.device)
        self.gradients: list[tuple[Tensor, Tensor]] = []
        self.acts_for_all = False
        self._is_automatic = training and self.model.automatic_optimization
        self._has_acted, self._recomputing_up_to = False, -1
        self._default_dtype = torch.get_default_dtype()  # which precision 64 changes within a step

    @property
    def is_first(self) -> bool:
        return self.turn == self.devices.turns[0]

    @property
    def weight(self) -> float:
        return self._turns[self.turn].step.weight

    def take(self, first_batch: Any, intercepting: Callable[[list[Any]], AbstractContextManager[Any]]) -> Any:
        """Returns the output of the rank's first turn, with the loss of the whole batch. The turns run within
        `intercepting(the optimisers and schedulers in the model's attributes)`.
        """
        between, began, self._first_batch = self.between, time.monotonic(), first_batch
        between.attributes.take_from_hooks()
        if self.devices.ranks.world_size > 1 and between.broadcasts_buffers:
            self._broadcast_buffers()
        with ExitStack() as stack:
            stack.enter_context(self.logs.captured())
            stack.enter_context(layers.synchronised(self.layers, between.sync_batchnorm))
            stack.enter_context(layers.initialised_for_all(self.layers, self.for_all))
            self.start = ModelState(self.inventory.parts, between.touched)
            stack.callback(self.start.close)
            parts = self.start.parts
            self.layers = list(dict.fromkeys([*self.layers, *parts.metrics]))
            self._contents = Contents(
                parts.containers if len(self.devices.turns) > 1 else {}, between.compared
            )
            self._metric_sums = stack.enter_context(MetricSums(parts.metrics, self, self._forbid_a_rerun))
            stack.enter_context(intercepting(parts.steppers))
            reports = self._run_to_the_end()
            self._settle_the_model(reports)
            self._metric_sums.finish([report.sums for report in reports])
        batch_wide = self.loader.scope.batch_wide
        self.loader.begin_turn(self.first)
        self.loader.scope.batch_wide = batch_wide
        between.seconds = time.monotonic() - began if self.training else between.seconds

        counting = {device: reports[device] for device in self.first.rows_by_device}
        self.logs.log({device: each.logs for device, each in counting.items()}, self.first.rows_by_device)
        terms = mean_terms(
            {device: each.terms for device, each in counting.items()}, self.first.rows_by_device
        )
        return with_terms(self._turns[self.first.device].output, terms)

    def _broadcast_buffers(self) -> None:
        """As DDP does: before each training step, and before an evaluation's first."""
        was_training, self.between.was_training = self.between.was_training, self.training
        if self.training or was_training is not False:
            if not was_training:
                following.take_first_ranks_shapes(self.layers, self.devices.ranks, self.device)
            following.broadcast_buffers(self.model, self.device)

    def _run_to_the_end(self) -> list[_Report]:
        collected = Collected(self.layers)
        # Gradients that are being accumulated stay out of the turns' way.
        earlier = self.swap_gradients(None) if self._is_automatic else [each.grad for each in self.parameters]
        self._gradients_at_start = None if self._is_automatic else earlier
        if any(each is not None for each in earlier):  # they may lie in the spare memory
            self.between.expected.spare = {}
        try:
            while True:
                self._begin_a_run()
                try:
                    with self.between.groups.showing():
                        reports = self.run()
                    break
                except Again:
                    pass
                except Uneven:  # DDP would have repeated a few samples
                    if self._has_acted or not self.loader.even_out(self.first):
                        raise
                    self.first, self._first_batch, self.answers = self.loader.step, None, []
                    self.between.expected.spare = {}
                self.give_up()
                collected.restore()
        finally:
            torch.set_default_dtype(self._default_dtype)
        if self._is_automatic:
            self.gradients = self._sum.result([report.use for report in reports], len(self.answers))
        self.swap_gradients(earlier if self._is_automatic else self._gradients_of_first)
        return reports

    def _begin_a_run(self) -> None:
        between = self.between
        self._turns = {
            step.device: _Turn(step, loaded)
            for step, loaded in zip(self.first.turns, self.loader.batches, strict=True)
        }
        self.batches.evaluated.clear()
        self._metric_sums.by_turn.clear()
        if self._is_automatic:
            self._sum = Gradients(
                self.trainer, self.parameters, self.devices, between.expected, between.sharded
            )
        looks = self.threads and len(self._turns) > 1 and not between.drops and between.seconds >= _QUICK
        self._free = recompute.free_bytes(self.device) if looks and self._is_automatic else None

    # A turn.

    def take_turn(self) -> _Report:
        turn = self._turns[self.turn]
        self._begin(turn)
        if self.between.drops and self._is_automatic and len(self._turns) > 1:
            turn.activations = recompute.Activations(lambda: self.passed[self.turn], self._recompute)
        try:
            with recompute.noted(turn.activations):
                batch, output = self._forward(turn)
        except torch.OutOfMemoryError:
            if self.arrived:  # other turns are waiting
                self._drop_from_now_on()
            raise
        if self._is_automatic:
            turn.goes_back = True
            self.swap_gradients(None)  # as Lightning clears any that the forward pass has left
            loss = output.get("loss") if isinstance(output, Mapping) else output
            self._sum.add(self.turn, loss, turn.step.weight, lambda: self.passed[self.turn])
        return self._end(turn, batch, output)

    def _begin(self, turn: _Turn) -> None:
        self.start.put(self.between.attributes.of(self.turn, self.start.parts))
        self.loader.begin_turn(turn.step)
        if not self._is_automatic:
            kept = self._gradients_at_start or []
            self.swap_gradients([each if each is None else each.clone() for each in kept])
        self._enter(turn)

    def _enter(self, turn: _Turn) -> None:
        self.between.groups.show(self.turn)
        self.logs.calls = turn.logs
        turn.uncounted = None if turn.step.weight else Collected(self.layers)
        self._metric_sums.enter(self.turn)

    def _leave(self, turn: _Turn, has_ended: bool = False) -> None:
        self._metric_sums.leave(self.turn)
        if turn.uncounted:  # the hooks of a rank that idles may still expect their lists to be filled
            turn.uncounted.restore(only_metrics=not self.devices.own)
        turn.changes = (
            self.start.take(self._outlasts_a_turn) if has_ended and self.turn else self.start.take()
        )

    def _outlasts_a_turn(self, path: str) -> bool:
        """Of a later device's tensors, only its attributes do, and those that `warn_of_dropped` has yet to see."""
        return path in self.start.parts.attribute_of or path not in self.between.compared

    def _forward(self, turn: _Turn) -> tuple[Any, Any]:
        batch = self.batches.prepared(turn.loaded, self._first_batch if turn.step is self.first else None)
        # As Lightning skips a script's step if the collate function returns None. A `Task` sees to that itself.
        if self.training and turn.step.emptied and self.loader.combination.is_one_dataloader:
            return batch, None
        return batch, self.forward(batch)

    def _end(self, turn: _Turn, batch: Any, output: Any) -> _Report:
        if turn.earlier_contents:
            self._contents.add_to(turn.earlier_contents)
        self._leave(turn, has_ended=True)
        if self.is_first and not self._is_automatic:
            self._gradients_of_first = self.swap_gradients(None)
        turn.output = output = apply_to_collection(
            output, Tensor, lambda each: each.detach(), allow_frozen=True
        )
        is_scalar = isinstance(output, Tensor) and output.ndim == 0
        if not (self.training or is_scalar or output is None):
            self.batches.keep_for_hooks(turn.step, batch, output)
        attributes = self.between.attributes
        return _Report(
            turn.logs,
            terms_of(output) if self.training or is_scalar else {},
            self._metric_sums.of(self.turn) if turn.step.weight else {},
            self._sum.use(self.turn) if self._is_automatic else None,
            attributes.changed_by(turn.changes, self.start).keys() - attributes.keys,
            following.part_to_follow(turn.changes, self.start.parts) if self.turn == 0 else None,
        )

    def _settle_the_model(self, reports: list[_Report]) -> None:
        """It gets the attributes of the rank's first device, and all else from device 0."""
        attributes, start, of_device_zero = self.between.attributes, self.start, reports[0].changes
        changes = {device: turn.changes for device, turn in self._turns.items()}
        assert of_device_zero is not None
        following.warn_of_dropped(of_device_zero, changes, start, self.devices, self.between.compared)
        attributes.keys.update(new := set().union(*(report.new_attributes for report in reports)))
        if not self.training and len(changes) > 1 and self.devices.ranks.rank == 0:
            self._warn_of_totals(new)
        attributes.keep(
            {device: attributes.changed_by(each, start) for device, each in changes.items()}, start
        )
        start.put(following.merged(changes[self.first.device], of_device_zero, start))
        attributes.leave_to_hooks(start.parts)

    def _warn_of_totals(self, keys: set[Key]) -> None:
        hook = f"on_{'test' if self.trainer.testing else 'validation'}_epoch_end"
        names = sorted(name for name in map(name_of, keys) if name.count(".") == 1)
        if names and has_hook(self.model, hook):
            log.warning(
                f"Each virtual device evaluates with its own {', '.join(names[:3])}, and {hook} sees only the first "
                "device's in each process. For a total over all rows, use self.log, a torchmetrics object, or a list "
                "that you make outside the step."
            )

    # Handing over.

    def pause(self) -> None:
        turn = self._turns[self.turn]
        if not turn.goes_back:
            self._look_at_the_memory()
            if turn.activations:
                turn.activations.drop()
        self._put_aside(turn)

    def _put_aside(self, turn: _Turn) -> None:
        current, dtype, restore_generators = rows.current(), torch.get_default_dtype(), generator_states()
        assert current is not None
        gradients, contents = self.swap_gradients(None), self._contents.now()
        self._leave(turn)
        self._contents.put(self._contents.at_start)

        def resume() -> None:
            self.start.put(turn.changes)
            self.loader.resume_turn(turn.step, current)
            torch.set_default_dtype(dtype)
            restore_generators()
            self.swap_gradients(gradients)
            self._enter(turn)
            self._contents.go_on_with(contents)

        turn.resume = resume
        torch.set_default_dtype(self._default_dtype)

    def resume(self) -> None:
        turn = self._turns[self.turn]
        assert turn.resume
        turn.earlier_contents = self._contents.now()
        resume, turn.resume = turn.resume, None
        resume()
        if self.is_first and self._free is not None:
            self._free = recompute.free_bytes(self.device)

    def give_up(self) -> None:
        self.start.take()
        self.swap_gradients(None)
        self._metric_sums.leave(self.turn)
        if self.between.sharded:
            self.between.sharded.give_up_turn()

    def swap_gradients(self, gradients: list[Tensor | None] | None) -> list[Tensor | None]:
        """Give the parameters these, or none. Returns those that they had."""
        earlier = [each.grad for each in self.parameters]
        for parameter, old, new in zip(
            self.parameters, earlier, gradients or [None] * len(earlier), strict=True
        ):
            if new is not old:
                parameter.grad = new
        return earlier

    def reach(self, meeting: int) -> None:
        if meeting == self._recomputing_up_to:
            raise _Recomputed
        if self._is_automatic and meeting == len(self.answers) and len(self.arrived) == len(self._turns) - 1:
            self._sum.before_meeting(meeting)

    # Where memory is short.

    def _look_at_the_memory(self) -> None:
        if not self.is_first or self._free is None:
            return
        if recompute.is_short(self._free, recompute.free_bytes(self.device), len(self._turns) - 1):
            self._drop_from_now_on()

    def _drop_from_now_on(self) -> None:
        can_rerun = self._is_automatic and not (self._has_acted or self._sum.is_under_way)
        if can_rerun and self.threads and not self.between.drops:
            self.between.drops = True
            log.info(
                "Memory is short, so a turn that waits computes its activations again. That changes no bit."
            )
            raise Again

    def _recompute(self, stage: int) -> None:
        """Run this turn's forward pass up to that meeting, with the answers that it had, and leave no trace."""
        turn, passed = self._turns[self.turn], self.passed[self.turn]
        earlier_contents, uncounted = turn.earlier_contents, turn.uncounted
        self._put_aside(turn)
        collected, again = Collected(self.layers), _Turn(turn.step, turn.loaded)
        self.passed[self.turn], self._recomputing_up_to = 0, stage
        sums = self._metric_sums.by_turn.pop(self.turn)
        with suppress(_Recomputed):
            self._begin(again)
            self._forward(again)
        self._metric_sums.by_turn[self.turn] = sums
        self.passed[self.turn], self._recomputing_up_to = passed, -1
        self.start.take()
        collected.restore()
        self._contents.put(self._contents.at_start)
        self.resume()
        turn.earlier_contents, turn.uncounted = earlier_contents, uncounted

    def _forbid_a_rerun(self, call: str) -> None:
        """A metric's states must be those of all the rank's turns."""
        self._has_acted = True
        if not self.threads and len(self._turns) > 1:
            raise UserError(
                f"The step calls {call}, and under FSDP its turns cannot wait. Call it in a hook."
            )

    def require_one_run(self, call: str) -> None:
        """For what cannot be undone."""
        self._has_acted = True
        if self.between.sharded or (self._is_automatic and self.between.drops):
            raise UserError(
                f"The step calls {call}, so its turns can neither shard the model nor drop their activations. Leave "
                "trainer.fsdp out, or use more devices."
            )

    # What happens once for all turns.

    def changed_parameters(self) -> Changes:
        changes = self.start.changes().of_tensors(self._is_parameter)
        changes.written = {path: values.clone() for path, values in changes.written.items()}
        return changes

    def _is_parameter(self, path: str) -> bool:
        return isinstance(self.start.parts.tensors.get(path), nn.Parameter)

    @contextmanager
    def for_all(self, name: str, parameters: Changes | None = None) -> Iterator[None]:
        """The block runs as a hook does: among the real ranks, and with random numbers that they share. If
        `parameters` are given, those changes to them take the place of each turn's own.
        """
        follows = self._is_parameter if parameters else lambda _: False
        if parameters:
            own = self.start.take()
            for changes in (own, *(turn.changes for turn in self._turns.values())):
                changes.forget(follows)
            self.start.put(own)
            self.start.put(following.in_place(parameters, self.start))
        restore_generators = generator_states()
        self.loader.reseed(name)
        with (
            self.start.changing_the_start(follows, self.inventory.find_parts),
            self.outside(),
            replaced(self.logs, "captures", False),
            replaced(self, "acts_for_all", True),
        ):
            yield
        restore_generators()
