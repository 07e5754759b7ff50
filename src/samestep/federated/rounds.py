"""The server's rounds, and their record in the run's folder. In that record, a step is a round."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from samestep.config.build import devices
from samestep.config.build.model import Description
from samestep.config.instantiate import target
from samestep.config.job import Result
from samestep.errors import Stopped, UserError
from samestep.federated.interfaces import optional
from samestep.federated.messages import Message, Transport
from samestep.federated.server import Model, Server, Study
from samestep.federated.settings import FederationSettings
from samestep.reporting import console
from samestep.reporting.history import History, TrainedBatch
from samestep.resume import loading, machine, migrations
from samestep.resume.state import KEY, TrainingState
from samestep.runs.run import Run
from samestep.system import heartbeat, signals
from samestep.system.files import write_csv

log = logging.getLogger(__name__)

REPORT = ("round", "client", "samples", "train_loss", "val_loss", "test_loss")  # the columns of clients.csv


def run_rounds(
    run: Run, settings: FederationSettings, transport: Transport, clients: list[Message]
) -> Result:
    """`clients` are their introductions."""
    best, trainer, first = run.job.settings.best, run.job.settings.trainer, clients[0]
    validates = bool(best.split) and trainer.limit_val_batches != 0
    if validates and "val" not in first.info["splits"]:
        raise UserError(
            "best.split=val, but the data has no val split. Use best.split=null for the last round."
        )
    device = torch.device(devices.accelerator(trainer))
    now = machine.described(device, str(devices.precision(trainer)), run.ranks)
    if run.folder.start:
        checkpoint = loading.load(run.folder.start)
        study = Study.of(saved := TrainingState.of(checkpoint))
        migrations.warn_of_other_noise(checkpoint[KEY], run.job.cfg.get("virtual_devices"))
        machine.warn_of_changes(saved.machine, now)
    else:
        untrained = Model(0, first.tensors, [0] * len(clients))
        study = Study(latest=untrained, best=untrained)
        log.info("Starting %s with %d clients.", run.folder.path, len(clients))
    seed = run.job.settings.seed
    task: Any = target("model", run.job.cfg["model"])
    server = Server(transport, clients, settings, best, task.score_sums, seed, run.folder.id, study)
    run.begin()
    if run.folder.start:
        study = server.study = _study_to_continue(run, server)
    history = History(run.folder.path, run.job.settings.run.trace)
    run.cleanup.callback(history.close)
    unwritten = {"rows": [study.row], "step": study.row["step"]} if study.row else None
    run.ranks.on_rank_zero(lambda: history.open(study.latest.round * settings.local_epochs, 0, unwritten))

    deadline = signals.deadline_in(trainer.max_time)
    while first.info["learns"] and study.latest.round < settings.rounds and not study.done:
        if signal := max(run.ranks.all_gather(signals.requested(deadline))):
            raise Stopped(signal)
        heartbeat.own.step = study.latest.round
        reports, scores = server.run_round(validates)
        study.row, shown = run.ranks.on_rank_zero(partial(_record, run, server, history, reports, scores))
        _save(run, server, now)
        log.info("round %d of %d: %s", study.latest.round, settings.rounds, shown)
    if validates and not study.best.validation:
        server.validate()  # a model without parameters has had no round
    # Saving a round twice would push the one before it out of previous.ckpt.
    _save(run, server, now, is_new=study.latest.round == 0)
    return _finish(run, server, optional(task, "member_name"))


def _study_to_continue(run: Run, server: Server) -> Study:
    """The server's, or that of a round earlier if this makes up for a client's damaged file."""
    study, start = server.study, run.folder.start
    if lacking := server.clients_without_state():
        with suppress(UserError):  # previous.ckpt may be damaged too
            earlier = Study.of(TrainingState.of(loading.read(run.store.previous)))
            if not replace(server, study=earlier).clients_without_state():
                log.warning(
                    f"Client {lacking[0]} has lost its part of the newest round, which is trained again."
                )
                study, start = earlier, run.store.previous
    log.info("Resuming from %s after round %d.", start, study.latest.round)
    return study


def _record(
    run: Run, server: Server, history: History, reports: dict[int, Any], scores: dict[str, float]
) -> Any:
    """Add the round to metrics.csv, and its clients to trace.jsonl. Returns its row, and a line to show."""
    step, own = server.study.latest.round - 1, list(reports.values())
    loss = float(np.average([each["train_loss"] for each in own], weights=[each["samples"] for each in own]))
    epoch, clients = step * server.settings.local_epochs, {"clients": np.array(list(reports))}
    history.step = step
    history.record(TrainedBatch(step, epoch, 0, clients, own[0]["lr"], {"loss": loss}))
    metrics = {f"val/{name}": value for name, value in scores.items()}
    history.log_metrics(metrics)
    history.sync()
    for tracker in run.trackers:
        tracker.log_metrics({"train/loss": loss, **metrics}, step)
    shown = f", {server.best.monitor} {scores[str(server.best.metric)]:.4f}" if scores else ""
    return history.unwritten()["rows"][-1], f"train/loss {loss:.4f}{shown}"


def _save(run: Run, server: Server, hardware: dict[str, str], is_new: bool = True) -> None:
    study, description = server.study, run.described(Description(clients=len(server.clients))).as_dict()
    state = TrainingState(description, machine=hardware, study=study.as_dict())
    with heartbeat.saving():
        if is_new:
            run.store.save(state.added_to({"state_dict": study.latest.shared}))
        run.store.save_best(TrainingState(description).added_to({"state_dict": study.best.shared}))

    def record_progress() -> None:
        write_csv(run.folder.path / "clients.csv", REPORT, study.reports)
        rounds, epochs = study.latest.round, study.latest.round * server.settings.local_epochs
        run.folder.update_result(step=rounds, epoch=epochs, total_steps=server.settings.rounds)

    run.ranks.on_rank_zero(record_progress)


def _finish(run: Run, server: Server, member_name: str) -> Result:
    """Test the best round, once, and write the result."""
    best, first, metric = server.study.best, server.clients[0].info, str(server.best.metric)
    tests = "test" in first["splits"] and run.job.settings.trainer.limit_test_batches != 0
    sizes = [{key: each.info[key] for key in ("members", "samples")} for each in server.clients]
    clients: list[Any] = [size | {"metrics": {}} for size in sizes]
    metrics: dict[str, float] = {}
    notes, worst = dict(first["notes"]), {}
    for split, sums in (("val", best.validation), ("test", server.sums(best, "test") if tests else {})):
        if not sums:
            continue
        metrics |= {f"{split}/{name}": value for name, value in server.pooled(sums).items()}
        scores = {client: own for client, own in server.by_client(sums).items() if metric in own}
        for client, own in scores.items():
            clients[client]["metrics"] |= {f"{split}/{name}": value for name, value in own.items()}
        worst[split] = (max if server.best.mode == "min" else min)(scores, key=lambda k: scores[k][metric])
        metrics[f"{split}/worst_client_{metric}"] = scores[worst[split]][metric]
        if absent := sorted(set(range(len(clients))) - sums.keys()):
            notes[f"clients missing from {split}"] = absent
    chosen = {"metric": server.best.monitor, "mode": server.best.mode, "step": best.round, "split": "val"}
    outcome: Result = {"metrics": metrics, "clients": clients, "worst_client": worst, "notes": notes}
    outcome["best"] = chosen | {"score": metrics[server.best.monitor]} if best.validation else None
    outcome["weights_sha256"] = server.export()

    def finish() -> Result:
        if not run.job.quiet:
            _show_clients(clients, [name for name in metrics if "_" not in name], member_name)
        pictures = {"Error by client": _by_client(clients, metrics, f"test/{metric}")} if tests else {}
        return run.finish(outcome, pictures)

    return run.ranks.on_rank_zero(finish)


def _show_clients(clients: list[dict[str, Any]], names: list[str], member_name: str) -> None:
    rows = [[each["members"], each["samples"], *map(each["metrics"].get, names)] for each in clients]
    columns = ["client", f"{member_name}s", "samples", *names]
    console.table("By client. A step is a round.", columns, ([k, *row] for k, row in enumerate(rows)))


def _by_client(clients: list[dict[str, Any]], pooled: dict[str, float], name: str) -> Figure:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="client", ylabel=name)
    axes.bar(range(len(clients)), [each["metrics"].get(name, np.nan) for each in clients], color="#9ec5e8")
    axes.axhline(pooled[name], color="0.25", linewidth=1, label="pooled")
    axes.set_xticks(range(0, len(clients), 1 + len(clients) // 30))
    figure.legend(loc="outside upper right", frameon=False)
    return figure
