# @package _global_
# CUHK-PEDES, ICFG-PEDES and RSTPReid together, with their identities kept apart. The last two show the same people,
# so with both of them only CUHK-PEDES is scored. To score ICFG-PEDES too, add ~dataset.sources.rstpreid.
defaults:
  - override /combine: mix
  - override /model: irra

dataset:
  root: ${paths.data} # holds the three sets' folders
  augment: true
  cache: ${paths.cache}
  join:
    _target_: samestep.tasks.retrieval.data.join
  sources:
    cuhkpedes: &source
      _target_: samestep.tasks.retrieval.data.read
      root: ${dataset.root}
      image_size: ${oc.select:model.image_size,[384,128]}
      augment: ${dataset.augment}
      cache: ${dataset.cache}
      batch_size: null # default: loader.batch_size
      weight: null # under combine=mix; default: by length
      layout: cuhkpedes
    icfgpedes:
      <<: *source
      layout: icfgpedes
    rstpreid:
      <<: *source
      layout: rstpreid
