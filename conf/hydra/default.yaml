# A run manages its own folder and messages, so Hydra writes nothing.
defaults:
  - override job_logging: none
  - override hydra_logging: none

output_subdir: null
run:
  dir: .
sweep:
  dir: ${samestep.local:${paths.outputs}}/sweep-${oc.env:SAMESTEP_SWEEP,0} # the command sets it to a hash of its overrides
  subdir: .
callbacks:
  summary:
    _target_: samestep.commands.sweep.Summary
help:
  template: |
    samestep: stop a run at any moment, rerun the same command on any number of devices, get the same model.

    == Examples ==
    python src/train.py                                   the quick start; run it again to continue
    python src/train.py dataset=cuhkpedes trainer.devices=4
    python src/train.py dataset=roads model=agcrn optimizer.lr=0.003
    python src/train.py --multirun seed=0,1,2             with --dry-run: what is done, and what is missing
    python src/train.py dataset=roads variants=examples/variants.yaml seed=0,1,2
    python src/train.py debug=verify                      check that a task keeps the promise
    python src/eval.py checkpoint=outputs/RUN/checkpoints/best.ckpt
    python src/predict.py checkpoint=... query="a woman in a red coat"

    == Groups: choose with group=option ==
    $APP_CONFIG_GROUPS
    == Settings: change with key=value ==
    --cfg job prints them all, and docs/reference.md explains them. --hydra-help lists Hydra's own flags.
