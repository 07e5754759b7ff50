"""What a fit has beyond its weights: attributes, what hooks have built, and what is logged. See `fit_state.py`."""
