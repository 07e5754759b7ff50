"""What a checkpoint holds of a fit beyond Lightning's own entries, and how it is all put back.

A resumed fit starts as a new one does, up to and including `on_train_start`. Then the calls that have changed its
structure are repeated, and the values are loaded.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.data import data_check
from samestep.data.loader import Loader
from samestep.data.plan import Plan
from samestep.data.source import Source, leaves
from samestep.data.splits import unwrapped
from samestep.errors import UserError
from samestep.resume import structure
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.resume.store import plain
from samestep.resume.structure import Structure
from samestep.resume.values import Decoder, NotPlain, copied, encode, holds_shards
from samestep.state import attributes, by_device, foreign_objects, hyperparameters, save_hooks
from samestep.state.attributes import Attributes
from samestep.state.internals import checkpoints, loops
from samestep.state.optimizers import loading_in_place
from samestep.state.replay import Replay, of_all_ranks
from samestep.state.slots import Slots
from samestep.system import dtensors
from samestep.system.devices.ranks import Ranks
from samestep.system.digests import digest
from samestep.system.lightnings import has_hook, is_a

log = logging.getLogger(__name__)


class FitState:
    """Make it before any `setup` hook has run, and call the next two methods at their moments."""

    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self.trainer, self.model, self.ranks = trainer, trainer.lightning_module, ranks
        self._datasets: list[Any] = []  # those of the first loaders
        self._scalars: dict[str, Any] = {}  # the attributes' values before start hooks that run again
        self._sketches: dict[str, tuple[Loader, data_check.Sketch]] = {}
        self._sources: dict[str, Source] = {}  # by the same names
        savers = [each for each in trainer.callbacks if is_a(each, "callbacks.ModelCheckpoint")]
        self._savers_without_folder = [each for each in savers if each.dirpath is None]

    def before_fit_start(self) -> None:
        self.attributes = Attributes(self.trainer)
        self.replay = Replay(
            self.trainer, self.attributes, on_loaders=lambda: self._sketch_data(pristine=False)
        )

    def making_loaders(self, kind: str, make: Callable[[], None]) -> None:
        """`configure_optimizers` may ask for them, which is before there is anything to note."""
        self.replay.around_loaders(kind, make) if hasattr(self, "replay") else make()

    def after_train_start(self) -> None:
        self.attributes.note_start()
        self.replay.watch(self.trainer.cleanup)
        self._sketch_data(pristine=True)

    def _sketch_data(self, pristine: bool) -> None:
        for kind, loaders in (
            ("training", self.trainer.loaders.train),
            ("validation", self.trainer.loaders.val),
        ):
            for path, loader in leaves(loaders or []):
                for source in loader.combination.sources:
                    name = f"The {kind} set"
                    if source.name not in ("train", "val", "evaluate") or any(path):
                        name += f" {source.name!r}" + "".join(f" of loader {key}" for key in path if key)
                    if self._sketches.get(name, [None])[0] is not loader:
                        base = unwrapped(source.dataset)[0]
                        is_new = pristine or not any(base is each for each in self._datasets)
                        self._datasets += [base] * pristine
                        self._sketches[name] = loader, data_check.sketch(source, kind == "training", is_new)
                        self._sources[name] = source

    # Taking the state. It shares the fit's tensors, but for the buffers.

    def take(self, state: TrainingState, between_steps: bool) -> tuple[Checkpoint, TrainingState]:
        """Lightning's checkpoint, and `state` with this rank's part of the rest."""
        self.replay.warn_of_other_changes()
        lightning = save_hooks.without_trace(self.trainer, lambda: foreign_objects.as_data(self._dump()))
        shape = Structure.of(self.trainer)
        weights = plain(self.model.state_dict())
        for each in (weights, lightning["state_dict"]):
            for name in each.keys() - set(structure.made(each)):
                del each[name]
        # A hook may have put other weights there, such as their average, or have left frozen ones out.
        for name in (weights.keys() - lightning["state_dict"].keys()) & set(shape.frozen):
            del weights[name]
        same = weights.keys() == lightning["state_dict"].keys() and all(
            structure.shares_memory(value, lightning["state_dict"][name]) for name, value in weights.items()
        )
        memo: dict[Any, Tensor] = {}
        for each in (weights, lightning["state_dict"]):
            for name in each.keys() & set(shape.buffers):  # any batch may change them
                each[name] = copied(each[name], memo)
        own = {
            "attributes": self.attributes.capture(Slots(self.trainer)),
            "by device": by_device.captured(self.trainer),
            "calls": list(self.replay.calls),
            "loaders' weights": dict(self.replay.weights),
            "gradients": {} if between_steps and self._clears_gradients() else self._gradients(),
            "plans": self._plans(),
            "data": {name: sketch for name, (_, sketch) in self._sketches.items()},
        }
        by_rank = {name: [part] for name, part in own.items()}
        return lightning, replace(state, structure=shape, weights={} if same else weights, by_rank=by_rank)

    def _dump(self) -> Checkpoint:
        return plain(hyperparameters.made_plain(checkpoints.dump(self.trainer)))

    def gathered(self, by_rank: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """On rank zero, the parts of all ranks. One that is the same on all stands once."""
        if self.ranks.world_size == 1:
            return by_rank
        # A sharded tensor is one and the same on all ranks.
        own = {
            name: 0 if holds_shards(parts) else digest(parts, whole=True) for name, parts in by_rank.items()
        }
        digests = self.ranks.all_gather(own)
        return {
            name: parts if len({each[name] for each in digests}) == 1 else self.ranks.gather(copied(parts[0]))
            for name, parts in by_rank.items()
        }

    def _clears_gradients(self) -> bool:
        """Whether the next step does so before it could use them."""
        by_lightning = self.model.automatic_optimization and not has_hook(self.model, "optimizer_zero_grad")
        return by_lightning and not loops.skips_backward(self.trainer)

    def _gradients(self) -> dict[str, Tensor]:
        return {
            name: each.grad.detach()
            for name, each in structure.parameters(self.trainer).items()
            if each.grad is not None
        }

    def _plans(self) -> dict[str, Any]:
        """This epoch's, of the samplers whose order does not follow from the seed alone."""
        loader, plans = self.trainer.loaders.train, {}
        for source in loader.combination.sources if loader is not None else ():
            try:
                if source.remembers:
                    plans[source.name] = encode(
                        {turn: [plan.indices, plan.bounds, plan.keys] for turn, plan in source.plans.items()}
                    )
            except NotPlain:
                continue  # its keys are objects. Then its passes are replayed, and the checksum is compared
        return plans

    # Putting it back.

    def _own(self, saved: TrainingState, name: str, default: Any) -> Any:
        parts = saved.by_rank.get(name, [default])
        if (
            name == "attributes" and saved.world_size != self.ranks.world_size
        ):  # a single part stands for all the earlier ranks
            return attributes.dealt_anew(parts * (saved.world_size // len(parts)), self.ranks.rank)
        if (
            name == "gradients" and len(parts) > 1
        ):  # an earlier release left them to DDP, which would have averaged them
            names = dict.fromkeys(key for part in parts for key in part)
            return {key: sum(part[key] for part in parts if key in part) / len(parts) for key in names}
        return parts[self.ranks.rank % len(parts)]

    def restore_early(self, checkpoint: Checkpoint, saved: TrainingState) -> None:
        """As much as Lightning would have restored before the loaders are made and `on_train_start` runs."""
        for saver in self._savers_without_folder:  # theirs would be that of the logger's next version
            folder = checkpoint["callbacks"].get(saver.state_key, {}).get("dirpath")
            saver.dirpath = folder if folder and Path(folder).is_dir() else saver.dirpath
        self.replay.weights = dict(self._own(saved, "loaders' weights", {}))
        checkpoint = self._for_hooks(checkpoint)
        checkpoints.restore_datamodule(self.trainer, checkpoint)
        replays_hooks = any(
            call["owner"] != "loaders" for calls in saved.by_rank.get("calls", []) for call in calls
        )
        if not replays_hooks and not self._load_model(checkpoint, saved, shaped=False):
            checkpoints.restore_callbacks(self.trainer, checkpoint)
        self._scalars = self.attributes.scalars()

    def catch_up(self, weights: dict[str, Any], saved: TrainingState) -> None:
        """Bring the structure, the loaders and their samplers to the checkpoint's epoch."""
        assert saved.position
        calls = of_all_ranks(saved.by_rank.get("calls", [[]]), self.ranks.rank)
        if any(call["owner"] != "loaders" for call in calls):  # a hook may decide by how good the model is
            structure.load_what_fits(self.model, weights)
        self._failures = self.replay.repeat(calls)
        is_another = (
            saved.world_size != self.ranks.world_size and self.ranks.rank > 0
        )  # of the virtual devices
        for name, earlier in self._own(saved, "data", {}).items():
            if is_another and name in self._sources and self._sources[name].by_device:
                continue
            if name in self._sources and data_check.take_earlier_split(earlier, self._sources[name]):
                self._sketches[name][1]["size"] = earlier["size"]
            if name in self._sketches and (change := data_check.difference(earlier, self._sketches[name][1])):
                raise UserError(
                    f"{name} {change}. Restore the data and the global batch size, or start a new run. If the "
                    "samples are drawn or split at random, seed that: call seed_everything first, and give "
                    "random_split or train_test_split a seed. That needs a new run too."
                )
            if name in self._sketches and (files := data_check.rewritten(earlier, self._sketches[name][1])):
                log.warning(
                    f"{name} has {len(files)} of its files written anew since the checkpoint, such as {files[0]}. If "
                    "they were only copied, all is well. If they were edited, the run is no longer exact."
                )
        loader: Loader = self.trainer.loaders.train
        made_in = [call["counters"]["epoch"] for call in self.replay.calls if call["hook"] == "train"]
        began = saved.position.phase != "epoch"
        loader.catch_up(range(max(made_in, default=0), saved.position.epoch + began))
        limit = self.trainer.limit_train_batches
        batches = None if isinstance(limit, float) and limit == 1 else self.trainer.num_training_batches
        loader.read_again(range(max(made_in, default=0), saved.position.epoch), batches)
        if began:
            decoder = Decoder(torch.device("cpu"))
            plans = {name: decoder.decode(each) for name, each in self._own(saved, "plans", {}).items()}
            loader.take_plans(
                saved.position.epoch,
                {name: {turn: Plan(*plan) for turn, plan in each.items()} for name, each in plans.items()},
            )

    def restore(self, checkpoint: Checkpoint, saved: TrainingState) -> None:
        trainer, checkpoint = self.trainer, self._for_hooks(checkpoint)
        if saved.by_rank:
            self.attributes.put_back(self._scalars, self._own(saved, "attributes", {}))
        if problem := self._load_model(checkpoint, saved, shaped=True):
            raise UserError(
                " ".join([f"The checkpoint does not fit the model: {problem}.", *self._failures])
                + " Restore the model's code. If a step or a hook adds layers, build them again in the model's "
                "on_load_checkpoint."
            )
        checkpoints.restore_datamodule(trainer, checkpoint)
        checkpoints.restore_callbacks(trainer, checkpoint)
        if saved.structure:
            saved.structure.shape_optimizers(trainer)
        for optimizer, state in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=True):
            # Fusing depends on the device, which may be another now.
            for group, earlier in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
                earlier |= {"fused": group["fused"]} if "fused" in group else {}
        with loading_in_place(trainer.optimizers):
            checkpoints.restore_optimizers(trainer, checkpoint)
        # A wrapped optimiser is an attribute too. A fork has changed the shared options only in Lightning's entry.
        options = [(group, dict(group)) for each in trainer.optimizers for group in each.param_groups]
        self.attributes.restore(self._own(saved, "attributes", {}))
        for group, own in options:
            group.update(own)
        by_device.restore(
            trainer, saved.by_rank.get("by device", []), saved.world_size == self.ranks.world_size
        )
        gradients = self._own(saved, "gradients", {})
        for name, parameter in structure.parameters(self.trainer).items():
            gradient = dtensors.like(parameter, gradients.get(name))
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
        self._scalars = self.attributes.scalars()
        self.replay.note_parts()
        self.replay.data_changed = True

    def _load_model(self, checkpoint: Checkpoint, saved: TrainingState, shaped: bool) -> str:
        """Returns what does not fit, if anything."""
        model = self.model
        checkpoints.call_on_load_checkpoint(self.trainer, checkpoint)
        weights = saved.weights or checkpoint["state_dict"]
        if shaped and saved.structure:
            saved.structure.shape_model(model, weights)
            layers = Structure.of(self.trainer).layers
            names = [name for name in structure.differences(saved.structure.layers, layers) if name]
            if names and self.replay.calls and self.ranks.rank == 0:
                return f"the layer {names[0]} is another"
        optional = model.state_dict().keys() - set(structure.made(model.state_dict()))
        optional |= set(saved.structure.frozen if saved.structure and saved.weights else ())
        try:
            result = model.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            return str(error).splitlines()[-1].strip().rstrip(".")
        if result is not None and model.strict_loading is not False:
            for name in result.unexpected_keys:
                return f"the model has no {name}"
            for name in sorted(set(result.missing_keys) - optional):
                return f"it lacks {name}"
        return ""

    def _for_hooks(self, checkpoint: Checkpoint) -> Checkpoint:
        """A copy, since a hook may keep and change what it is given, and it will be given again."""
        large = ("state_dict", "optimizer_states", "current_model_state")
        copy = {
            key: plain(value) if key in large else copied(value)
            for key, value in checkpoint.items()
            if key != KEY
        }
        copy = foreign_objects.with_objects(copy, self._dump) | {KEY: checkpoint[KEY]}
        for callback in self.trainer.callbacks:
            if is_a(callback, "callbacks.SpikeDetection"):  # its `load_state_dict` fails. Its attributes do
                copy["callbacks"].pop(callback.state_key, None)
        return copy
