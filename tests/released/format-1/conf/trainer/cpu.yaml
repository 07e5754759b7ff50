# The CPU, even where there is a GPU.
defaults:
  - default

accelerator: cpu
