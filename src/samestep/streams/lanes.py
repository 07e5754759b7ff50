"""A lane: the part of a stream that one virtual device reads."""

from dataclasses import dataclass, field
from typing import Any

LAP = 2**20  # a source's turn is the epoch, plus this for each time that it has started again within it


@dataclass(frozen=True)
class Lane:
    number: int = 0
    sizes: tuple[int, ...] = (1,)  # of every lane's batches
    seed: int = 0
    turn: int = 0  # the number of this pass over the stream
    max_bad_share: float | None = None  # of its records, that it may skip. With None it skips none
    splits: bool = True  # whether an `IterableDataset` gives each lane its own samples
    as_earlier: bool = False  # see `TrainingState.streams_as_earlier`

    @property
    def size(self) -> int:
        return self.sizes[self.number]

    @property
    def epoch(self) -> int:
        return self.turn % LAP


@dataclass
class Read:
    """The samples of one batch of a lane. A lane that is opened at `cursor` gives them again, and all that follows."""

    cursor: dict[str, Any]
    samples: list[Any]
    checksum: int | None = None  # to notice that it does not
    origins: list[tuple[str, int]] = field(default_factory=list)  # each sample's file, and byte or row
    skipped: list[tuple[str, str]] = field(default_factory=list)  # where a bad record is, and its problem
    fatal: tuple[str, str] | None = None  # the same, for one that ends the lane
    note: str = ""  # for the user
    changes: dict[str, Any] | None = (
        None  # of the data set, if the pass ends here. The next goes on from them
    )
    rows: int | None = None  # if they are not as many as `samples`
    of_all: int | None = None  # where each rank reads for all lanes: a checksum, the same on each


def is_live(dataset: Any) -> bool:
    """Whether its samples cannot be read a second time."""
    return bool(getattr(dataset, "is_live", False))
