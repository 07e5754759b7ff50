# Lightning's CSV logger, with a file for each start under csv/.
csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  name: csv
