"""The attributes that each virtual device has of its own, in a checkpoint: see `strategy/own_attributes.py`."""

from contextlib import suppress
from typing import Any

from samestep.resume.values import Decoder, NotPlain, encode
from samestep.strategy.model_state import MISSING
from samestep.strategy.parts import Parts

Saved = dict[int, list[list[Any]]]  # by device: each attribute's owner, its name, and its value if it has one


def _parts(trainer: Any) -> Parts:
    own_buffers = not trainer.strategy.between.broadcasts_buffers
    return Parts(trainer.lightning_module, parameters=False, own_buffers=own_buffers)


def captured(trainer: Any) -> Saved:
    """Those of this rank's devices."""
    between, saved = trainer.strategy.between, Saved()
    if not between.attributes.keys:
        return saved
    parts = _parts(trainer)
    for device, own in between.attributes.by_device(between.groups.devices.own, parts).items():
        saved[device] = []
        for key, value in own.items():
            with suppress(NotPlain):  # then it has what `attributes.py` has kept
                saved[device].append([*key] if value is MISSING else [*key, encode(value)])
    return saved


def restore(trainer: Any, by_rank: list[Saved], has_its_first: bool) -> None:
    """`has_its_first` says that the model already has the values of the rank's first device."""
    between, saved = (
        trainer.strategy.between,
        {device: own for part in by_rank for device, own in part.items()},
    )
    if not saved:
        return
    devices, decoder = between.groups.devices, Decoder(trainer.strategy.root_device)
    by_turn = {
        turn: {
            (path, name): decoder.decode(value[0]) if value else MISSING
            for path, name, *value in saved[
                devices.shown_as(turn) % len(saved)
            ]  # a fork may have more devices
        }
        for turn in devices.turns
    }
    between.attributes.restore(by_turn, _parts(trainer), has_its_first)
