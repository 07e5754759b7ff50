# Log samples per second.
throughput:
  _target_: samestep.reporting.progress.Throughput
