"""Federated training: from the config to clients and a server, and the rounds' record in the run's folder."""

import copy
import csv
import io
import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure

from samestep.data.ranks import Ranks
from samestep.data.splits import Data
from samestep.errors import Stopped, UserError
from samestep.federated import flower
from samestep.federated.client import Client
from samestep.federated.local import LocalTransport
from samestep.federated.messages import Message, Transport
from samestep.federated.partition import client_count, partition
from samestep.federated.server import Model, Server, introductions
from samestep.federated.settings import Settings
from samestep.files import write_json, write_text
from samestep.resume import signals, store
from samestep.resume.journal import Journal
from samestep.resume.losses import Trained
from samestep.resume.store import FORMAT, KEY
from samestep.run import build, checks, console, devices, sources
from samestep.run.create import create, target
from samestep.run.identity import Identity, short_digest
from samestep.run.job import Config, Job, Result, flattened
from samestep.run.session import Session, describe, session, weights_sha256

log = logging.getLogger(__name__)

FIXED = {  # settings that a study cannot honour, with the one value that it accepts
    "resume.path": None,
    "loader.on_bad_sample": "error",
    "trainer.val_check_interval": 1,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.overfit_batches": 0,
}
REPORT = ("round", "client", "samples", "train_loss", "val_loss", "test_loss")  # the columns of clients.csv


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
            return _site(job, settings, link)
        folders: list[Path] = []  # the run's, which is known once the clients have said what their data is
        transport: Transport
        if link:
            transport = held.enter_context(flower.superlink(link, count))
        else:
            own = range(ranks.rank, count, ranks.count)
            clients = _clients(job, settings, own, lambda number, _: folders[0] / "clients" / str(number))
            transport = LocalTransport(clients, ranks)
        known = introductions(transport, count)
        identity = _identity(job.cfg, short_digest([reply.info["data"] for reply in known]))
        for number, reply in enumerate(known):
            ours, theirs = _agreed(identity), reply.info["settings"]
            for key in sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                raise UserError(
                    f"Site {number} has {key}={theirs.get(key)!r}, and the server {ours.get(key)!r}."
                )
        with session(job, identity) as run:
            if run.folder.finished:
                return run.earlier_result()
            folders.append(run.folder.path)
            return _study(run, settings, transport, known)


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


def _identity(cfg: Config, data: str) -> Identity:
    """The rounds count as `trainer.max_epochs`, and so may be raised. `data` covers what the files decide."""
    node = dict(cfg["federation"], max_steps=cfg["trainer"]["max_steps"])  # which cuts a round short for good
    node["remote"] = bool((node.get("flower") or {}).get("address"))
    neutral = ("rounds", "quorum", "clients", "files", "partition_file", "flower")
    return Identity.of(
        cfg | {"federation": {key: node[key] for key in node if key not in neutral}}, data, None, ""
    )


def _agreed(identity: Identity) -> dict[str, Any]:
    """What the server and all sites must set alike. Each site reads its own file in its own way."""
    return {
        key: value for key, value in identity.settings.items() if not key.startswith(("data", "init_from"))
    }


# The clients.


def _site(job: Job, settings: Settings, link: flower.Link) -> Result:
    if type(link.site) is not int or not 0 <= link.site < client_count(settings):
        raise UserError(f"federation.flower.site={link.site} must be from 0 to {client_count(settings) - 1}.")
    home = Path(str(job.cfg["run"]["dir"] or job.cfg["paths"]["outputs"])).expanduser()
    folder = partial(_site_folder, home)
    flower.serve_site(
        link, _clients(job, settings, range(link.site, link.site + 1), folder)[link.site].handle
    )
    log.info("The study is finished. This site's models are in %s.", home / f"site{link.site}-*")
    return {"status": "finished", "metrics": {}}


def _site_folder(home: Path, number: int, study: str) -> Path:
    return home / f"site{number}-{short_digest(study)}"  # a digest, since the server's text must name no path


def _clients(
    job: Job, settings: Settings, numbers: range, folder: Callable[[int, str], Path]
) -> dict[int, Client]:
    node = job.cfg["dataset"]
    if settings.files and "path" not in node:
        raise UserError(
            f"federation.files takes the place of dataset.path, which {job.chosen('dataset')} lacks."
        )
    whole = None if settings.files else _divisible(job, sources.read(job.cfg))

    def make() -> dict[int, Client]:
        clients = {}
        parts = partition(whole.train.members, settings, job.cfg["seed"]) if whole else []
        for number in numbers:
            if whole:
                data = whole.train.subset(parts[number])
                own = node | {"only": data.train.members}
            else:
                own = node | {"path": (settings.files or [])[number]}
                data = _divisible(job, sources.read_alone(own))
            clients[number] = _client(job, settings, own, data, partial(folder, number))
        return clients

    return Ranks.world().together(make)


