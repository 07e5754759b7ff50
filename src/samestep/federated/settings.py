"""The `federation.*` settings. conf/federation/fedavg.yaml explains each."""

from collections.abc import Sequence
from dataclasses import dataclass

from samestep.errors import UserError

PARTITIONS = ("blocks", "random", "graph", "file")


@dataclass(frozen=True)
class Settings:
    rounds: int
    local_epochs: int = 1
    fraction: float = 1.0
    quorum: int | None = None
    reset_optimizer: bool = False
    exchange: bool = True
    mu: float = 0.0
    clients: int | None = None
    partition: str = "blocks"
    partition_file: str | None = None
    files: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for key in ("rounds", "local_epochs", "quorum", "clients"):
            value, optional = getattr(self, key), key in ("quorum", "clients")
            whole = type(value) is int and value > 0
            self._require(key, whole or (optional and value is None), "a whole number from 1")
        for key in ("reset_optimizer", "exchange"):
            self._require(key, type(getattr(self, key)) is bool, "true or false")
        share = type(self.fraction) in (int, float) and 0 < self.fraction <= 1
        self._require("fraction", share, "above 0 and at most 1")
        self._require("mu", type(self.mu) in (int, float) and 0 <= self.mu < float("inf"), "a number from 0")
        self._require("partition", self.partition in PARTITIONS, f"one of {', '.join(PARTITIONS)}")
        if self.files is not None:
            listed = isinstance(self.files, list | tuple) and 0 < len(self.files) == len(set(self.files))
            self._require("files", listed, "a list with another file for each client, such as [a.csv,b.csv]")
            self._require("partition", self.partition == "blocks", "left out beside federation.files")
        if self.partition in ("graph", "file"):
            self._require("partition_file", bool(self.partition_file), f"set for partition={self.partition}")
        else:
            self._require("partition_file", not self.partition_file, "used with partition=graph or file")

    def per_round(self, clients: int) -> int:
        return max(1, round(self.fraction * clients))

    def _require(self, key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"federation.{key}={getattr(self, key)} must be {rule}.")
