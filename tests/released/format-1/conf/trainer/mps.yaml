# Apple silicon's GPU.
defaults:
  - default

accelerator: mps
