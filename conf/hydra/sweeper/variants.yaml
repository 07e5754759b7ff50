# variants=FILE chooses this. See docs/runs.md.
_target_: hydra_plugins.samestep_variants.VariantSweeper
file: ???
params: null
varied: [] # the keys that a job's variant sets, which the sweeper fills in
