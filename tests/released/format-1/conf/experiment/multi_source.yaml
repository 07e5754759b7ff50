# @package _global_
# Trains on three drawn sets at once. Try each combine= with it.
defaults:
  - override /dataset: pedestrians_all
