"""The record of replaced samples, and the decision to stop over bad ones."""

import logging
from dataclasses import asdict
from typing import Any

from samestep.data.fetch import BadSample
from samestep.data.loader import Loader
from samestep.errors import UserError

log = logging.getLogger(__name__)


class BadSamples:
    def __init__(self, max_share: float = 0.05) -> None:
        self.max_share = max_share
        self.replaced: list[dict[str, Any]] = []  # each bad sample once, with its first substitute

    def judge(self, bad: list[BadSample], loader: Loader, training: bool) -> UserError | None:
        """Record the samples that were replaced, or return the reason to stop."""
        if fatal := [sample for sample in bad if sample.substitute is None]:
            way_out = "Mend it and run the same command again."
            if not training:
                way_out += " Evaluation never leaves a sample out."
            elif loader.replace_bad:
                way_out = f"No substitute loads either. {way_out}"
            else:
                way_out += " To train on a substitute instead, add loader.on_bad_sample=replace."
            return UserError("\n".join([*(f"Cannot load {sample}" for sample in fatal[:5]), way_out]))

        known = {(entry["source"], entry["index"]) for entry in self.replaced}
        new = {
            (sample.source, sample.index): sample
            for sample in bad
            if (sample.source, sample.index) not in known
        }
        for source in loader.combination.sources:
            own = [sample for sample in new.values() if sample.source == source.name]
            count = len(own) + sum(name == source.name for name, _ in known)
            if own and count > self.max_share * len(source.dataset):
                return UserError(
                    f"{count} of the {len(source.dataset)} samples of {source.name!r} are bad, more than "
                    f"loader.max_bad_share={self.max_share}. The latest is {own[-1]}\n"
                    "Mend them or raise the share, and run the same command again."
                )
        for sample in new.values():
            log.warning("Sample %d stands in for %s", sample.substitute, sample)
            self.replaced.append(asdict(sample))
        return None
