"""Lightning's Trainer with our loops. Begin with `trainer.py`, and then read `fit_loop.py`."""
