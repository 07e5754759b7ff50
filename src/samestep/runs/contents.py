"""What a run's data and other inputs hold, so that a score belongs to those that are there now."""

import os
import re
from typing import Any

from samestep.config.build.data import sets_of
from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.config.settings import is_location
from samestep.data.source import is_stream, size_of
from samestep.data.splits import Data, hook, unwrapped
from samestep.errors import UserError
from samestep.runs import inputs, samples
from samestep.runs.identity import ARGUMENTS, Contents, counted
from samestep.system.checksums import short_digest
from samestep.system.credentials import unsigned
from samestep.system.devices.ranks import Ranks
from samestep.system.nodes import flattened
from samestep.system.urls import is_url


def of_inputs(job: Job) -> Contents:
    """Those that a constructor's arguments name, but for the data set's."""
    return _named_by(job, counted(job.cfg))


def _named_by(job: Job, settings: dict[str, object]) -> Contents:
    found = Contents()
    for key, value in settings.items():
        if key.startswith(ARGUMENTS) and not key.startswith("dataset.") and not key.endswith("_target_"):
            found.inputs |= inputs.named_by(key, value, job.settings.paths)
    return found


def require_same_inputs(job: Job, saved: Description) -> None:
    """On all ranks. A model that is built again from another vocabulary or backbone would be wrong without a sign."""
    earlier = Contents.of(saved.about)
    stored = {key: value for key, value in flattened(job.cfg["model"], "model") if not job.sets(key)}

    def changed() -> list[str]:
        return [name.partition(" ")[0] for name in _named_by(job, stored).changes(earlier, "inputs")]

    if earlier and earlier.inputs and (keys := Ranks.world().on_rank_zero(changed)):
        raise UserError(
            f"What {keys[0]} names has changed since the checkpoint was trained. Restore it, or take it as it is "
            f"now with {keys[0]}={stored[keys[0]]}."
        )


def of_data_and_inputs(job: Job, data: Data) -> Contents:
    """A reader's fingerprint vouches for its samples. A stream's bytes and the splits' indices count all the same."""
    found, sets, paths = of_inputs(job), sets_of(data), job.settings.paths
    found.place, found.splits = place_of(job), splits_of(data)
    streams = {name: each for name, each in sets.items() if _is_of_files(each)}
    indexed = {name: each for name, each in sets.items() if not is_stream(each)}
    by_reader = {id(stream.reader): (name, stream) for name, stream in reversed(streams.items())}
    for name, stream in by_reader.values():
        from samestep.streams import digests

        found.data |= digests.of_files(f"the files of {name}", stream.reader.files, paths.cache)
    found.data["the splits"] = found.splits

    if not data.fingerprint:
        wholes = [unwrapped(each)[0] for each in indexed.values()]
        for dataset in {id(each): each for each in wholes}.values():
            hook(dataset, "prepare_data")()
    for key, value in counted(job.cfg).items():
        if not key.startswith("dataset.") or key.endswith(("_target_", ".cache")):
            continue
        if not is_location(key):
            found.data |= inputs.named_by(key, value, paths)
        elif not data.fingerprint and (len(streams) < len(sets) or not sets):
            # Where nothing tells what a place holds, as of a name on a hub, its name must.
            found.data |= inputs.named_by(key, value, paths) or {f"{key} (name)": short_digest(value)}

    for name, dataset in indexed.items():
        if name.startswith("train") and (origin := origin_of(dataset)):
            found.origins.append(origin)
        if keys := keys_of(data, dataset):
            found.keys[name] = short_digest(keys)
            found.trained_on += keys if name.startswith("train") else []
    if not data.fingerprint and indexed:
        for name, dataset in indexed.items():
            for part, (digest, is_rough) in samples.of_columns(name, dataset).items():
                (found.rough if is_rough else found.data)[part] = f"{digest:08x}"
        found.rough |= {f"{name} (keys)": digest for name, digest in found.keys.items()}
        # An edit of the augmentation changes what a training set gives, and not its data.
        for part, (digest, is_rough) in samples.of_loaded(indexed).items():
            (found.rough if is_rough or part.startswith("train") else found.data)[part] = f"{digest:08x}"
    return found


def _is_of_files(dataset: object) -> bool:
    if not is_stream(dataset):
        return False
    from samestep.streams.stream import Stream

    return isinstance(dataset, Stream)


def origin_of(dataset: object) -> list[str]:
    """A collection, and the published set that has drawn its samples from it. Another such set splits it otherwise."""
    return list(getattr(unwrapped(dataset)[0], "drawn_from", None) or ())


def keys_of(data: Data, dataset: Any) -> list[int]:
    is_split_off = unwrapped(dataset)[0] is not dataset
    return samples.some_keys(dataset) if is_split_off or not data.fingerprint else []


def splits_of(data: Data) -> str:
    """It changes when a sample may have gone from one split to another."""
    return short_digest(
        {
            name: each.fingerprint if _is_of_files(each) else [size_of(each), samples.of_indices(each)]
            for name, each in sets_of(data).items()
        }
    )


def place_of(job: Job) -> str:
    def absolute(value: object) -> object:
        if isinstance(value, list):
            return [absolute(entry) for entry in value]
        return (
            os.path.abspath(os.path.expanduser(value))
            if isinstance(value, str) and not is_url(value)
            else value
        )

    places = {
        key: value
        for key, value in counted(job.cfg).items()
        if is_location(key) and not key.endswith(".cache")
    }
    return short_digest({key: absolute(unsigned(value)) for key, value in places.items()})


def has_other_splits(data: Data, saved: Description) -> bool:
    """Whether a sample may have gone from one split to another since the checkpoint."""
    if not saved.settings:
        return False
    if data.fingerprint not in (None, saved.settings["data"]):
        return True
    if earlier := Contents.of(saved.about):
        return earlier.splits != splits_of(data)
    # An earlier release has noted the sizes of the sets that it used.
    used = [each for name, each in sets_of(data).items() if name.startswith(("train", "test"))]
    return not data.fingerprint and any(
        not re.search(rf"\b{size_of(each)}\b", saved.settings["data"]) for each in used if not is_stream(each)
    )


def shared_origin(data: Data, split: str, saved: Description) -> str | None:
    """A collection from which both the split and another set that the checkpoint was trained on are drawn."""
    trained = (Contents.of(saved.about) or Contents()).origins
    scored = [origin_of(each) for name, each in sets_of(data).items() if name.startswith(split)]
    return next((a[0] for a in trained for b in scored if b and a[0] == b[0] and a != b), None)


def trained_on(data: Data, split: str, saved: Description) -> list[str]:
    """The names of the split's sets that hold samples which the checkpoint is known to have been trained on."""
    if not (earlier := Contents.of(saved.about)) or not earlier.trained_on:
        return []
    sets = {
        name: each for name, each in sets_of(data).items() if name.startswith(split) and not is_stream(each)
    }
    # A set that is as it was may have had a duplicate all along.
    new = {
        name: each
        for name, each in sets.items()
        if short_digest(keys_of(data, each)) != earlier.keys.get(name)
    }
    return [name for name, each in new.items() if samples.all_keys(each).intersection(earlier.trained_on)]
