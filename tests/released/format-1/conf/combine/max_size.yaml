# A batch from each source that has one left, until the longest ends.
mode: max_size
