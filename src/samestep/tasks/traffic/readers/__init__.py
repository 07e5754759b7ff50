"""From a file to a `Series`. Start at `layout.read_series`."""
