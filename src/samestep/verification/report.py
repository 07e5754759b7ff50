"""The report of one step: a line that says which, and then a `StepProbe`'s events. It needs no torch."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import UserError
from samestep.reporting import console
from samestep.system.urls import shown
from samestep.verification.compare import Event, Trial, differing_events, origin

NAME = "layers.jsonl"
MOST_DEVICES = 8  # in a table

_LARGEST, _INFINITE, _NANS = 1, 2, 3  # within a value's summary, which begins with its checksum


@dataclass
class Report:
    about: dict[str, Any]  # its `step`, and how that was reached
    events: list[Event]

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            about, *events = map(json.loads, path.read_bytes().splitlines())
            is_whole = about["kind"] == "report" and len(events) == about["events"]
        except OSError as error:
            raise UserError(f"Cannot read the report {shown(path)}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise UserError(
                f"{shown(path)} is not a whole report. replay.py train=true writes one, as {NAME}."
            )
        return cls(about, events)

    def write(self, path: Path) -> None:
        about = {"kind": "report", "events": len(self.events)} | self.about
        path.write_text("".join(json.dumps(line) + "\n" for line in (about, *self.events)))

    @property
    def start(self) -> dict[str, list[float]]:
        """The weights with which the step began."""
        return next((event["values"] for event in self.events if event["kind"] == "start of the step"), {})

    def difference(self, other: "Report") -> str:
        """The first value in which any bit differs, and where that arises. Or nothing."""
        ours, theirs = Trial([self.events], {}), Trial([other.events], {})
        if [event["key"] for event in ours.of_kind("data")] != [
            event["key"] for event in theirs.of_kind("data")
        ]:
            return f"They differ in how step {self.about['step']} is cut into batches and virtual devices."
        if not (first := next(iter(differing_events(ours, theirs)), None)):
            return ""
        where = f"They differ first at {first['place']}, in {_what(first, first['differs'])}."
        return f"{where} {origin(first, ours)}".strip()

    def not_finite(self) -> str:
        """Names the first value that is not finite. It may be a mask, so the first NaN is named too."""
        step, broken_at = self.about["step"], self.about["weights_not_finite_after"]
        if broken_at is not None and broken_at < step:
            return (
                f"The weights are not finite since the update of step {broken_at}. To find the layer, run this "
                f"again with step={broken_at}."
            )
        if not (found := list(self._not_finite())):
            return f"All values of step {step} are finite."
        first, first_nan = found[0], next((each for each in found if each[0]["values"][each[1]][_NANS]), None)
        lines = [f"The first value that is not finite is in {_found(*first)}"]
        if first_nan and first_nan is not first:
            lines.append(f"The first NaN is in {_found(*first_nan)}")
        return "\n".join(lines)

    def _not_finite(self) -> Iterator[tuple[Event, str]]:
        start = self.start
        for event in self.events:
            for name, summary in event.get("values", {}).items():
                if (summary[_INFINITE] or summary[_NANS]) and summary != start.get(name):
                    yield event, name

    def show(self) -> None:
        """A table of the layers, and one of the parameters."""
        layers: dict[str, dict[object, list[list[float]]]] = {}
        parameters: dict[str, dict[object, list[list[float]]]] = {}
        for event in self.events:
            kind, device = event["kind"], event.get("device")
            for name, summary in event.get("values", {}).items():
                if kind in ("layer", "output gradient"):
                    row = layers.setdefault(event["name"].partition(" on device")[0], {})
                    row.setdefault((kind, device), []).append(summary)
                elif kind in ("own gradient", "gradient", "update"):
                    row = parameters.setdefault(name.partition(" of ")[2], {})
                    row.setdefault((kind, device), []).append(summary)
        devices = sorted({event["device"] for event in self.events if "device" in event})
        more = f" {NAME} also has the other devices." if devices[MOST_DEVICES:] else ""
        devices, title = (
            devices[:MOST_DEVICES],
            f"step {self.about['step']}, by their largest magnitude.{more}",
        )
        columns = [f"device {device}" for device in devices]
        console.table(
            f"Each layer's output and its gradient in {title}",
            ["layer", "", *columns],
            (
                [label, what, *(_cell(row.get((kind, device))) for device in devices)]
                for name, row in layers.items()
                for label, what, kind in ((name, "output", "layer"), ("", "gradient", "output gradient"))
            ),
        )
        keys = [*(("own gradient", device) for device in devices), ("gradient", None), ("update", None)]
        console.table(
            f"Each parameter's gradients and its update in {title}",
            ["parameter", *columns, "sum", "update"],
            ([name, *(_cell(row.get(key)) for key in keys)] for name, row in parameters.items()),
        )


def _cell(summaries: list[list[float]] | None) -> str:
    """Of all calls of a layer."""
    if not summaries:
        return ""
    if any(each[_NANS] for each in summaries):
        return "NaN"
    return (
        "inf"
        if any(each[_INFINITE] for each in summaries)
        else f"{max(each[_LARGEST] for each in summaries):.3g}"
    )


def _found(event: Event, name: str) -> str:
    match event["kind"]:
        case "output gradient" | "own gradient":
            cause = f" It arises in the backward pass of {event['through']}."
        case "weights" | "update":
            cause = " It arises in the optimiser's update."
        case _:
            cause = ""
    return f"{_what(event, name)}, at {event['place']}.{cause}"


def _what(event: Event, name: str) -> str:
    """In words, the value of this name within an event."""
    match event["kind"]:
        case "start of the step":
            return f"{name} at the step's start"
        case "input":
            return f"the input of {event['name']}"
        case "layer":
            return f"the output of {event['name']}"
        case "output gradient":
            return f"the gradient of the output of {event['name']}"
        case "data" | "own loss" | "own gradient":
            return f"{name} on device {event['device']}"
        case "hook":
            return f"{name} after {event['name']}"
        case "weights":
            return f"{name} {event['name'] or 'after the update'}"
    return name