def _divisible(job: Job, data: Data) -> Data:
    if not hasattr(data.train, "members"):
        raise UserError(f"{job.chosen('dataset')} cannot be divided among clients. See docs/federated.md.")
    return data


def _client(
    job: Job, settings: Settings, dataset: Config, data: Data, folder: Callable[[str], Path]
) -> Client:
    job = copy.deepcopy(job)
    cfg = job.cfg
    cfg["dataset"], agreed = dataset, _agreed(_identity(cfg, "none"))
    fingerprint = Identity.of(
        {"dataset": dataset, "init_from": None}, data.fingerprint, len(data.train), ""
    ).digest
    on_gpu = devices.accelerator(cfg["trainer"]) == "cuda"
    cfg["trainer"] |= {"devices": [torch.cuda.current_device()] if on_gpu else 1, "num_nodes": 1}
    cfg["trainer"]["use_distributed_sampler"], cfg["loader"]["per_device"] = True, False

    model = build.model(job, data.facts)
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
    introduction = {"data": fingerprint, "settings": agreed, "notes": notes}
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


# The server.


def _study(run: Session, settings: Settings, transport: Transport, known: list[Message]) -> Result:
    cfg, best, first = run.job.cfg, run.job.cfg["best"], known[0]
    validates = bool(best["split"]) and cfg["trainer"]["limit_val_batches"] != 0
    if validates and "val" not in first.info["splits"]:
        raise UserError(
            "best.split=val, but the data has no val split. Use best.split=null for the last round."
        )
    fresh = vars(Model(0, first.tensors, [0] * len(known)))
    state: dict[str, Any] = {
        "latest": fresh,
        "best": fresh,
        "needed": [],
        "reports": [],
        "row": None,
        "done": False,
    }
    if run.folder.start:
        state = store.load(run.folder.start)[KEY]["study"]
        log.info("Resuming from %s after round %d.", run.folder.start, state["latest"]["round"])
    else:
        log.info("Starting %s with %d clients.", run.folder.path, len(known))
    score = target("model", cfg["model"]).score_sums  # type: ignore[attr-defined]
    models = Model(**state["latest"]), Model(**state["best"])
    server = Server(
        transport,
        settings,
        score,
        best["metric"],
        best["mode"],
        cfg["seed"],
        run.folder.id,
        *models,
        state["needed"],
    )
    run.begin()
    journal = Journal(run.folder.path, cfg["run"]["trace"])
    run.held.callback(journal.close)
    run.ranks.on_leader(lambda: journal.open(server.latest.round * settings.local_epochs, 0, state["row"]))
    deadline = time.monotonic() + (checks.seconds(cfg["trainer"]["max_time"]) or float("inf"))

    while first.info["learns"] and server.latest.round < settings.rounds and not state["done"]:
        if stop := max(
            run.ranks.share(signals.requested() or signal.SIGTERM * (time.monotonic() > deadline))
        ):
            raise Stopped(stop)
        before = [server.latest.private_rounds, server.best.private_rounds]
        reports = server.train()
        scores = server.validate() if validates else {}
        server.best, server.needed = server.best if validates else server.latest, before  # for previous.ckpt
        stale = server.latest.round - server.best.round >= (best["patience"] or float("inf"))
        state["done"] = stale or any(report["done"] for report in reports.values())
        state["reports"] += [
            {"round": server.latest.round, "client": k, **report} for k, report in reports.items()
        ]
        run.ranks.on_leader(partial(_record, run, server, journal, state, reports, scores))
    if validates and not server.best.validation:
        server.validate()  # a model without parameters
    run.ranks.on_leader(partial(_save, run, server, state))
    return _finish(run, server, known)


