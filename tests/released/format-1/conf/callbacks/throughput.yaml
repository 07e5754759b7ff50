# Log samples per second.
throughput:
  _target_: samestep.run.progress.Throughput
