# A sweep's jobs side by side, on this machine's free GPUs or cores: --multirun hydra/launcher=local seed=0,1,2
_target_: hydra_plugins.samestep_local.LocalLauncher
max_jobs: null # at once; null: as many as there is room for
