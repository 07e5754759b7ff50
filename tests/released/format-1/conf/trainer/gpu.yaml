# One CUDA GPU.
defaults:
  - default

accelerator: gpu
