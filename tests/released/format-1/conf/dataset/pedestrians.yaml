# @package _global_
# People drawn and described by this project, written to disk on first use.
defaults:
  - override /model: tiny

dataset:
  _target_: samestep.tasks.retrieval.pedestrians.drawn
  root: ${paths.data}
  identities: [1200, 50, 100] # train, val, test
  seed: 0
  image_size: ${oc.select:model.image_size,[384,128]}
  augment: true # shift and erase; false only flips
  cache: ${paths.cache} # for decoded images; null decodes at each use, with the same result
