"""Whether training repeats itself: the trials of `debug=verify` and `samestep.verify`, and a step's report."""
