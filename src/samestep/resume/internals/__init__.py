"""All use of Lightning's and torch's private parts. `tests/resume/test_internals.py` fails when they change."""

from samestep.resume.internals.checkpoints import dump, restore
from samestep.resume.internals.loops import move_to, take_over
from samestep.resume.position import Position

__all__ = ["Position", "dump", "move_to", "restore", "take_over"]  # released under this path
