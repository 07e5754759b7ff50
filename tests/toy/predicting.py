"""A job that returns the samples which `Trainer.predict` gave each rank."""

import torch

from samestep.config.build.data import build_datamodule, evaluation_sources, read_data
from samestep.config.build.model import build_model
from samestep.config.build.trainer import build_trainer
from samestep.data.module import Sources
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices
from samestep.trainer.trainer import Options


def run(job):
    data, devices = read_data(job), VirtualDevices(Ranks.world(), 3)
    datamodule = build_datamodule(job, Sources(test=evaluation_sources(job, "test", data.test)), devices)
    model = build_model(job, data.facts)[0]
    batches = build_trainer(job, model, Options(devices=devices)).predict(model, datamodule=datamodule)
    assert all(len(batch["loss"]) == len(batch["index"]) for batch in batches)
    return Ranks.world().all_gather(torch.cat([batch["index"] for batch in batches]).tolist())
