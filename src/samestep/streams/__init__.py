"""Data that is read in order and not by index. It is cut into lanes, which know nothing of ranks or workers."""
