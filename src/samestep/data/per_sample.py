"""What a task's `evaluate` gives: by name, a tensor with a row for each sample, or a list with an entry for each."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from samestep.errors import UserError
from samestep.system.devices.rows import Rows

Outputs = dict[str, Any]


class NotPerSample(UserError):
    """`evaluate` has given something else."""


def checked(outputs: object, batch: object, rows: Rows, task: str) -> Outputs:
    """A copy on the CPU, since a batch from a loader worker keeps a file open for as long as it lives."""
    if not isinstance(outputs, Mapping):
        raise NotPerSample(
            f"{task}.evaluate() returned a {type(outputs).__name__}. Return a dict, such as {{'loss': losses}}."
        )
    counts = {len(rows)} | (_lengths_in(batch) if rows.may_shrink else set())  # collate may leave samples out
    copies = {}
    for name, values in outputs.items():
        gave = f"{task}.evaluate() gave {name!r}"
        copies[name] = copy = _copied(values, gave)
        is_a_list, shape = isinstance(copy, list), list(getattr(copy, "shape", ()))
        if not (is_a_list or shape) or len(copy) not in counts or len(copy) > len(rows):
            what = f"the shape {shape}" if isinstance(copy, Tensor) else f"a {type(values).__name__}"
            raise NotPerSample(
                f"{gave} {f'{len(copy)} entries' if is_a_list else what} for {len(rows)} samples. Give a tensor with "
                "one row per sample, or a list with one entry per sample, and leave the averaging to score()."
            )
        counts = {len(copy)}
    return copies


def _lengths_in(batch: object) -> set[int]:
    lengths: set[int] = set()

    def note(part: Any) -> None:
        lengths.update(part.shape[:1] if isinstance(part, Tensor) else [len(part)])
        if not isinstance(part, Tensor):
            lengths.update(*map(_lengths_in, part))

    apply_to_collection(batch, (Tensor, list, tuple), note, allow_frozen=True)
    return lengths


def _copied(value: Any, gave: str) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _copied(each, gave) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(each, gave) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise NotPerSample(
        f"{gave} a {type(value).__name__}. Use tensors, numbers, text, and lists or dicts of those."
    )


def count_of(outputs: Outputs) -> int:
    return len(next(iter(outputs.values()), ()))


def joined(parts: list[Outputs], task: str) -> Outputs:
    """One after the other. Tensors whose width varies become a list of their rows, as no filling suits every task."""
    parts = [part for part in parts if part] or [{}]
    if names := {name for part in parts for name in part.keys() ^ parts[0].keys()}:
        raise NotPerSample(f"{task}.evaluate() gave {min(names)!r} for only some batches. Give it for all.")
    whole: Outputs = {}
    for name in parts[0]:
        values = [part[name] for part in parts]
        widths = {each.shape[1:] if isinstance(each, Tensor) else None for each in values}
        if len({len(each) for each in widths if each is not None}) > 1:
            raise NotPerSample(
                f"{task}.evaluate() gave {name!r} more axes for one batch than for another. Look for a squeeze()."
            )
        is_even = len(widths) == 1 and None not in widths
        whole[name] = torch.cat(values) if is_even else [entry for each in values for entry in each]
    return whole


def means(outputs: Outputs) -> dict[str, float]:
    """Of all the numbers under each name. Text and dicts have none."""
    found = {}
    for name, values in outputs.items():
        if isinstance(values, list) and all(isinstance(each, Tensor | Real) for each in values):
            values = torch.cat(
                [torch.as_tensor(each, dtype=torch.float64).flatten() for each in values or [[]]]
            )
        if isinstance(values, Tensor):
            found[name] = values.double().mean().item()
    return found
