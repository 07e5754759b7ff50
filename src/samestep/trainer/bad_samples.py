"""Whether training may go on after some samples have failed to load."""

import logging
from dataclasses import asdict
from typing import Any

from samestep.data.fetch import BadRecord, BadSample
from samestep.data.loader import Loader

log = logging.getLogger(__name__)

MOST_NAMED = 1000  # skipped records, since a stream may have millions


def judge(bad: list[BadSample], loader: Loader, replaced: list[Any], max_share: float) -> str | None:
    """The reason to stop over these samples, if there is one. Otherwise they are added to `replaced`."""
    if not bad:
        return None
    if fatal := [sample for sample in bad if sample.substitute is None]:
        way_out = "Mend it and run the same command again."
        if isinstance(fatal[0], BadRecord):
            way_out = "Mend it. With a file of another size, the command starts a new run."
        if not (loader.training or isinstance(fatal[0], BadRecord)):
            way_out += " Evaluation never leaves a sample out."
        elif isinstance(fatal[0], BadRecord):
            if loader.replace_bad:
                way_out += " To go on with this one, raise the share."
            elif not loader.combination.sources[0].plain:
                way_out += " To skip such records and go on with this one, add loader.on_bad_sample=replace."
        elif loader.replace_bad:
            way_out = f"No substitute loads either. {way_out}"
        elif not loader.combination.sources[0].plain:
            way_out += " To train on a substitute instead, add loader.on_bad_sample=replace."
        return "\n".join([*(f"Cannot load {sample}" for sample in fatal[:5]), way_out])

    known = {(entry["source"], entry["index"]) for entry in replaced}
    new = {(each.source, each.index): each for each in bad if (each.source, each.index) not in known}
    for source in loader.combination.sources:
        own = [sample for sample in new.values() if sample.source == source.name]
        count = len(own) + sum(name == source.name for name, _ in known)
        if own and not source.is_stream and count > max_share * len(source.dataset):
            return (
                f"{count} of the {len(source.dataset)} samples of {source.name!r} are bad, more than "
                f"loader.max_bad_share={max_share}. The latest is {own[-1]}\n"
                "Mend them or raise the share, and run the same command again."
            )
    for sample in new.values():
        if not isinstance(sample, BadRecord):
            log.warning("Sample %d stands in for %s", sample.substitute, sample)
        elif len(replaced) < MOST_NAMED:
            log.warning(
                f"Skipping {sample}" + " Further ones go unnamed." * (len(replaced) == MOST_NAMED - 1)
            )
        else:
            continue
        replaced.append(asdict(sample))
    return None
