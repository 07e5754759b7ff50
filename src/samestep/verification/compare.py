"""Finds the first difference between two trials, and says where it comes from and what mends it."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from samestep.state.differences import OWN_STATE, differing, suspects

Event = dict[str, Any]  # a line of `Probe`'s
Change = Literal["nothing", "stops", "devices", "moves"]  # how the second trial differs from the first

_RESULTS = ("data", "hook", "gradient", "loss", "weights", "metrics")
# These only explain a result. `StepProbe` notes them all, and a trial only "input" and "layer".
_ON_THE_WAY = ("start of the step", "input", "layer", "own loss", "output gradient", "own gradient")
_GLOBAL = "Draw from the global generators of torch, NumPy or Python, which a run seeds"


@dataclass
class Trial:
    ranks: list[list[Event]]
    metrics: dict[str, float] = field(default_factory=dict)  # those of the test

    @classmethod
    def read(cls, files: list[Path], metrics: dict[str, float]) -> "Trial":
        lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
        return cls([list(map(json.loads, own)) for own in lines], metrics)

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.ranks[0] if event["kind"] == kind]

    def forget(self, metrics: set[str]) -> "Trial":
        for event in self.of_kind("metrics"):
            event["values"] = {name: each for name, each in event["values"].items() if name not in metrics}
        return self

    def state_at(self, key: str) -> dict[str, int]:
        """All state at the last event that has this key. An event holds only what has changed."""
        state: dict[str, int] = {}
        found: dict[str, int] = {}
        for event in self.of_kind("state"):
            state |= event["values"]
            found = dict(state) if event["key"] == key else found
        return found


def differing_events(reference: Trial, other: Trial) -> list[Event]:
    """Those of `other`, in the order of events, up to each rank's first result that differs."""
    expected = {event["key"]: event for event in reference.ranks[0] if "key" in event}
    found = []
    order = {key: number for number, key in enumerate(expected)}
    for rank, events in enumerate(other.ranks):
        for number, event in enumerate(events):
            is_own = rank == 0 or event["kind"] in ("data", "input", "layer", "weights", "gradient")
            if not (event["kind"] in (*_RESULTS, *_ON_THE_WAY) and is_own and event["key"] in expected):
                continue
            if name := next(differing(expected[event["key"]]["values"], event["values"]), None):
                found.append((order[event["key"]], event | {"differs": name, "before": events[:number]}))
                if event["kind"] in _RESULTS:
                    break
    return [event for _, event in sorted(found, key=lambda each: each[0])]


def compare(reference: Trial, other: Trial, change: Change) -> str:
    """The first difference with its cause, or nothing."""
    differences = differing_events(reference, other)
    result = next((event for event in differences if event["kind"] in _RESULTS), None)
    if result is None:
        return _compare_ends(reference, other)
    first = next(event for event in differences if event["place"] == result["place"] or event is result)
    lines = [f"differs first at {result['place']}, in {result['differs']}.", origin(first, reference)]
    lines += _causes(reference, other, first, change)
    return "\n  ".join(filter(None, lines))


def unrepeatable_metrics(one: Trial, other: Trial) -> set[str]:
    """Those that two like trials log with different values, and whose names say that they measure the machine."""
    pairs = zip(one.of_kind("metrics"), other.of_kind("metrics"), strict=False)
    names = {name for ours, theirs in pairs for name in differing(ours["values"], theirs["values"])}
    return {
        name
        for name in names
        if re.search(
            r"(^|[^a-z])(time|secs?|seconds|ms|speed|throughput|duration|per|mem|memory)($|[^a-z])",
            name.lower(),
        )
    }


def _compare_ends(reference: Trial, other: Trial) -> str:
    phases = [
        {event["key"] for event in trial.of_kind("phase") if event["name"] == "end"}
        for trial in (reference, other)
    ]
    if phases[0] != phases[1]:
        return f"its epochs end elsewhere, first at {min(phases[0] ^ phases[1]).partition('|')[0]}.\n  {OWN_STATE}"
    for ours, theirs in zip(other.of_kind("final")[-1:], reference.of_kind("final"), strict=False):
        if names := list(differing(theirs["values"], ours["values"])):
            return f"training agrees, but on_train_end changes {names[0]} in another way.\n  {OWN_STATE}"
    for name, value in reference.metrics.items():
        if next(differing({name: [value]}, {name: [other.metrics.get(name, math.inf)]}), None):
            return (
                f"training agrees, but {name} is {other.metrics.get(name)}, not {value}.\n  The test draws from a "
                "generator of its own, or from state that a checkpoint lacks."
            )
    return ""


def origin(first: Event, reference: Trial) -> str:
    """Where the difference arises, if this is the first event that differs."""
    name = first["name"].partition(" on device")[0]
    match first["kind"]:
        case "data":
            culprit = "".join(event["loading"] for event in reference.of_kind("end"))
            return f"{culprit} gives something else each time that it runs." if culprit else ""
        case "layer":
            return f"It arises in {name}, whose input is the same."
        case "input":
            return f"It arises in the code that prepares the input of {name}."
        case "output gradient" | "own gradient":
            return f"It arises in the backward pass of {first['through']}."
        case "own loss":
            return (
                "The layers' outputs are the same, so it arises in the code that computes the loss from them."
            )
        case "hook":
            return f"It arises in {name}."
        case "weights":
            return "The gradients are the same, so it arises in the optimiser, the schedule or a hook."
        case "metrics":
            return "It arises where that metric is computed."
    return ""


def _causes(reference: Trial, other: Trial, first: Event, change: Change) -> list[str]:
    if first["kind"] == "data" and any(event["loading"] for event in reference.of_kind("end")):
        return [f"{_GLOBAL} for each sample. In load_batch, use rows.uniform."]
    if change == "moves":
        return [
            f"{', '.join(_suspects(reference, other, first, change)) or 'Some state'} holds what one rank has "
            "gathered, and a move loses the other ranks' parts. Gather in a torchmetrics object, which keeps all."
        ]
    paths = _suspects(reference, other, first, change)
    named = (
        [f"{', '.join(paths)} {'is' if len(paths) == 1 else 'are'} not the same by then."] if paths else []
    )
    if change == "stops":
        return [
            *named,
            f"State like that is lost at a stop. {OWN_STATE} A data set may not change as it loads.",
        ]
    if change == "devices":
        return [
            *named,
            f"{_GLOBAL} for each virtual device. "
            "Hooks, lists and dicts are each process's, so keep in an attribute what a step reads.",
        ]
    return [*named, f"{_GLOBAL}, and not from the clock or an unseeded one."]


def _suspects(reference: Trial, other: Trial, first: Event, change: Change) -> list[str]:
    """What differed at the last batch's start. Those within the layer or callback at fault come first."""
    states = [event for event in first["before"] if event["kind"] == "state"]
    if not states:
        return []
    ours, theirs = (trial.state_at(states[-1]["key"]) for trial in (other, reference))
    paths = suspects(theirs, ours)
    owner = (
        first["name"].partition(" ")[0].removesuffix(".")
        if first["kind"] == "layer"
        else first["name"].partition(".")[0]
    )
    return sorted(paths, key=lambda path: not (owner and path.startswith(owner)))[:3]
