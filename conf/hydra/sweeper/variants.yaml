# variants=FILE chooses this. See docs/sweeps.md.
_target_: hydra_plugins.samestep_variants.VariantSweeper
file: ???
params: null
varied: [] # the keys that any variant sets, which the sweeper tells each job
