"""Which trials are run, and what is said of them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from samestep.errors import RunError, Stopped, UserError
from samestep.system import signals
from samestep.verification.compare import Trial, compare, unrepeatable_metrics
from samestep.verification.probe import Orders
from samestep.verification.whole import differences


@dataclass
class Subject:
    """A config or a script. `start(orders, devices, **changes)` runs it once, and returns its test's metrics."""

    start: Callable[..., dict[str, float]]
    batches: int  # in a short epoch
    count: int  # of its virtual devices
    compiled: bool = False
    has_one_gpu: bool = False  # then two devices are CPU ranks
    not_covered: list[str] = field(default_factory=list)


def short_epochs(accumulate: int, interval: object, every_n_epochs: int | None) -> dict[str, Any]:
    """The Trainer's options for epochs of a few batches, which validate within them if the real ones do."""
    is_within = every_n_epochs is None or not (isinstance(interval, float) and interval == 1)
    return {
        "limit_train_batches": max(3, 2 * accumulate),
        "val_check_interval": 0.67 if is_within else 1.0,
        "check_val_every_n_epoch": min(every_n_epochs or 1, 2),
    }


def run_trials(subject: Subject) -> None:
    with TemporaryDirectory() as scratch:
        findings, not_covered = _findings(subject, Path(scratch))
        effects = _effects_of_the_count(subject, Path(scratch), not_covered) if subject.count > 1 else None
    for name, finding in findings.items():
        print(f"{name}: {finding or 'the same.'}")
    if effects is not None:
        verdict = "they differ, as under DDP." if effects else "the same, up to rounding."
        title = f"The first step on {subject.count} virtual devices and on one: {verdict}"
        print("\n  ".join([title, *(f"- {each}" for each in effects)]))
    print("\n  ".join(["Not covered:", *(f"- {each}" for each in not_covered)]), flush=True)
    if any(findings.values()):
        raise RunError("The promise does not hold for this code.")
    but = f" But {subject.count} virtual devices do not compute what one would: see above." if effects else ""
    print(f"The promise holds for all that was run.{but}")


def _effects_of_the_count(subject: Subject, scratch: Path, not_covered: list[str]) -> list[str] | None:
    print("Running the first step in turns, and on one device ...", flush=True)
    found = []
    for how in ("in turns", "whole"):
        orders = Orders(scratch / how, first_step=how, virtual_devices=subject.count)
        reason = "each device has data of its own"
        try:
            subject.start(orders, 1)
        except Stopped:
            signals.raise_if_requested()  # the user's signal, not the probe's
        except RunError as error:
            reason = f"that fails: {str(error).splitlines()[-1]}"
        if not orders.file(0).exists():
            not_covered.append(f"{subject.count} virtual devices against one, as {reason}")
            return None
        found.append(json.loads(orders.file(0).read_text()))
    return differences(*found)


def _findings(subject: Subject, scratch: Path) -> tuple[dict[str, str], list[str]]:
    def trial(
        name: str, orders: Orders, stops: Any = (), devices: Sequence[int] = (1,), **changes: Any
    ) -> Trial:
        """Its starts take the counts in `devices` by turns."""
        print(f"Running short epochs {name} ...", flush=True)
        orders, counts = replace(orders, folder=scratch / name), cycle(devices)
        files = [orders.file(rank) for rank in range(max(devices))]
        for number, stop in enumerate(stops):
            try:
                subject.start(replace(orders, stop=stop), next(counts), **changes)
            except Stopped:
                if len(Trial.read(files, {}).of_kind("stop")) <= number:  # the user's signal, not the probe's
                    raise
            else:
                break  # it has gone another way, and has missed this stop
        return Trial.read(files, subject.start(orders, next(counts), **changes))

    orders = Orders(scratch, compiled=subject.compiled, virtual_devices=subject.count)
    reference = trial("without a stop", orders)
    if len(reference.of_kind("weights")) < 2:
        raise UserError("Verifying needs a model that trains for at least 2 batches.")
    epochs = reference.of_kind("phase")[-1]["epoch"] + 1
    orders, stops = replace(orders, epochs=epochs), _stops(reference, epochs)
    not_covered = [f"more than {subject.batches} batches of an epoch, and 2 of a validation"]
    not_covered.append(f"whatever begins only after step {reference.of_kind('end')[-1]['steps']}")
    if reference.of_kind("cut"):
        not_covered.append(f"epochs after the first {epochs}")
    if not any(phase == "validation" for _, phase in stops):
        not_covered.append("a stop in validation, as there was none")

    name, stopped, timings = f"Stopped and resumed {len(stops)} times", None, set[str]()
    try:
        findings = {name: compare(reference, stopped := trial("with stops", orders, stops), "stops")}
    except RunError as error:
        findings = {name: f"it cannot go on.\n{error}"}
    if findings[name]:
        if timings := unrepeatable_metrics(reference, again := trial("once more", orders)):
            not_covered.append(f"{', '.join(sorted(timings))}, which no two runs log alike")
        if finding := compare(reference.forget(timings), again.forget(timings), "nothing"):
            not_covered.append("stops and device counts, until that is mended")
            return {"Run twice without a stop": finding}, not_covered
        if stopped:
            findings[name] = compare(reference, stopped.forget(timings), "stops")

    # One virtual device would leave a second real one idle.
    orders, on_cpu = replace(orders, virtual_devices=max(2, subject.count)), subject.has_one_gpu
    if on_cpu:
        not_covered.append("two GPUs. One and two CPU ranks were compared instead")
    name = "On two devices"
    try:
        on_one = trial("on one device", orders, on_cpu=on_cpu) if on_cpu or subject.count == 1 else reference
        on_two = trial("on two devices", orders, devices=[2], on_cpu=on_cpu)
        findings[name] = compare(on_one.forget(timings), on_two.forget(timings), "devices")
        if not findings[name]:
            name, moves = "Moved from two devices to one and back", [(0, "training"), (1, "training")]
            moved = trial("with moves", orders, moves[: orders.epochs], devices=[2, 1], on_cpu=on_cpu)
            findings[name] = compare(on_one, moved.forget(timings), "moves")
    except RunError as error:
        findings[name] = f"it fails.\n{error}"
    not_covered.append("other machines and library versions, and an order that follows PYTHONHASHSEED")
    return findings, not_covered + subject.not_covered


def _stops(reference: Trial, epochs: int) -> list[tuple[int, str]]:
    """Each phase of the first and the last epoch, one in the middle, and one after each change of structure."""
    reached = list(dict.fromkeys((event["epoch"], event["name"]) for event in reference.of_kind("phase")))
    changed = list(dict.fromkeys(event["epoch"] for event in reference.of_kind("change")))[:3]
    validations = [each for each in reached if each[1] == "validation"]
    chosen = {
        *validations[:1],
        *validations[-1:],
        *((epoch, "training") for epoch in (epochs // 2, *changed)),
    }
    return [each for each in reached if each in chosen or each[0] in (0, epochs - 1)]
