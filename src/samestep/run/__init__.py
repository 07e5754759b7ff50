"""The installed commands, and import paths that released configs and docs name. The code lives elsewhere."""
