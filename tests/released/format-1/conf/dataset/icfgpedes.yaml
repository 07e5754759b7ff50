# @package _global_
# ICFG-PEDES: 4,102 people with 54,522 descriptions, given out on request.
defaults:
  - override /model: irra

dataset:
  _target_: samestep.tasks.retrieval.data.read
  root: ${paths.data} # the folder that holds imgs/, or the one above ICFG-PEDES/
  layout: icfgpedes
  annotations: null # JSON files, if they are not found by themselves
  image_size: ${oc.select:model.image_size,[384,128]}
  augment: true # shift and erase; false only flips
  cache: ${paths.cache} # for decoded images; null decodes at each use, with the same result

best:
  split: null # the set has no validation split, so the last epoch is reported
