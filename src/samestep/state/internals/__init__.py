"""All use of Lightning's and torch's private parts. `tests/trainer/test_internals.py` fails when they change."""
