"""From a command line to running ranks, on this machine or on a cluster."""
