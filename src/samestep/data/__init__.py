"""Which samples each rank sees at each step, and loading them."""
