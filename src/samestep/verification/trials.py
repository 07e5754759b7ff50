"""Which trials are run, and what is said of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from samestep.errors import RunError, Stopped, UserError
from samestep.verification.compare import Trial, compare, unrepeatable_metrics
from samestep.verification.probe import Orders

EPOCHS_UP_TO_ROUNDING = 12  # beyond which training could make too much of it


@dataclass
class Subject:
    """A config or a script. `start(orders, devices, **changes)` runs it once, and returns its test's metrics."""

    start: Callable[..., dict[str, float]]
    batches: int  # in a short epoch
    fixed: bool  # whether it names its virtual devices
    compiled: bool = False
    on_gpu: bool = False
    # What must change to run it on two devices: `on_cpu` and `precision`. None if it cannot be.
    for_two: dict[str, Any] | None = None
    not_covered: list[str] = field(default_factory=list)


def short_epochs(accumulate: int, interval: Any, every_n_epochs: int | None) -> dict[str, Any]:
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
    for name, finding in findings.items():
        print(f"{name}: {finding or 'the same.'}")
    print("\n  ".join(["Not covered:", *(f"- {each}" for each in not_covered)]), flush=True)
    if any(findings.values()):
        raise RunError("The promise does not hold for this code.")
    print("The promise holds for all that was run.")


def _findings(subject: Subject, scratch: Path) -> tuple[dict[str, str], list[str]]:
    def trial(name: str, orders: Orders, stops: Any = (), devices: Any = (1,), **changes: Any) -> Trial:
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

    orders = Orders(scratch, compiled=subject.compiled)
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
        if finding := compare(
            reference.forget(timings), again.forget(timings), "nothing", on_gpu=subject.on_gpu
        ):
            not_covered.append("stops and device counts, until that is mended")
            return {"Run twice without a stop": finding}, not_covered
        if stopped:
            findings[name] = compare(reference, stopped.forget(timings), "stops")

    if (changes := subject.for_two) is not None:
        if not subject.fixed:
            orders = replace(orders, exact=False, epochs=min(epochs, EPOCHS_UP_TO_ROUNDING))
            not_covered.append(
                f"two devices bit for bit. Without virtual_devices=N, {orders.epochs} epochs were compared up to "
                f"rounding, at precision {changes.get('precision', 32)}"
            )
        if changes.get("on_cpu"):
            not_covered.append("two GPUs. One and two CPU ranks were compared instead")
        name = "On two devices"
        try:
            on_one = trial("on one device", orders, **changes) if changes or not subject.fixed else reference
            on_two = trial("on two devices", orders, devices=[2], **changes)
            if on_one is not reference:
                on_one.ranks[0] += [event | {"causes": []} for event in reference.of_kind("end")]
            findings[name] = compare(
                on_one.forget(timings), on_two.forget(timings), "devices", exact=subject.fixed
            )
            if not findings[name]:
                name, moves = "Moved from two devices to one and back", [(0, "training"), (1, "training")]
                moved = trial("with moves", orders, moves[: orders.epochs], devices=[2, 1], **changes)
                findings[name] = compare(on_one, moved.forget(timings), "moves", exact=subject.fixed)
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
