"""The files of a sweep's own, beside its jobs' folders."""

from pathlib import Path

from samestep.errors import UserError
from samestep.reporting.summary import Row, summarize
from samestep.runs.outputs import Output


def require_free(folder: Path) -> None:
    """Before the first job."""
    _summary_in(folder).require_free("seeds.csv", "folds.csv", "summary.png")
    for name in ("multirun.yaml", "optimization_results.yaml"):  # Hydra writes these itself, at each start
        if (folder / name).exists() and not (folder / ".jobs").is_dir():
            raise UserError(
                f"{folder / name} is not from a sweep of samestep's. Name another hydra.sweep.dir."
            )
    (folder / ".jobs").mkdir(exist_ok=True)


def write_summary(folder: Path, is_complete: bool = False) -> list[Row]:
    with _summary_in(folder).replaced() as new:
        return summarize(folder, new, is_complete)


def _summary_in(folder: Path) -> Output:
    return Output(folder / "summary.csv", "hydra.sweep.dir")
