# @package _global_
# Your own people: a folder that holds imgs/ and a JSON file, as in docs/retrieval.md.
defaults:
  - override /model: irra

dataset:
  _target_: samestep.tasks.retrieval.data.read
  root: ???
  annotations: null # JSON files, if they are not found by themselves
  image_size: ${oc.select:model.image_size,[384,128]}
  augment: true # shift and erase; false only flips
  cache: ${paths.cache} # for decoded images; null decodes at each use, with the same result
