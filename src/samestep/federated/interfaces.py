"""What a task needs in order to be federated. `tests/federated/meters.py` is a complete example.

The clients divide a data set's *members* among themselves, such as the meters of a power grid.
"""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from samestep.data.splits import Data
from samestep.task import Outputs


@runtime_checkable
class Divisible(Protocol):
    """A training split. For eval.py to read a client's data again, its reader must also take `only=members`."""

    members: list[str]

    def subset(self, positions: Sequence[int]) -> Data:
        """All three splits, for the members at these positions."""


class Federatable(Protocol):
    """A `Task` whose `evaluate` gives rows that may be added up. The server uses the class, and has no model."""

    private: tuple[str, ...]
    """The names, or prefixes, of the tensors that belong to members. They never leave a client."""
    loss_metric: str
    """The score that is the loss of a whole split."""
    member_name: str = "member"
    """What tables and partition files call a member."""
    agreed_dataset_keys: tuple[str, ...] = ("split",)
    """The `dataset.*` keys that all sites must set alike. With the others, each reads its own file."""

    @staticmethod
    def score_sums(sums: Outputs) -> dict[str, float]:
        """Like `Task.score`, from rows that are sums over many samples."""


def optional(task: object, name: str) -> Any:
    """A task's own value of one of `Federatable`'s optional attributes, or else the default."""
    return getattr(task, name, getattr(Federatable, name))
