"""Traffic forecasting: the next readings of every sensor from the last ones."""
