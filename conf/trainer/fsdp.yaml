# The model, its gradients and its optimiser's state, sharded over every GPU of this machine.
defaults:
  - default

devices: auto
fsdp: true
