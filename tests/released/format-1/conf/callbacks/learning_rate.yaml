# Log the rate of every parameter group. metrics.csv has the first one's regardless.
learning_rate:
  _target_: pytorch_lightning.callbacks.LearningRateMonitor
  logging_interval: step
