# Print the layers and their sizes.
model_summary:
  _target_: pytorch_lightning.callbacks.RichModelSummary
  max_depth: 2
