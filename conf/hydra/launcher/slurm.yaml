# Each job of a sweep becomes a SLURM job: python src/train.py --multirun hydra/launcher=slurm seed=0,1,2
# Needs the slurm extra. See docs/clusters.md. `--cfg hydra -p hydra.launcher` prints all settings.
defaults:
  - submitit_slurm

name: samestep
timeout_min: 240
cpus_per_task: 1
signal_delay_s: 120 # the time to finish a step and save it
max_num_timeout: 50
stderr_to_stdout: true
additional_parameters:
  requeue: true
setup:
  - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # SLURM 22.05 does not pass it on to srun
  - export SLURM_WAIT=60 # once a task is gone, end the rest: they may be stuck on a GPU