def _record(
    run: Session,
    server: Server,
    journal: Journal,
    state: dict[str, Any],
    reports: dict[int, Any],
    scores: dict[str, float],
) -> None:
    """A round is a step of `metrics.csv`, from 0, and a line of `trace.jsonl` that lists its clients."""
    step, own = server.latest.round - 1, list(reports.values())
    loss = float(
        np.average([report["train_loss"] for report in own], weights=[report["samples"] for report in own])
    )
    epoch = step * server.settings.local_epochs
    journal.record(
        Trained(step, epoch, 0, {"clients": np.array(list(reports))}, own[0]["lr"], {"loss": loss}), True
    )
    journal.step = step
    metrics = {f"val/{name}": value for name, value in scores.items()}
    journal.log_metrics(metrics)
    journal.sync()
    for logger in run.loggers:
        logger.log_metrics({"train/loss": loss, **metrics}, step)
    state["row"] = journal.latest(step)
    _save(run, server, state)
    shown = f", val/{server.metric} {scores[server.metric]:.4f}" if scores else ""
    log.info("round %d of %d: train/loss %.4f%s", step + 1, server.settings.rounds, loss, shown)


def _save(run: Session, server: Server, state: dict[str, Any]) -> None:
    state |= {"latest": vars(server.latest), "best": vars(server.best), "needed": server.needed}
    about = {
        "format": FORMAT,
        "resumable": False,
        "run": {"id": run.folder.id, "clients": len(server.clients)},
    }
    run.folder.checkpoints.save({"state_dict": server.latest.shared, KEY: about | {"study": state}})
    store.write(run.folder.checkpoints.best, {"state_dict": server.best.shared, KEY: about})
    text = io.StringIO()
    csv.writer(text).writerows([REPORT, *([report[key] for key in REPORT] for report in state["reports"])])
    write_text(run.folder.path / "clients.csv", text.getvalue())
    rounds = server.latest.round
    run.folder.update_result(
        step=rounds, epoch=rounds * server.settings.local_epochs, total_steps=server.settings.rounds
    )


def _finish(run: Session, server: Server, known: list[Message]) -> Result:
    """Test the best round, once."""
    tests = "test" in known[0].info["splits"] and run.job.cfg["trainer"]["limit_test_batches"] != 0
    splits = {"val": server.best.validation, "test": server.sums(server.best, "test") if tests else {}}
    clients: list[Any] = [
        {key: reply.info[key] for key in ("members", "samples")} | {"metrics": {}} for reply in known
    ]
    metrics: dict[str, float] = {}
    notes, worst = dict(known[0].info["notes"]), {}
    for split, sums in splits.items():
        if not sums:
            continue
        metrics |= {f"{split}/{name}": value for name, value in server.pooled(sums).items()}
        scores = {client: own for client, own in server.by_client(sums).items() if server.metric in own}
        for client, own in scores.items():
            clients[client]["metrics"] |= {f"{split}/{name}": value for name, value in own.items()}
        worst[split] = (max if server.mode == "min" else min)(scores, key=lambda k: scores[k][server.metric])
        metrics[f"{split}/worst_client_{server.metric}"] = scores[worst[split]][server.metric]
        if absent := sorted(set(server.clients) - sums.keys()):
            notes[f"clients missing from {split}"] = absent
    chosen = f"val/{server.metric}"
    best = {"metric": chosen, "mode": server.mode, "step": server.best.round, "split": "val"}
    outcome: Result = {"metrics": metrics, "clients": clients, "worst_client": worst, "notes": notes}
    outcome |= {
        "best": best | {"score": metrics[chosen]} if chosen in metrics else None,
        "weights_sha256": server.export(),
    }

    def finish() -> Result:
        names = [name for name in metrics if "_" not in name]
        rows = [
            [k, own["members"], own["samples"], *map(own["metrics"].get, names)]
            for k, own in enumerate(clients)
        ]
        if not run.job.quiet:
            console.table("By client. A step is a round.", ["client", "sensors", "samples", *names], rows)
        pictures = {"Error by client": _by_client(clients, metrics, f"test/{server.metric}")} if tests else {}
        return run.finish(outcome, pictures)

    return run.ranks.on_leader(finish)


def _by_client(clients: list[dict[str, Any]], pooled: dict[str, float], name: str) -> Figure:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="client", ylabel=name)
    axes.bar(
        range(len(clients)), [client["metrics"].get(name, np.nan) for client in clients], color="#9ec5e8"
    )
    axes.axhline(pooled[name], color="0.25", linewidth=1, label="pooled")
    axes.set_xticks(range(0, len(clients), 1 + len(clients) // 30))
    figure.legend(loc="outside upper right", frameon=False)
    return figure
