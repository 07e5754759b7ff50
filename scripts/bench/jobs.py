"""A whole run on the CPU, in this process and the working directory."""

import contextlib
import io
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from samestep.commands.launch import command_line
from samestep.commands.launch.local import launch
from samestep.commands.train import train
from samestep.config.job import Job

ONLY_TRAINING = (
    "run.dir=run resume=never logger=none run.report=false trainer.accelerator=cpu "
    "trainer.limit_val_batches=0 trainer.limit_test_batches=0 trainer.enable_progress_bar=false"
)


def job(*overrides: str) -> Job:
    with initialize_config_dir(str(command_line.CONF), version_base="1.3"):
        cfg = compose("train", [*overrides, *ONLY_TRAINING.split()], return_hydra_config=True)
    own = OmegaConf.masked_copy(cfg, [key for key in cfg if key != "hydra"])
    return command_line.job_from(train, "train", own, cfg.hydra)


def run(*overrides: str) -> dict[str, Any]:
    """It also reads the data, and writes the trace, the metrics and the checkpoints."""
    with contextlib.redirect_stdout(io.StringIO()):
        return launch(job(*overrides))
