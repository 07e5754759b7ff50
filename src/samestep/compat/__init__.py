"""Exact resume for code that was not written for samestep: Lightning scripts, DataLoaders and samplers."""
