# TensorBoard, under tensorboard/ in the run's folder.
tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  name: tensorboard
  version: ""
  default_hp_metric: false
