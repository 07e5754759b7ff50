# @package _global_
# Search for the best validation score. Needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna

best:
  pruner: # null lets every trial run to its end
    _target_: optuna.pruners.MedianPruner
    n_startup_trials: 5 # these run to their end
    n_warmup_steps: 1 # counted in validations

hydra:
  mode: MULTIRUN
  sweeper:
    direction: ${best.mode}imize
    n_trials: 20
    n_jobs: 1 # trials that are drawn at once, and that hydra/launcher=local runs side by side
    max_failure_rate: 1.0 # a failed trial does not end the search
    sampler:
      seed: 0 # a rerun asks for the same trials, and finds those that are done
    params:
      optimizer.lr: tag(log, interval(1e-5, 1e-2))
      optimizer.weight_decay: tag(log, interval(1e-6, 1e-2))
