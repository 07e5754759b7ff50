"""Runs on disk: which run a command means, its folder, and the record of where it came from."""
