# @package _global_
# Three drawn sets of unequal size: pedes_all's stand-in, with no download.
defaults:
  - override /combine: mix
  - override /model: tiny

dataset:
  root: ${paths.data}
  augment: true
  cache: ${paths.cache}
  join:
    _target_: samestep.tasks.retrieval.data.join
  sources:
    large: &source
      _target_: samestep.tasks.retrieval.pedestrians.drawn
      root: ${dataset.root}
      image_size: ${oc.select:model.image_size,[384,128]}
      augment: ${dataset.augment}
      cache: ${dataset.cache}
      batch_size: null # default: loader.batch_size
      weight: null # under combine=mix; default: by length
      identities: [400, 20, 50]
      seed: 1
    medium:
      <<: *source
      identities: [200, 20, 50]
      seed: 2
    small:
      <<: *source
      identities: [80, 20, 50]
      seed: 3
