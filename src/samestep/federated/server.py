"""The server: it picks a round's clients, averages their shared weights and pools their errors."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.config.settings import BestSettings
from samestep.errors import RunError, UserError
from samestep.federated.client import scores_or_nothing
from samestep.federated.messages import Message, Tensors, Transport
from samestep.federated.settings import FederationSettings
from samestep.resume.best import Best
from samestep.resume.state import TrainingState
from samestep.system.devices.seeding import generator

log = logging.getLogger(__name__)
Sums = dict[int, Tensors]  # by client


@dataclass
class Model:
    """The study's model after a round. The clients hold the private parts."""

    round: int
    shared: Tensors
    private_rounds: list[int]  # for each client, the last round in which its training was accepted
    validation: Sums = field(default_factory=dict)


@dataclass
class Study:
    """The server's part of the training state."""

    latest: Model
    best: Model
    needed: list[list[int]] = field(default_factory=list)  # the `private_rounds` that previous.ckpt refers to
    reports: list[dict[str, Any]] = field(default_factory=list)  # the rows of clients.csv
    row: dict[str, Any] | None = None  # the last one of metrics.csv
    done: bool = False  # by early stopping or `max_steps`

    @classmethod
    def of(cls, state: TrainingState) -> "Study":
        assert state.study
        models: dict[str, Any] = {name: Model(**state.study[name]) for name in ("latest", "best")}
        return cls(**state.study | models)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"latest": vars(self.latest), "best": vars(self.best)}


def average(states: Sequence[Tensors], samples: Sequence[int]) -> Tensors:
    """The mean weighted by samples, in float64 and in the clients' order, so it is the same everywhere."""
    mean, shares = {}, [count / sum(samples) for count in samples]
    for name, first in states[0].items():
        terms = [state[name].double() * share for state, share in zip(states, shares, strict=True)]
        total = sum(terms[1:], terms[0])
        mean[name] = (total if first.is_floating_point() else total.round()).to(first.dtype)
    return mean


def introductions(transport: Transport, clients: int, settings: dict[str, object]) -> list[Message]:
    """What every client says of itself, checked against the first one and against the server's `settings`."""
    replies = transport({client: Message({"do": "describe"}) for client in range(clients)})
    for client in range(clients):
        first, reply = replies[0], replies[client]
        if "error" in reply.info:
            raise RunError(f"Client {client} failed before the first round. {reply.info['error']}")
        if name := _misfit(reply.tensors, first.tensors):
            raise UserError(
                f"The tensor {name!r} of client {client} is unlike client 0's. If it belongs to a client "
                "alone, add it to the model's `private`. Otherwise, make the clients' data agree in its shape."
            )
        theirs = reply.info["settings"]
        if differing := [key for key in settings | theirs if settings.get(key) != theirs.get(key)]:
            key = min(differing)
            raise UserError(
                f"Site {client} has {key}={theirs.get(key)!r}, and the server {settings.get(key)!r}."
            )
        for key in ("splits", "notes", "partition"):
            if reply.info[key] != first.info[key]:
                raise UserError(f"Client {client} has {key} {reply.info[key]}, client 0 {first.info[key]}.")
    return [replies[client] for client in range(clients)]


