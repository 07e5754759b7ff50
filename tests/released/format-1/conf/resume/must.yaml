# Like auto, but fail if there is nothing to continue.
defaults:
  - auto

policy: must
