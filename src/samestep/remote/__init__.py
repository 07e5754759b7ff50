"""Runs that live in a bucket. A run works in a local folder as ever, and that is mirrored."""

PATIENCE = 600  # seconds for which an upload may make no progress, where no stop is under way
