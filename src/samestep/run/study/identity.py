"""Which study this is, and what its server and sites must agree on."""

from typing import Any

from samestep.federated.partition import client_count
from samestep.federated.settings import Settings
from samestep.run.identity import Identity
from samestep.run.job import Config

PROTOCOL = ("dataset.split", "dataset.mask_zeros", "dataset.input_steps", "dataset.output_steps")


def identity_of(cfg: Config, data: str) -> Identity:
    """The rounds count as `trainer.max_epochs`, and so may be raised. `data` covers what the files decide."""
    node = dict(cfg["federation"], max_steps=cfg["trainer"]["max_steps"])  # which cuts a round short for good
    node["remote"] = bool((node.get("flower") or {}).get("address"))
    neutral = ("rounds", "quorum", "clients", "files", "partition_file", "flower")
    return Identity.of(
        cfg | {"federation": {key: node[key] for key in node if key not in neutral}}, data, None, ""
    )


def agreed(cfg: Config, settings: Settings) -> dict[str, Any]:
    """What the server and all sites must set alike. Each site reads its own file in its own way."""
    chosen = identity_of(cfg, "none").settings | {"federation.clients": client_count(settings)}
    return {
        key: chosen[key] for key in chosen if key in PROTOCOL or not key.startswith(("data", "init_from"))
    }
