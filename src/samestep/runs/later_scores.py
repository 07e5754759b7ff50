"""The scores that eval.py has given a finished run. They lie in its folder, where `samestep-runs` finds them."""

import re
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from samestep.remote import storage
from samestep.runs.folder import RunFolder
from samestep.system import leases
from samestep.system.checksums import short_digest
from samestep.system.files import write_json
from samestep.system.urls import url_of

FILE = ".scores.json"  # hidden, so that a bucket keeps it apart from the files that only training may write


@dataclass
class LaterScores:
    """Of one split."""

    label: str  # what was changed for them, such as "dataset=roads:", or nothing
    is_its_own: bool  # whether the checkpoint, the data and the settings are those of the run's own scores
    split: str
    checkpoint: str  # its name in the run's checkpoints/
    stamp: list[str]  # see `stamp_of`
    targets: list[str]  # the `_target_`s that were built
    code: str  # the digest of their source files
    data: str  # a digest of what the data held
    settings: str  # and one of the weights and the settings
    warning: str = ""
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def by_name(self) -> dict[str, float]:
        """Only the run's own go without the label."""
        labelled = {self.label + name: value for name, value in self.metrics.items()}
        return (self.metrics if self.is_its_own else {}) | labelled


def without_label(name: str) -> str:
    """
    >>> without_label("dataset.root=/data/b:test/mae"), without_label("test/ap50:95")
    ('test/mae', 'test/ap50:95')
    """
    return re.sub(r"^.*:(?=(val|test)/)", "", name)


def stamp_of(folder: Path, checkpoint: str) -> list[str]:
    """It changes with the checkpoint: a digest of how the run has ended, and one of the file if that is at hand."""
    run, path = RunFolder(folder), folder / "checkpoints" / checkpoint
    result = run.read("result.json")
    ending = [run.read("run.json").get("id"), *map(result.get, ("status", "step", "best", "weights_sha256"))]
    if url_of(folder) or not path.exists():
        return [short_digest(ending)]
    try:
        with zipfile.ZipFile(path) as archive:  # it lists its parts' checksums, so none has to be read
            return [short_digest(ending), short_digest([each.CRC for each in archive.infolist()])]
    except (OSError, zipfile.BadZipFile):
        return [short_digest(ending), "unreadable"]


def read(folder: Path) -> list[LaterScores]:
    """Those whose checkpoint has not changed since, the newest last."""
    found = []
    for record in RunFolder(folder).read(FILE).values():
        with suppress(TypeError):  # a damaged one is scored again
            scores = LaterScores(**record)
            if all(
                old == new
                for old, new in zip(scores.stamp, stamp_of(folder, scores.checkpoint), strict=False)
            ):
                found.append(scores)
    return found


def add(folder: Path, scores: LaterScores) -> None:
    """In place of any earlier ones of that label and split."""
    with leases.turn(folder / FILE):
        storage.fetch(folder / FILE)
        records, key = RunFolder(folder).read(FILE), scores.label + scores.split
        records.pop(key, None)
        write_json(folder / FILE, records | {key: asdict(scores)})
        storage.put(folder, FILE)
