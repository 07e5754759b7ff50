"""Stopping and continuing: the training state, the checkpoint store, and the callback that uses them."""
