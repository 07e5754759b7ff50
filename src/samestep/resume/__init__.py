"""Checkpoints: their format, their store, and the migrations of those of earlier releases."""
