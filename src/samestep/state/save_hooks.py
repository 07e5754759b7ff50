"""Undoes what `on_save_checkpoint` does to the fit, so that the result does not depend on when a run saves.

Such a hook may put other weights into the model, as a schedule-free optimiser's `eval()` does. The checkpoint's
`state_dict` keeps those.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from samestep.resume.state import Checkpoint
from samestep.resume.store import plain
from samestep.resume.values import copied
from samestep.state import foreign_objects
from samestep.state.optimizers import with_wrapped
from samestep.strategy import internals
from samestep.strategy.contents import Contents
from samestep.strategy.model_state import ModelState
from samestep.strategy.parts import TORCHS_OWN, Parts
from samestep.system import dtensors
from samestep.system.lightnings import acting_callbacks, has_hook


def without_trace(trainer: Any, dump: Callable[[], Checkpoint]) -> Checkpoint:
    """What `dump` gives. The model, the optimisers and the callbacks are then as they were before it."""
    model = trainer.lightning_module
    hooked = [each for each in (model, *acting_callbacks(trainer)) if has_hook(each, "on_save_checkpoint")]
    if not hooked:
        return dump()
    parts = Parts(model, trainer.optimizers)
    parts.add_others(with_wrapped(trainer.optimizers), [each for each in hooked if each is not model])
    is_sharded = any(map(dtensors.is_sharded, parts.tensors.values()))
    with _undone(model, parts) as start:
        checkpoint = dump()
        written = start.changes().written
        has_written = any(not torch.equal(now, start.old_values(path)) for path, now in written.items())
        if any(trainer.ranks.all_gather(has_written)) if is_sharded else has_written:
            checkpoint |= copied({key: each for key, each in checkpoint.items() if key != "optimizer_states"})
    for optimizer, saved in zip(trainer.optimizers, checkpoint.get("optimizer_states", ()), strict=False):
        own = foreign_objects.as_data(plain(trainer.strategy.optimizer_state(optimizer)))
        if isinstance(saved, dict) and own.keys() <= saved.keys():  # or the hook has a format of its own
            saved.update(own)
    return checkpoint


@contextmanager
def _undone(model: nn.Module, parts: Parts) -> Iterator[ModelState]:
    """A tensor is copied only when the block writes to it, wherever torch can do that."""
    parts.tensors = {path: dtensors.local(each) for path, each in parts.tensors.items()}
    copied_at_once = {
        path
        for path, each in parts.tensors.items()
        if not (internals.can_copy_on_write(each) or parts.is_table(path))
    }
    of_torch = {  # each layer's hooks and layers
        f"{path}: {name}": each
        for path, layer in model.named_modules()
        for name, each in vars(layer).items()
        if name in TORCHS_OWN and type(each) in (dict, OrderedDict)
    }
    start, contents = ModelState(parts, copied_at_once), Contents(parts.containers | of_torch, set())
    gradients = {each: each.grad for each in model.parameters()}
    try:
        yield start
    finally:
        start.take()
        start.close()
        contents.put(contents.at_start)
        for parameter, gradient in gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient
