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
rescore: null # true: of several runs, also those whose scores are up to date
checkpoint: null # for eval.py also a sweep's folder, or [RUN,RUN]; null: the pretrained model= as it is
output: null # a .parquet or .jsonl file for each sample's outputs, in place of the scores
