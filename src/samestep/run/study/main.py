"""Federated training: from the config to a transport, and to the folder of the study."""

import logging
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import torch

from samestep.data.ranks import Ranks
from samestep.errors import UserError
from samestep.federated import flower
from samestep.federated.local import LocalTransport
from samestep.federated.messages import Transport
from samestep.federated.partition import client_count
from samestep.federated.server import introductions, pinned
from samestep.federated.settings import Settings
from samestep.run.create import target
from samestep.run.identity import short_digest
from samestep.run.job import Job, Result, flattened
from samestep.run.session import session
from samestep.run.study import rounds, sites
from samestep.run.study.identity import agreed, identity_of

log = logging.getLogger(__name__)

FIXED = {  # settings that a study cannot honour, with the one value that it accepts
    "resume.path": None,
    "loader.on_bad_sample": "error",
    "trainer.val_check_interval": 1,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.overfit_batches": 0,
}


def run(job: Job) -> Result:
    settings, link = _settings(job)
    ranks, count = Ranks.world(), client_count(settings)
    if (settings.quorum or 0) > settings.per_round(count):
        raise UserError(
            f"federation.quorum={settings.quorum} is more than a round's {settings.per_round(count)} clients."
        )
    with ExitStack() as held:
        # Rounding depends on the number of threads, which must not follow the number of devices.
        held.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if link and link.site is not None:
            return sites.serve(job, settings, link)
        folders: list[Path] = []  # the run's, which is known once the clients have said what their data is
        transport: Transport
        if link:
            transport = held.enter_context(flower.superlink(link, count))
        else:
            own = range(ranks.rank, count, ranks.count)
            clients = sites.clients(
                job, settings, own, lambda number, _: folders[0] / "clients" / str(number)
            )
            transport = LocalTransport(clients, ranks)
        known = introductions(transport, count)
        identity = identity_of(job.cfg, short_digest([reply.info["data"] for reply in known]))
        for number, reply in enumerate(known):
            ours, theirs = agreed(job.cfg, settings), reply.info["settings"]
            for key in sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                raise UserError(
                    f"Site {number} has {key}={theirs.get(key)!r}, and the server {ours.get(key)!r}."
                )
        with session(job, identity) as run:
            if run.folder.finished:
                return run.earlier_result()
            folders.append(run.folder.path)
            return rounds.conduct(run, settings, pinned(transport, known), known)


def _settings(job: Job) -> tuple[Settings, flower.Link | None]:
    cfg, node = job.cfg, dict(job.cfg["federation"])
    link = node.pop("flower", None) or {}
    for given, kind, prefix in ((node, Settings, "federation"), (link, flower.Link, "federation.flower")):
        for key in given.keys() - {field.name for field in fields(kind)}:
            raise UserError(f"{prefix}.{key} is not a setting. See conf/federation/fedavg.yaml.")
    settings = Settings(**node)
    if not hasattr(target("model", cfg["model"]), "score_sums"):
        raise UserError(
            f"{job.chosen('model')} cannot be federated: it has no score_sums() to pool the metrics. "
            "Use federation=none, or see docs/federated.md for what a task needs."
        )
    for key, value in flattened(cfg):
        if value != FIXED.get(key, value) or (key, value) == ("best.split", "test"):
            raise UserError(f"{key}={value} does not go with {job.chosen('federation')}. Leave it out.")
    if any(override.startswith("trainer.max_epochs=") for override in job.overrides):
        log.warning(
            "trainer.max_epochs is not used: a study lasts federation.rounds x federation.local_epochs."
        )
    cfg["trainer"]["max_epochs"] = settings.rounds * settings.local_epochs  # which is what a schedule spans
    if link.get("address") is None and link.get("site") is None:
        return settings, None
    if Ranks.world().count > 1:
        raise UserError("Under Flower, the server and each site use one device. Leave trainer.devices out.")
    return settings, flower.Link(**link)
