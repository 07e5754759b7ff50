"""Which samples each device sees at each step. Knows no task."""
