"""What `self.log` has gathered in an epoch so far, carried over to another number of ranks."""

from typing import Any

import torch


def dealt_anew(by_rank: list[dict[str, Any]], holders: int) -> dict[str, Any]:
    """An equal share, for each of `holders`, of the running reductions that the earlier ranks had."""
    alike: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for own in by_rank:
        for entry in own["running"]:
            alike.setdefault((entry["hook"], entry["options"]["name"]), []).append(entry)
    running = []
    for entries in alike.values():
        if "metric" in entries[0]:  # a torchmetrics object, whose state is among the attributes
            running.append(entries[0])
            continue
        values, how = torch.stack([entry["value"] for entry in entries]), entries[0]["options"]["reduce_fx"]
        value = getattr(torch, how)(values) if how in ("max", "min") else values.sum() / holders
        running.append(
            entries[0] | {"value": value, "count": sum(entry["count"] for entry in entries) / holders}
        )
    return by_rank[0] | {"running": running}
