#!/bin/bash
# Train under SLURM. From the checkout, with sbatch's options before the script and overrides after it:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 scripts/slurm.sbatch dataset=cuhkpedes
#SBATCH --job-name=samestep
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A run that never gets far enough to save would come back for ever.
max_requeues=50

# The job is over when this shell is, so it has to outlast SIGTERM while the ranks save.
trap : TERM

# SLURM 22.05 does not pass --cpus-per-task on to srun. Without it, as under --cpus-per-gpu or --exclusive, the
# tasks share the cores of the smallest node. Those are listed as in "32(x2),16".
cores=$(tr , '\n' <<<"${SLURM_JOB_CPUS_PER_NODE:-1}" | cut -d '(' -f 1 | sort -n | head -n 1)
nodes=${SLURM_JOB_NUM_NODES:-1}
tasks_per_node=${SLURM_NTASKS_PER_NODE:-$(((${SLURM_NTASKS:-$nodes} + nodes - 1) / nodes))}
cores=${SLURM_CPUS_PER_TASK:-$((cores > tasks_per_node ? cores / tasks_per_node : 1))}

# An array's last task has the id of the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}

# --wait ends the ranks that a dead one has left stuck. --kill-on-bad-exit would too, but with a SIGTERM, and
# the failure would then look like a stop.
srun --wait=60 --kill-on-bad-exit=0 --cpus-per-task="$cores" "${PYTHON:-.venv/bin/python}" src/train.py "$@"
code=$?

# SIGUSR1 is the time limit's warning. SIGTERM is pre-emption, trainer.max_time or scancel.
if ((code == 128 + $(kill -l USR1) || code == 128 + $(kill -l TERM))); then
    if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
        # "Incomplete" leaves a job alone that was cancelled, or that SLURM has requeued already.
        scontrol requeue Incomplete "${job:-$SLURM_JOB_ID}"
    else
        echo "error: requeued $max_requeues times. If the run is advancing, submit it again." >&2
    fi
fi
exit "$code"
