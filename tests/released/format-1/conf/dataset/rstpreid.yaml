# @package _global_
# RSTPReid: 4,101 people with 41,010 descriptions, linked from its authors' README.
defaults:
  - override /model: irra

dataset:
  _target_: samestep.tasks.retrieval.data.read
  root: ${paths.data} # the folder that holds imgs/, or the one above RSTPReid/
  layout: rstpreid
  annotations: null # JSON files, if they are not found by themselves
  image_size: ${oc.select:model.image_size,[384,128]}
  augment: true # shift and erase; false only flips
  cache: ${paths.cache} # for decoded images; null decodes at each use, with the same result
