"""What a run prints: each message once, and no warning that its user cannot act on."""

import logging
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from samestep.system.credentials import hidden_in

MOST_ROWS = 18  # of scores

# Lightning's advice on what the run has settled already.
_NOISE = (
    "It is recommended to use `self.log",
    "The number of training batches",
    "Couldn't infer the batch indices",
    "GPU available but not used",
    "The `srun` command is available",
    "You defined a `validation_step` but have no",
    "Total length of `list` across ranks is zero",
    "Experiment logs directory",
    r"You have overridden `\w+` in `LightningModule` but have passed in",  # our data module has no such hooks
    r".*isinstance\(treespec, LeafSpec\)",
)


class _Handler(logging.Handler):
    label = ""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print  # above any progress bar
        write(self.label + prefix + hidden_in(self.format(record)), file=sys.stderr)


def configure(verbose: bool) -> None:
    """Set up logging. Unless `verbose`, as on all ranks but zero, only errors are shown."""
    root = logging.getLogger()
    if not any(isinstance(handler, _Handler) for handler in root.handlers):
        root.addHandler(_Handler())
    root.setLevel(logging.WARNING if verbose else logging.ERROR)
    logging.getLogger("samestep").setLevel(logging.INFO if verbose else logging.ERROR)
    # Each of Lightning's packages sets its own logger's level when it is imported, but not those below.
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        for part in ("accelerators", "callbacks", "loops", "plugins", "strategies", "trainer", "utilities"):
            logging.getLogger(f"{package}.{part}").setLevel(logging.WARNING)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)


def label_messages(label: str) -> None:
    """Begin every message of this process, and of those that it forks, with `label`."""
    _Handler.label = label


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    shown = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        shown.add_row(*map(cell, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    with console:  # in one piece, as other jobs may be printing too
        console.print(_Handler.label + title, soft_wrap=True)
        console.print(shown)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
    return "" if value is None else str(value)


def by_split(metrics: dict[str, float]) -> tuple[list[str], list[list[str | float | None]]]:
    """Flat metrics as a table: a row per metric and a column per split."""
    splits = list(dict.fromkeys(key.partition("/")[0] for key in metrics))
    names = dict.fromkeys(key.partition("/")[2] for key in metrics)
    rows = [[name, *(metrics.get(f"{split}/{name}") for split in splits)] for name in names]
    return ["metric", *splits], rows


def why_inexact(result: dict[str, Any]) -> str:
    """Why a run may not have the bits of one that was never stopped, or nothing."""
    for resume in result.get("resumes", []):
        if resume["differs"]:
            return f"its resume at step {resume['step']} differed in {resume['differs']}"
        if resume["accepted"]:
            return f"it went on at step {resume['step']} with changes in {', '.join(resume['changed'])}"
    for change in result.get("accepted_changes", []):
        return f"it went on at step {change['step']} with changes in {', '.join(change['changed'])}"
    return ""


def headline(result: dict[str, Any]) -> str:
    if "checkpoint" in result:
        return f"Scores of {result['checkpoint']}"
    best = result.get("best")
    if not best:
        return f"Finished at step {result['step']}. No validation chose a checkpoint, so these are the last weights."
    chosen = f"which had the {'lowest' if best['mode'] == 'min' else 'highest'} {best['metric']}"
    if best["split"] == "test":
        chosen += " (chosen on the TEST split)"
    ended = "Pruned" if result.get("pruned") else "Finished"
    said = f"{ended} at step {result['step']}. These are the weights after step {best['step']}, {chosen}."
    if (parent := result.get("parent")) and best["step"] <= parent["step"] < result["step"]:
        said += " They are the PARENT's, as no validation of the fork was better. Its own are in last.ckpt."
    return said


def show(result: dict[str, Any]) -> None:
    if result["metrics"]:
        columns, rows = by_split(result["metrics"])
        more = [[f"{len(rows) - MOST_ROWS} more in result.json"]] if len(rows) > MOST_ROWS else []
        table(headline(result), columns, [*rows[:MOST_ROWS], *more])
    else:
        print(_Handler.label + headline(result))
    if result.get("replaced"):
        print(f"{len(result['replaced'])} bad training samples were replaced; result.json lists them.")
    if reason := why_inexact(result):
        print(f"This run is inexact: {reason}.")
    print(f"Run folder: {result['folder']}", flush=True)
