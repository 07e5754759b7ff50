seed: 0
virtual_devices: null
init_from: null
compile: false
verify: false
tags: []
run:
  dir: null
  name: null
  trace: true
  report: false
  stall_timeout: 3600
  max_restarts: 0
paths:
  data: data
  outputs: outputs
  cache: outputs/.cache
loader:
  batch_size: 16
  per_device: false
  num_workers: 0
  lanes_per_device: 1
  pin_memory: true
  on_bad_sample: error
  max_bad_share: 0.05
best:
  metric: mae
  mode: min
  split: val
  patience: null
  keep: 1
  pruner: null
optimizer:
  lr: 0.002
  weight_decay: 0.0001
  _target_: torch.optim.Adam
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  fused: auto
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 64
  tf32: null
  max_epochs: 3
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: 5
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  overfit_batches: 0
  num_sanity_val_steps: 0
  use_distributed_sampler: true
  sync_batchnorm: false
  find_unused_parameters: true
  fsdp: false
  activation_checkpointing: false
  reload_dataloaders_every_n_epochs: 0
  deterministic: false
  log_every_n_steps: 10
  enable_progress_bar: true
resume:
  policy: auto
  path: null
  fork: null
  skip_steps: null
  every_n_steps: null
  every_n_seconds: 600
  keep_every_n_steps: null
  stop_timeout: 60
  background: auto
logger: {}
scheduler:
  _target_: samestep.schedules.multistep
  interval: epoch
  milestones:
  - 1
  - 0.5
  - 0.8
  gamma: 0.5
sampler:
  _target_: samestep.data.samplers.RandomSampler
combine:
  mode: concat
  inner: min_size
model:
  _target_: samestep.tasks.traffic.stid.STID
  width: 2
  layers: 1
  dropout: 0.15
dataset:
  _target_: samestep.tasks.traffic.datasets.traffic_file
  path: flow.csv
  split:
  - 0.7
  - 0.1
  - 0.2
  input_steps: 12
  output_steps: 12
  mask_zeros: true
  only: null
  start: null
  interval: null
  columns: null
  sensor_column: null
  time_columns: null
  time_format: null
  resample: null
  timezone: null
  day_first: null
  decimal: null
  missing: []
  duplicates: null
  empty_rows: null
federation:
  rounds: 3
  local_epochs: 1
  fraction: 1.0
  quorum: null
  reset_optimizer: false
  exchange: true
  mu: 0.01
  clients: 2
  partition: blocks
  partition_file: null
  files: null
  flower:
    address: null
    site: null
    ca_certificate: null
    certificate: null
    key: null
    insecure: false
    timeout: 3600
