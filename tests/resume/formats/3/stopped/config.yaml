seed: 0
virtual_devices: null
init_from: null
compile: false
verify: false
tags: []
run:
  dir: stopped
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
  batch_size: 5
  per_device: false
  num_workers: 0
  lanes_per_device: 1
  pin_memory: true
  on_bad_sample: error
  max_bad_share: 0.05
best:
  metric: loss
  mode: min
  split: val
  patience: null
optimizer:
  lr: 0.05
  weight_decay: 0.0
  _target_: torch.optim.Adam
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  fused: auto
trainer:
  accelerator: cpu
  devices: 2
  num_nodes: 1
  precision: 64
  tf32: null
  max_epochs: 2
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: 0.5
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
  fsdp: true
  activation_checkpointing: false
  reload_dataloaders_every_n_epochs: 0
  deterministic: false
  log_every_n_steps: 10
  enable_progress_bar: true
resume:
  policy: auto
  path: null
  every_n_steps: null
  every_n_seconds: 600
  stop_timeout: 60
  background: auto
logger: {}
scheduler: {}
sampler:
  _target_: samestep.data.samplers.RandomSampler
combine:
  mode: concat
  inner: min_size
model:
  _target_: toy.large.Deep
  width: 7
dataset:
  _target_: toy.read
  size: 22
  val: 9
  test: 7
  seed: 0
  root: null
federation: {}
