"""A study's clients, built from the config: all of them here, or one as a Flower site."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from samestep.data.ranks import Ranks
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.federated import flower
from samestep.federated.client import Client
from samestep.federated.partition import client_count, partition
from samestep.federated.settings import Settings
from samestep.files import write_json
from samestep.resume import store
from samestep.resume.journal import Journal
from samestep.resume.store import FORMAT, KEY
from samestep.run import build, devices, sources
from samestep.run.create import create
from samestep.run.identity import Identity, short_digest
from samestep.run.job import Config, Job, Result
from samestep.run.session import describe, weights_sha256
from samestep.run.study.identity import agreed

log = logging.getLogger(__name__)


def serve(job: Job, settings: Settings, link: flower.Link) -> Result:
    if type(link.site) is not int or not 0 <= link.site < client_count(settings):
        raise UserError(f"federation.flower.site={link.site} must be from 0 to {client_count(settings) - 1}.")
    home = Path(str(job.cfg["run"]["dir"] or job.cfg["paths"]["outputs"])).expanduser()
    folder = partial(_site_folder, home)
    flower.serve_site(link, clients(job, settings, range(link.site, link.site + 1), folder)[link.site].handle)
    log.info("The study is finished. This site's models are in %s.", home / f"site{link.site}-*")
    return {"status": "finished", "metrics": {}}


def _site_folder(home: Path, number: int, study: str) -> Path:
    return home / f"site{number}-{short_digest(study)}"  # a digest, since the server's text must name no path


def clients(
    job: Job, settings: Settings, numbers: range, folder: Callable[[int, str], Path]
) -> dict[int, Client]:
    node = job.cfg["dataset"]
    if settings.files and "path" not in node:
        raise UserError(
            f"federation.files takes the place of dataset.path, which {job.chosen('dataset')} lacks."
        )
    whole = None if settings.files else _divisible(job, sources.read(job.cfg))

    def make() -> dict[int, Client]:
        made = {}
        parts = partition(whole.train.members, settings, job.cfg["seed"]) if whole else []
        division = short_digest([list(map(int, part)) for part in parts])
        for number in numbers:
            if whole:
                data = whole.train.subset(parts[number])
                own = node | {"only": data.train.members}
            else:
                own = node | {"path": (settings.files or [])[number]}
                data = _divisible(job, sources.read_alone(own))
            made[number] = _client(job, settings, own, data, partial(folder, number), division)
        return made

    return Ranks.world().together(make)


def _divisible(job: Job, data: Data) -> Data:
    if not hasattr(data.train, "members"):
        raise UserError(f"{job.chosen('dataset')} cannot be divided among clients. See docs/federated.md.")
    return data


def _client(
    job: Job, settings: Settings, dataset: Config, data: Data, folder: Callable[[str], Path], division: str
) -> Client:
    job = copy.deepcopy(job)
    cfg = job.cfg
    cfg["dataset"], common = dataset, agreed(cfg, settings)
    fingerprint = Identity.of(
        {"dataset": dataset, "init_from": None}, data.fingerprint, len(data.train), ""
    ).digest
    on_gpu = devices.accelerator(cfg["trainer"]) == "cuda"
    cfg["trainer"] |= {"devices": [torch.cuda.current_device()] if on_gpu else 1, "num_nodes": 1}
    cfg["trainer"]["use_distributed_sampler"], cfg["loader"]["per_device"] = True, False

    model = build.model(job, data.facts)
    if not hasattr(model, "private"):
        raise UserError(
            f"{type(model).__name__} does not say which tensors belong to a client's sensors, so all would be "
            "sent and averaged. Declare them, as in private = ('sensor_table',), or declare private = ()."
        )
    if cfg["init_from"]:
        # A private row of the file belongs to another sensor, even if the shapes happen to fit.
        path = Path(cfg["init_from"]).expanduser()
        weights = {
            name: value
            for name, value in store.weights_in(store.read(path)).items()
            if not name.startswith(model.private)
        }
        own = {name: value for name, value in model.state_dict().items() if name.startswith(model.private)}
        build.load_weights(model, path, weights | own)
    else:
        model.initialize(data)
    if any(parameter.requires_grad for parameter in model.parameters()):
        batches = build.batches_per_epoch(cfg, len(sources.combination(cfg, data.train)))
        if "monitor" in (build.scheduler(cfg, build.optimizer(cfg, model), batches) or {}):
            raise UserError(f"{job.chosen('scheduler')} does not follow the round. Choose another schedule.")

    def trainer(callbacks: list[pl.Callback], **options: Any) -> pl.Trainer:
        chosen = (cfg.get("callbacks") or {}) if "max_epochs" in options else {}  # anew for each round's fit
        callbacks = [
            *(create(f"callbacks.{name}", node) for name, node in chosen.items() if node),
            *callbacks,
        ]
        quiet = [Journal(Path())]  # callbacks may ask for a logger, and an unopened journal writes nothing
        return build.trainer(cfg | {"trainer": cfg["trainer"] | options}, None, callbacks, quiet, alone=True)

    def export(home: Path, name: str) -> str:
        state = {"format": FORMAT, "resumable": False, "run": describe(job, data)}
        store.write(home / f"{name}.ckpt", {"state_dict": model.state_dict(), KEY: state})
        write_json(home / "client.json", store.plain({"members": data.train.members, "notes": data.notes}))
        return weights_sha256(model.state_dict())

    notes = {
        key: note for key, note in data.notes.items() if isinstance(note, str)
    }  # its numbers stay private
    introduction = {"data": fingerprint, "settings": common, "notes": notes, "partition": division}
    introduction["digest"] = short_digest(introduction)
    return Client(
        model,
        data,
        settings,
        partial(sources.datamodule, cfg),
        trainer,
        folder,
        cfg["trainer"],
        introduction,
        export,
    )
