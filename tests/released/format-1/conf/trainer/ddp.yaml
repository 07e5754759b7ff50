# Every GPU of this machine.
defaults:
  - default

accelerator: gpu
devices: auto
