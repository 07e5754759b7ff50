"""A job that returns the samples which `Trainer.predict` gave each rank."""

import torch

from samestep.data.ranks import Ranks
from samestep.run import build, sources


def run(job):
    data = sources.read(job.cfg)
    datamodule = sources.datamodule(job.cfg, test=data.test)
    batches = build.trainer(job.cfg).predict(build.model(job, data.facts), datamodule=datamodule)
    assert all(len(batch["loss"]) == len(batch["index"]) for batch in batches)
    return Ranks.world().share(torch.cat([batch["index"] for batch in batches]).tolist())
