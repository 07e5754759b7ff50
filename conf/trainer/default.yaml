# A GPU if there is one, else the CPU. These are Lightning's names; add others with +trainer.NAME=VALUE.
accelerator: auto
devices: 1 # on the CPU, that many ranks
num_nodes: 1
precision: 32-true # also 64, bf16-mixed, 16-mixed, or mixed: the best on a GPU and 32 on the CPU
tf32: null # true: faster float32 on recent GPUs, with fewer digits. null: in convolutions only, as in torch
max_epochs: 10
max_steps: -1
max_time: null # "DD:HH:MM:SS" (YAML needs the quotes) or seconds, for each start; then it stops as on SIGTERM
accumulate_grad_batches: 1
gradient_clip_val: null
val_check_interval: 1.0
check_val_every_n_epoch: 1
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
overfit_batches: 0
num_sanity_val_steps: 0
use_distributed_sampler: true # false: every virtual device sees every row
sync_batchnorm: false
find_unused_parameters: true # no effect: any parameter may go unused
fsdp: false # shard the model over the devices
activation_checkpointing: false # keep only each block's input, and run it again in backward
reload_dataloaders_every_n_epochs: 0 # a reader that names `epoch` is then run again
deterministic: true # false: the fastest kernels and all-reduce, which do not repeat bit for bit
log_every_n_steps: 10 # for the trackers; metrics.csv has every step
enable_progress_bar: true
