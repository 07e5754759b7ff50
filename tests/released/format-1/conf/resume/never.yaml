# Start anew, beside any earlier run.
defaults:
  - auto

policy: never
