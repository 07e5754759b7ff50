"""People who are both trained on and scored. An image counts by its content, under any name."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from samestep.data.splits import Data
from samestep.errors import UserError

log = logging.getLogger(__name__)


def overlap_within(splits: Mapping[str, Any], is_allowed: bool) -> list[str]:
    """A sentence for each kind of it in one set's `Pairs`, by split. An official set runs as it was published."""
    for name, pairs in splits.items():
        if twice := [path for path, count in Counter(pairs.images.paths).items() if count > 1]:
            log.warning(f"{len(twice):,} {name} images are listed under several ids, such as {twice[0]}.")
    found = list(_shared(splits))
    if found and not is_allowed:
        raise UserError(
            f"{'. '.join(found)}. The scores would be too good. Take them out of one split, or give other people "
            "other ids. To train all the same, add +dataset.allow_overlap=true."
        )
    for sentence in found:
        log.warning(f"{sentence}. The result says so.")
    return found


def _shared(splits: Mapping[str, Any]) -> Iterator[str]:
    for (first, a), (second, b) in combinations(splits.items(), 2):
        if people := sorted(set(a.identities) & set(b.identities)):
            yield f"{len(people):,} identities are in both {first} and {second}, such as {people[0]}"
        both, ours, theirs = np.intersect1d(a.images.contents, b.images.contents, return_indices=True)
        if len(both):
            names = dict.fromkeys([a.images.paths[ours[0]], b.images.paths[theirs[0]]])
            yield f"{len(both):,} images are in both {first} and {second}, such as {' and its copy '.join(names)}"


def keep_scored_people_out(sets: dict[str, Data]) -> None:
    """Of several sets that are trained on together."""
    # Their ids and file names do not match, and most images of a person are in only one of them.
    origins = {name: data.train.drawn_from[0] for name, data in sets.items() if data.train.drawn_from}
    for name, origin in origins.items():
        if list(origins.values()).count(origin) > 1:
            sets[name].val = sets[name].test = None
            why = f"another source is trained on its people, as both are from {origin}"
            _note(name, sets[name], "not scored", why)
    for name, data in sets.items():
        scored = [
            pairs
            for other in sets.values()
            if other is not data
            for pairs in (other.val, other.test)
            if pairs
        ]
        contents = np.concatenate([np.empty(0, np.uint64), *(pairs.images.contents for pairs in scored)])
        is_scored = np.isin(data.train.images.contents, contents)[data.train.image_of]
        if len(labels := np.unique(data.train.labels[is_scored])):
            data.train.leave_out(labels)
            _note(name, data, "left out of training", f"{len(labels):,} people whom another source scores")


def _note(name: str, data: Data, what: str, why: str) -> None:
    log.info(f"{name}: {what}: {why}.")
    data.notes[what] = why
    data.fingerprint = f"{data.fingerprint}, {what}: {len(data.train)}"
