"""The server's rounds, and their record in the run's folder."""

import csv
import io
import logging
import signal
import time
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from samestep.errors import Stopped, UserError
from samestep.federated.messages import Message, Transport
from samestep.federated.server import Model, Server
from samestep.federated.settings import Settings
from samestep.files import write_text
from samestep.resume import signals, store
from samestep.resume.journal import Journal
from samestep.resume.losses import Trained
from samestep.resume.store import FORMAT, KEY
from samestep.run import checks, console
from samestep.run.create import target
from samestep.run.job import Result
from samestep.run.session import Session

log = logging.getLogger(__name__)

REPORT = ("round", "client", "samples", "train_loss", "val_loss", "test_loss")  # the columns of clients.csv


def conduct(run: Session, settings: Settings, transport: Transport, known: list[Message]) -> Result:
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
