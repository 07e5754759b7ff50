"""The cursors of a run's streams, as a checkpoint holds them."""

from typing import Any

import torch

from samestep.resume.values import Decoder, encode, is_plain


def encoded(cursors: dict[str, Any]) -> object:
    """A data set's state that holds objects is left out. A resume then reads that lane again from its start."""
    for position in cursors.get("feeds", {}).values():
        if not is_plain({"feeds": {"source": position}}):
            for _, cursor, _ in position["ahead"]:
                if cursor:
                    cursor["state"] = None
    return encode(cursors) if cursors else None


def decoded(saved: object) -> dict[str, Any]:
    return Decoder(torch.device("cpu")).decode(saved) or {}
