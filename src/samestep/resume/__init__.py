"""Stopping and continuing a run. Knows no task."""
