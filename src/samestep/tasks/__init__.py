"""The shipped tasks. Each can be deleted with its configs and tests."""
