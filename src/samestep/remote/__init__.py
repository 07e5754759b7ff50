"""Runs that live in a bucket. A run works in a local folder as ever, and that is mirrored."""
