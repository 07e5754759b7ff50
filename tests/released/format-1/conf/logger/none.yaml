# No tracker. metrics.csv is written regardless.
