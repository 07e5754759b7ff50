# @package _global_
# One small text in memory, as random windows of characters: dataset.path=input.txt.
defaults:
  - override /model: gpt

dataset:
  _target_: samestep.tasks.language.data.character_windows
  path: null
  context: 64
  held_out: 0.1 # the end of the text validates
