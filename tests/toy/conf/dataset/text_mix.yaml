# @package _global_
defaults:
  - override /model: gpt
  - override /combine: mix

dataset:
  root: ???
  sources:
    books: &source
      _target_: samestep.tasks.language.data.text_files
      path: ${dataset.root}/*.parquet
      context: 16
      val: {share: 0.1}
      weight: 2
    web:
      <<: *source
      path: ${dataset.root}/*.jsonl.zst
      weight: 1
