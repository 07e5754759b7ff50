from samestep.reporting.tracking import wandb_logger
