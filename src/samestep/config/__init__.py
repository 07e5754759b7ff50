"""The config as typed settings. Nothing here imports torch, so a mistake in it is reported at once."""
