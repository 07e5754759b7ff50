# A batch from each source per step, until the shortest ends.
mode: min_size
