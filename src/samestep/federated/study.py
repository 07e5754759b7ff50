"""A federated study, from the config to its clients, their transport and the run's folder."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from samestep.config.build.data import read_data, read_dataset
from samestep.config.fields import parse
from samestep.config.instantiate import target
from samestep.config.job import Job, Result
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.federated import flower
from samestep.federated.client import Client
from samestep.federated.interfaces import Divisible, optional
from samestep.federated.local import LocalTransport
from samestep.federated.messages import Transport
from samestep.federated.partition import client_count, partition
from samestep.federated.rounds import run_rounds
from samestep.federated.server import introductions
from samestep.federated.settings import FederationSettings
from samestep.runs.contents import of_inputs
from samestep.runs.identity import Identity, counted, identifying_settings
from samestep.runs.run import claim_run
from samestep.system.checksums import short_digest
from samestep.system.devices.ranks import Ranks
from samestep.system.nodes import Config, flattened
from samestep.system.urls import url_of

log = logging.getLogger(__name__)

FIXED = {  # settings that a study cannot honour, with the one value that it accepts
    "resume.path": None,
    "resume.fork": None,
    "resume.skip_steps": None,
    "resume.keep_every_n_steps": None,
    "best.keep": 1,
    "trainer.fsdp": False,
    "loader.on_bad_sample": "error",
    "trainer.val_check_interval": 1,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.overfit_batches": 0,
}


def train_federated(job: Job) -> Result:
    """Every rank runs this. Each runs the server, and its share of the clients."""
    settings, ranks = settings_of(job), Ranks.world()
    job = job.changed(trainer={"max_epochs": settings.rounds * settings.local_epochs})  # a schedule's span
    count = settings.clients
    assert count
    with ExitStack() as cleanup:
        # Rounding depends on the number of threads, which must not follow the number of devices.
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if settings.flower.site is not None:
            return _serve_site(job, settings, settings.flower.site)

        def client_folder(number: int, study_id: str) -> Path:
            return run.folder.path / "clients" / str(number)  # called only once `run` is claimed below

        transport: Transport
        if settings.flower.address:
            transport = cleanup.enter_context(flower.superlink(settings.flower, count))
        else:
            own = range(ranks.rank, count, ranks.world_size)
            transport = LocalTransport(_clients(job, settings, own, client_folder), ranks)
        # The server reads no data, so the clients' digests of theirs identify the study.
        clients = introductions(transport, count, agreed_settings(job, settings))
        data = short_digest([client.info["data"] for client in clients])
        contents = ranks.on_rank_zero(lambda: of_inputs(job))
        identity = Identity.of(_identifying_config(job, settings), data, None, "", contents=contents)
        with claim_run(job, identity) as run:
            if run.folder.finished:
                return run.earlier_result()
            return run_rounds(run, settings, transport, clients)


def settings_of(job: Job) -> FederationSettings:
    """The checked `federation` settings, with `clients` filled in."""
    node = {key: value for key, value in job.cfg["federation"].items() if (key, value) != ("flower", None)}
    settings, task = parse(FederationSettings, node, "federation."), target("model", job.cfg["model"])
    if not hasattr(task, "score_sums"):
        raise UserError(
            f"{job.chosen('model')} cannot be federated: it has no score_sums() to pool the metrics. "
            "Use federation=none, or see samestep/federated/interfaces.py for what a task needs."
        )
    for key, value in flattened(job.cfg):
        if value != FIXED.get(key.removesuffix(".0"), value) or (key, value) == ("best.split", "test"):
            raise UserError(f"{key}={value} does not go with {job.chosen('federation')}. Leave it out.")
    if count := job.settings.virtual_devices:
        raise UserError(
            f"virtual_devices={count} does not go with {job.chosen('federation')}, whose clients each train on "
            "one device. Leave it out."
        )
    if any(override.startswith("trainer.max_epochs=") for override in job.overrides):
        log.warning("trainer.max_epochs is not used: a study lasts federation.rounds x local_epochs.")
    if settings.flower.address and Ranks.world().world_size > 1:
        raise UserError("Under Flower, the server and each site use one device. Leave trainer.devices out.")
    count = client_count(settings, optional(task, "member_name"))
    if (settings.quorum or 0) > (asked := settings.per_round(count)):
        raise UserError(f"federation.quorum={settings.quorum} is more than a round's {asked} clients.")
    if (settings.flower.site or 0) >= count:
        raise UserError(f"federation.flower.site={settings.flower.site} must be from 0 to {count - 1}.")
    return replace(settings, clients=count)


def _identifying_config(job: Job, settings: FederationSettings) -> Config:
    # `max_steps` cuts a round short for good, so unlike in central training it may not be raised.
    more = {"max_steps": job.settings.trainer.max_steps, "remote": bool(settings.flower.address)}
    return job.cfg | {"federation": counted(job.cfg["federation"], FederationSettings) | more}


def agreed_settings(job: Job, settings: FederationSettings) -> dict[str, object]:
    """What the server and all sites must set alike."""
    chosen = identifying_settings(_identifying_config(job, settings), "none", None)
    keys = optional(target("model", job.cfg["model"]), "agreed_dataset_keys")
    agreed = {f"dataset.{key}": chosen.get(f"dataset.{key}") for key in keys}
    agreed |= {key: value for key, value in chosen.items() if not key.startswith(("data", "init_from"))}
    return agreed | {"federation.clients": settings.clients}


def _serve_site(job: Job, settings: FederationSettings, site: int) -> Result:
    home = job.settings.run.dir or job.settings.paths.outputs
    if url := url_of(home):
        raise UserError(
            f"A site keeps its models on its own disk, and not in {url}. Set run.dir to a folder."
        )

    def site_folder(number: int, study_id: str) -> Path:
        # A digest, since the server's text must name no path.
        return home / f"site{number}-{short_digest(study_id)}"

    (client,) = _clients(job, settings, range(site, site + 1), site_folder).values()
    flower.serve_site(settings.flower, client.handle)
    log.info("The study is finished. This site's models are in %s.", home / f"site{site}-*")
    return {"status": "finished", "metrics": {}}


def _clients(
    job: Job, settings: FederationSettings, numbers: range, folder: Callable[[int, str], Path]
) -> dict[int, Client]:
    """Each has a file of its own, or a part of the one data set."""
    node, agreed = job.cfg["dataset"], agreed_settings(job, settings)
    if settings.files and "path" not in node:
        raise UserError(
            f"federation.files takes the place of dataset.path, which {job.chosen('dataset')} lacks."
        )
    whole = None if settings.files else _divisible(job, read_data(job)).train
    member_name = optional(target("model", job.cfg["model"]), "member_name")

    def build_all() -> dict[int, Client]:
        parts = partition(whole.members, settings, job.settings.seed, member_name) if whole else []
        about = {"settings": agreed, "partition": short_digest([list(map(int, part)) for part in parts])}
        clients = {}
        for number in numbers:
            if whole:
                data = whole.subset(parts[number])
                own = node | {"only": data.train.members}
            else:
                own = node | {"path": (settings.files or [])[number]}
                with job.under_its_defaults():
                    data = _divisible(job, read_dataset(own))
            own_job = replace(job, cfg=job.cfg | {"dataset": own})
            clients[number] = Client(own_job, settings, data, partial(folder, number), about)
        return clients

    return Ranks.world().on_all(build_all)


def _divisible(job: Job, data: Data) -> Data:
    if not isinstance(data.train, Divisible):
        raise UserError(
            f"{job.chosen('dataset')} cannot be divided among clients. See samestep/federated/interfaces.py."
        )
    return data
