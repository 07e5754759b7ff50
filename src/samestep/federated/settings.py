"""The `federation.*` settings. Their values are in conf/federation/."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from samestep.config.fields import setting
from samestep.errors import UserError, install_extra
from samestep.system.types import Count, Index, NonNegative, OptionalPath, Positive, Rule, is_number

Fraction = Annotated[float, Rule("above 0 and at most 1", lambda v: is_number(v) and 0 < v <= 1)]


@dataclass(frozen=True, kw_only=True)
class FlowerSettings:
    """`federation.flower.*`, for clients on other machines, which are called sites."""

    address: str | None = setting(identity="never", default=None)
    """The server's HOST:PORT. Null runs all clients on this machine."""
    site: Index | None = setting(identity="never", default=None)
    """This site's number. Null on the server."""
    insecure: bool = setting(identity="never", default=False)
    """Whether to do without TLS and keys. The address must then be on loopback, as the end of an SSH tunnel is."""
    ca_certificate: OptionalPath = setting(identity="never", default=None)
    """The PEM file of the authority that has signed the server's certificate."""
    certificate: OptionalPath = setting(identity="never", default=None)
    """On the server: its certificate, as a PEM file."""
    key: OptionalPath = setting(identity="never", default=None)
    """On the server: that certificate's private key."""
    site_keys: list[str] | None = setting(identity="never", default=None)
    """On the server: each site's public key, in the sites' order. No other is let in."""
    site_key: OptionalPath = setting(identity="never", default=None)
    """On a site: its private key."""
    timeout: Positive = setting(identity="never", default=3600)
    """Seconds for which the server waits for a site's answer."""

    def __post_init__(self) -> None:
        if self.address is None and self.site is None:
            return
        if not find_spec("flwr"):
            raise UserError(f"federation.flower needs Flower: {install_extra('flower')}")
        parts = re.fullmatch(r"\w[\w.-]*:(\d{1,5})", str(self.address))
        if not parts or not 0 < int(parts[1]) < 65536:
            raise UserError(f"federation.flower.address={self.address} must be the server's HOST:PORT.")
        if self.insecure:
            if not re.fullmatch(r"localhost|127(\.\d+){3}", str(self.address).partition(":")[0]):
                raise UserError(
                    f"With federation.flower.insecure=true, anybody who reaches {self.address} could join, or send the "
                    "sites code to run. Use TLS and keys, or an SSH tunnel to 127.0.0.1."
                )
            return
        files = {"ca_certificate": self.ca_certificate}
        if self.site is None:
            files |= {"certificate": self.certificate, "key": self.key}
        for key, path in files.items():
            if not (path and path.is_file()):
                raise UserError(
                    f"TLS needs a PEM file in federation.flower.{key}, which is {path}. "
                    "On loopback, federation.flower.insecure=true does without."
                )
        key, keys = ("site_keys", self.site_keys) if self.site is None else ("site_key", [self.site_key])
        for file in keys or [None]:
            if not (file and Path(file).is_file()):
                raise UserError(
                    f"federation.flower.{key} names {file}, which is no file. Each site makes its key with `ssh-keygen "
                    "-t ecdsa -b 384 -N '' -f site0`, names site0 as its site_key, and sends site0.pub for the "
                    "server's site_keys."
                )


@dataclass(frozen=True, kw_only=True)
class FederationSettings:
    """How the members are divided counts in a study's identity through the clients' data, not through its keys."""

    rounds: Count = setting(identity="never")
    """Times `local_epochs`, this replaces `trainer.max_epochs`. It counts as that, and so may be raised."""
    local_epochs: Count = setting(identity="always", default=1)
    """A client's epochs in each round."""
    fraction: Fraction = setting(identity="always", default=1.0)
    """The share of the clients that train in a round."""
    quorum: Count | None = setting(identity="never", default=None)
    """A round goes on if this many clients answer. Null needs all that were asked."""
    reset_optimizer: bool = setting(identity="always", default=False)
    """Whether a client's optimiser forgets its state after each round."""
    exchange: bool = setting(identity="always", default=True)
    """False shares no weights, so that each client trains alone."""
    mu: NonNegative = setting(identity="always", default=0.0)
    """FedProx's weight for the squared distance from the round's shared weights."""
    clients: Count | None = setting(identity="never", default=None)
    """Null is as many as `files` or the partition file has, or else 10."""
    partition: Literal["blocks", "random", "graph", "file"] = setting(identity="always", default="blocks")
    """How the members are divided among the clients."""
    partition_file: OptionalPath = setting(identity="never", default=None)
    """For `graph` and `file`."""
    files: list[str] | None = setting(identity="never", default=None)
    """In place of a partition, a `dataset.path` for each client."""
    flower: FlowerSettings = setting(identity="never", default=FlowerSettings())

    def __post_init__(self) -> None:
        if self.files is not None and not 0 < len(self.files) == len(set(self.files)):
            raise UserError(
                f"federation.files={self.files} needs another file for each client: [a.csv,b.csv]."
            )
        if self.files and self.partition != "blocks":
            raise UserError(
                f"federation.partition={self.partition} must be left out beside federation.files."
            )
        if (self.partition in ("graph", "file")) != bool(self.partition_file):
            raise UserError(
                f"federation.partition_file={self.partition_file} does not go with partition={self.partition}. "
                "The partitions graph and file need one, and the others take none."
            )

    def per_round(self, clients: int) -> int:
        return max(1, round(self.fraction * clients))
