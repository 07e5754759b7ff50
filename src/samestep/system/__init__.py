"""What all else stands on: devices and their collectives, seeds, signals, files, the lease and the watchdog."""
