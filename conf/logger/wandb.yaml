# Weights & Biases: online if you are logged in, else offline.
wandb:
  _target_: samestep.reporting.tracking.wandb_logger
  project: ${oc.env:WANDB_PROJECT,samestep}
  entity: null
  group: null # default: the sweep
  offline: false
  timeout: 20 # seconds to wait for the server before going offline
  finish_timeout: 30 # seconds for the last uploads; keep it below resume.stop_timeout
  pictures: false # true also sends the report's pictures, which show samples of your data
