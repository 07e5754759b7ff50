"""The files of a sweep's own, beside its jobs' folders."""

from pathlib import Path

from samestep.errors import UserError
from samestep.remote import storage
from samestep.reporting.summary import Row, records_of, retire_records, summarize
from samestep.runs.folder import RunFolder
from samestep.runs.outputs import Output
from samestep.system.files import write_json
from samestep.system.urls import url_of

_UPLOADED = ".jobs.json"  # the jobs' records, for a bucket
_UNFINISHED = ".unfinished"


def require_free(folder: Path) -> None:
    """Before the first job."""
    _summary_in(folder).require_free("seeds.csv", "folds.csv", "summary.png")
    for name in ("multirun.yaml", "optimization_results.yaml"):  # Hydra writes these itself, at each start
        if (folder / name).exists() and not (folder / ".jobs").is_dir():
            raise UserError(
                f"{folder / name} is not from a sweep of samestep's. Name another hydra.sweep.dir."
            )
    (folder / ".jobs").mkdir(exist_ok=True)


def begin(folder: Path) -> None:
    retire_records(folder)
    (folder / _UNFINISHED).touch()
    storage.put(folder, _UNFINISHED)


def is_unfinished(folder: Path) -> bool:
    """Whether its last start is under way or was stopped."""
    storage.fetch(folder / _UNFINISHED)
    return (folder / _UNFINISHED).exists()


def write_summary(folder: Path, is_complete: bool = False) -> list[Row]:
    with _summary_in(folder).replaced() as new:
        rows = summarize(folder, new, is_complete)
    if url_of(folder):
        write_json(folder / _UPLOADED, records_of(folder, "earlier") | records_of(folder))
        storage.put(folder, _UPLOADED)
    if is_complete:
        (folder / _UNFINISHED).unlink(missing_ok=True)
        storage.remove(folder, _UNFINISHED)
    return rows


def all_records(folder: Path) -> dict[int, Row]:
    """By job. Another machine may have run the sweep."""
    storage.fetch(folder / _UPLOADED)
    uploaded = {int(job): record for job, record in RunFolder(folder).read(_UPLOADED).items()}
    return dict(sorted((records_of(folder, "earlier") | records_of(folder) | uploaded).items()))


def _summary_in(folder: Path) -> Output:
    return Output(folder / "summary.csv", "hydra.sweep.dir")
