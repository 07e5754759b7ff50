"""The private parts of Lightning that the state needs. `tests/trainer/test_internals.py` fails when they change."""
