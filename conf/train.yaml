# src/samestep/config/settings.py declares the core's keys.
# Later entries win: a data set picks its model, a model its optimiser and schedule, and the command line outranks all.
defaults:
  - _self_
  - trainer: default
  - resume: auto
  - logger: wandb
  - optimizer: adam
  - scheduler: none
  - sampler: random
  - combine: concat
  - model: null
  - dataset: pedestrians
  - federation: none
  - callbacks: null
  - optional project: default # conf/project/default.yaml, which samestep-new writes
  - experiment: null
  - sweep: null
  - optional local: default # conf/local/default.yaml, which git ignores
  - debug: null
  - hydra: default

seed: 0 # every random choice follows from it
virtual_devices: null # compute what N devices would; null: as many as the run's first start has
init_from: null # weights to start from; a run's own checkpoint outranks them
compile: false # torch.compile the loss
verify: false # see debug=verify
earlier_defaults: false # a stored run that needs them sets this by itself
defaults_version: 2 # and this too
tags: []
variant: null # with variants=FILE: only these of its names

run:
  dir: null # default: <paths.outputs>/<name>-<hash of the settings>
  name: null # default: the experiment, or the data set and the model
  trace: true # write trace.jsonl
  report: true # write report.html
  validation_pictures: false # make the task's pictures and texts at each validation too
  stall_timeout: 3600 # seconds without a batch, after which the job shows its stacks and ends
  max_restarts: 0 # after a rank or a loader worker has died or stalled

paths:
  data: ${oc.env:SAMESTEP_DATA,data}
  outputs: ${oc.env:SAMESTEP_OUTPUTS,outputs} # or a URL, such as s3://bucket/runs
  cache: ${oc.env:SAMESTEP_CACHE,${samestep.local:${paths.outputs}}/.cache}

loader:
  batch_size: 64 # of the global batch
  per_device: false # true: batch_size counts per virtual device
  num_workers: null # per rank; null chooses from the cores. Never changes a result
  lanes_per_device: 1 # of a stream; each can keep one worker busy
  pin_memory: true # on a CUDA GPU
  on_bad_sample: error # or replace
  max_bad_share: 0.05 # of a source's samples, under replace

best: # how the best checkpoint is chosen
  metric: loss
  mode: ${samestep.mode:${best.metric},${best.split}} # min or max; a usual name tells which
  split: val # test: choose on the test split; null: take the last weights
  patience: null # stop after this many validations without a better score
  keep: 1 # above 1: also checkpoints/best-<step>.ckpt for so many best validations
  pruner: null # see sweep=optuna

optimizer:
  lr: 1e-3
  weight_decay: 0.0
