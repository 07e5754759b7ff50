"""What the server imports before it forks ranks: libraries only, so that each job reads the project's code afresh."""

import gc

# The collector finds nothing among modules' objects. Walking them takes a quarter of the import, and in a forked
# rank it would copy all their pages.
gc.disable()
import hydra  # noqa: E402, F401
import jinja2  # noqa: E402, F401
import matplotlib.figure  # noqa: E402, F401
import pytorch_lightning  # noqa: E402, F401

gc.freeze()
gc.enable()
