# @package _global_
# Name the operation behind a NaN. Slow.
defaults:
  - override /logger: none
  - override /resume: never

run:
  name: debug-anomaly
loader:
  num_workers: 0
trainer:
  detect_anomaly: true
