# @package _global_
# nanoGPT's recipe for a CPU. Add dataset.path=input.txt, which is Tiny Shakespeare.
defaults:
  - override /dataset: text_windows
  - override /model: gpt

trainer:
  max_steps: 2000
