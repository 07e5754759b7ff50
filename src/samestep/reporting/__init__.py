"""What a run shows and leaves behind: metrics.csv and the trace, trackers and the console."""
