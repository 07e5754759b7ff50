"""Joins `samestep.federated` to the config and to a run's folder."""