@dataclass
class Server:
    transport: Transport
    clients: list[Message]  # their introductions
    settings: FederationSettings
    best: BestSettings
    score: Callable[[Tensors], dict[str, float]]
    seed: int
    study_id: str
    study: Study

    def clients_without_state(self) -> list[int]:
        """Those that have lost their private part of the latest or the best model."""
        replies = [self._ask(model, do="check") for model in (self.study.latest, self.study.best)]
        return sorted({client for each in replies for client in each if not each[client].info["has_it"]})

    def run_round(self, validates: bool) -> tuple[dict[int, dict[str, Any]], dict[str, float]]:
        """Returns what each of the round's clients reported, and the averaged model's validation scores."""
        study, count = self.study, len(self.clients)
        number, needed = study.latest.round + 1, [study.latest.private_rounds, study.best.private_rounds]
        drawn = generator(self.seed, "clients", number).permutation(count)[: self.settings.per_round(count)]
        replies = self._ask(study.latest, sorted(drawn.tolist()), do="train", round=number)
        reports = {client: reply.info for client, reply in replies.items()}
        samples = [report["samples"] for report in reports.values()]
        shared = average([reply.tensors for reply in replies.values()], samples)
        rounds = [number if k in replies else old for k, old in enumerate(study.latest.private_rounds)]
        study.latest = Model(number, shared, rounds)
        scores = self.validate() if validates else {}
        study.best, study.needed = study.best if validates else study.latest, needed
        study.reports += [{"round": number, "client": client, **report} for client, report in reports.items()]
        out_of_patience = self.best.patience is not None and number - study.best.round >= self.best.patience
        study.done = out_of_patience or any(report["done"] for report in reports.values())
        return reports, scores

    def validate(self) -> dict[str, float]:
        """Score the averaged model, and make it the best if it is."""
        new = self.study.latest.validation = self.sums(self.study.latest, "val")
        old, best = self.study.best.validation, Best(str(self.best.metric), self.best.mode)
        # Under a quorum the two may lack different clients, so compare them on those that both have.
        if common := sorted(new.keys() & old.keys()):
            best.improves(self.pooled({client: old[client] for client in common}), 0)
        if best.improves(self.pooled({client: new[client] for client in common or new}), 1):
            self.study.best = self.study.latest
        return self.pooled(new)

    def sums(self, model: Model, split: str) -> Sums:
        return {client: reply.tensors for client, reply in self._ask(model, do="score", split=split).items()}

    def pooled(self, sums: Sums) -> dict[str, float]:
        """Divides once, after all clients' sums are added: a mean of their RMSEs would be too low."""
        rows = list(sums.values())
        return self.score({name: torch.cat([row[name] for row in rows]) for name in rows[0]})

    def by_client(self, sums: Sums) -> dict[int, dict[str, float]]:
        return {client: scores_or_nothing(self.score, own) for client, own in sums.items()}

    def export(self) -> str:
        """Have each client save its best and last model. Returns a digest of all clients' last weights."""
        self._ask(self.study.best, do="keep", best=True)
        digests = [
            each.info["digest"] for each in self._ask(self.study.latest, do="keep", best=False).values()
        ]
        joined = " ".join(digests)
        return joined if len(self.clients) == 1 else hashlib.sha256(joined.encode()).hexdigest()

    def _ask(self, model: Model, clients: Iterable[int] = (), **info: Any) -> dict[int, Message]:
        """The good replies of some clients, or of all, in their order. Too few of them are an error."""
        study, requests = self.study, {}
        needed = [*study.needed, study.latest.private_rounds, study.best.private_rounds]
        for client in clients or range(len(self.clients)):
            own = {"private_round": model.private_rounds[client], "needed": [each[client] for each in needed]}
            # "as" names the client as it introduced itself, so that one restarted with other data refuses.
            names = {"study": self.study_id, "as": self.clients[client].info["digest"]}
            requests[client] = Message(info | own | names, model.shared)
        replies, number = self.transport(requests), info.get("round", study.latest.round)
        good, failures = {}, []
        for client in requests:
            reply = replies[client]
            problem = reply.info.get("error")
            if not problem and info["do"] == "train" and (name := _misfit(reply.tensors, model.shared)):
                problem = f"Its tensor {name!r} does not fit the model, or is not finite."
            if problem:
                failures.append(f"Client {client} failed in round {number}. {problem}")
            else:
                good[client] = reply
        if len(good) < (self.settings.quorum or len(requests)):
            failures.append("The same command continues. With federation.quorum=N, N answers are enough.")
            raise RunError("\n".join(failures))
        for failure in failures:
            log.warning("%s Going on without it.", failure)
        return good


def _misfit(given: Tensors, expected: Tensors) -> str | None:
    """The name of the first tensor that is missing, spare, of another shape or type, or not finite."""
    for name in sorted(given.keys() | expected.keys()):
        if name not in given or name not in expected:
            return name
        if (given[name].shape, given[name].dtype) != (expected[name].shape, expected[name].dtype):
            return name
        if not given[name].isfinite().all():
            return name
    return None
