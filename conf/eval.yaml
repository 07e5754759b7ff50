# The model, and whatever is not given here, come from the checkpoint.
defaults:
  - train
  - _self_
  - override dataset: null

seed: null
loader:
  batch_size: null
  lanes_per_device: null
trainer:
  precision: null

split: test # or val
allow_overlap: false # score a split that may hold training samples
checkpoint: ???
