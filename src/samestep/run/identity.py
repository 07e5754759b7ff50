from samestep.runs.identity import NEUTRAL, RAISABLE, Identity, neutral, short_digest
