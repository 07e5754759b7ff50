# A batch from each source per step, until the longest ends. The others start again, reshuffled.
mode: max_size_cycle
