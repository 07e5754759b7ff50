"""The config as typed settings, and the objects that its `_target_` nodes name."""
