"""The server: it picks a round's clients, averages their shared weights and pools their errors."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.data.keys import generator
from samestep.errors import RunError, UserError
from samestep.federated.client import scores_or_nothing
from samestep.federated.messages import Message, Tensors, Transport
from samestep.federated.settings import Settings
from samestep.resume.best import Best

log = logging.getLogger(__name__)
Sums = dict[int, Tensors]  # by client


@dataclass
class Model:
    """The study's model after a round. The clients hold the private parts."""

    round: int
    shared: Tensors
    private_rounds: list[int]  # for each client, the last round in which its training was accepted
    validation: Sums = field(default_factory=dict)


def average(states: Sequence[Tensors], samples: Sequence[int]) -> Tensors:
    """The mean weighted by samples, in float64 and in the clients' order, so it is the same everywhere."""
    mean = {}
    for name, first in states[0].items():
        terms = [
            state[name].double() * (count / sum(samples))
            for state, count in zip(states, samples, strict=True)
        ]
        total = sum(terms[1:], terms[0])
        mean[name] = (total if first.is_floating_point() else total.round()).to(first.dtype)
    return mean


def introductions(transport: Transport, clients: int) -> list[Message]:
    """What every client says of itself, checked against what the first says."""
    replies = transport({client: Message({"do": "describe"}) for client in range(clients)})
    for client in range(clients):
        first, reply = replies[0], replies[client]
        if "error" in reply.info:
            raise RunError(f"Client {client} failed before the first round. {reply.info['error']}")
        if name := _misfit(reply.tensors, first.tensors):
            raise UserError(
                f"The tensor {name!r} of client {client} is unlike client 0's. If it belongs to a client's "
                "sensors, add it to the model's `private`; otherwise give all the same interval and steps."
            )
        for key in ("splits", "notes", "partition"):
            if reply.info[key] != first.info[key]:
                raise UserError(
                    f"Client {client} has the {key} {reply.info[key]}, and client 0 {first.info[key]}."
                )
    return [replies[client] for client in range(clients)]


def pinned(transport: Transport, known: list[Message]) -> Transport:
    """Each request names the client as it introduced itself, so that one restarted otherwise refuses it."""

    def send(requests: dict[int, Message]) -> dict[int, Message]:
        return transport(
            {
                k: Message(each.info | {"as": known[k].info["digest"]}, each.tensors)
                for k, each in requests.items()
            }
        )

    return send


@dataclass
class Server:
    transport: Transport
    settings: Settings
    score: Callable[[Tensors], dict[str, float]]
    metric: str
    mode: str
    seed: int
    study: str
    latest: Model
    best: Model
    needed: list[list[int]] = field(
        default_factory=list
    )  # `private_rounds` that a checkpoint still refers to

    @property
    def clients(self) -> range:
        return range(len(self.latest.private_rounds))

    def train(self) -> dict[int, dict[str, Any]]:
        """One round. Returns what each of its clients reported."""
        number, count = self.latest.round + 1, len(self.clients)
        drawn = generator(self.seed, "clients", number).permutation(count)[: self.settings.per_round(count)]
        replies = self._ask(sorted(drawn.tolist()), self.latest, do="train", round=number)
        samples = [reply.info["samples"] for reply in replies.values()]
        shared = average([reply.tensors for reply in replies.values()], samples)
        rounds = [
            number if client in replies else old for client, old in enumerate(self.latest.private_rounds)
        ]
        self.latest = Model(number, shared, rounds)
        return {client: reply.info for client, reply in replies.items()}

    def validate(self) -> dict[str, float]:
        """Score the averaged model, and make it the best if it is."""
        new = self.latest.validation = self.sums(self.latest, "val")
        scores, old = self.pooled(new), self.best.validation
        # Under a quorum the two may lack different clients, so compare them on those that both have.
        common = sorted(new.keys() & old.keys())
        best = Best(self.metric, self.mode)
        if common:
            best.improves(self.pooled({client: old[client] for client in common}), 0)
        if best.improves(self.pooled({client: new[client] for client in common or new}), 1):
            self.best = self.latest
        return scores

    def sums(self, model: Model, split: str) -> Sums:
        return {
            client: reply.tensors
            for client, reply in self._ask(self.clients, model, do="score", split=split).items()
        }

    def pooled(self, sums: Sums) -> dict[str, float]:
        """Divides once, after all clients' sums are added: a mean of their RMSEs would be too low."""
        rows = list(sums.values())
        return self.score({name: torch.cat([row[name] for row in rows]) for name in rows[0]})

    def by_client(self, sums: Sums) -> dict[int, dict[str, float]]:
        return {client: scores_or_nothing(self.score, own) for client, own in sums.items()}

    def export(self) -> str:
        """Have each client save its best and last model. Returns a digest of all clients' last weights."""
        self._ask(self.clients, self.best, do="keep", best=True)
        digests = [
            reply.info["digest"]
            for reply in self._ask(self.clients, self.latest, do="keep", best=False).values()
        ]
        return (
            digests[0] if len(self.clients) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()
        )

    def _ask(self, clients: Iterable[int], model: Model, **info: Any) -> dict[int, Message]:
        """The good replies, in the clients' order. Too few of them are an error."""
        needed = [*self.needed, self.latest.private_rounds, self.best.private_rounds]
        requests = {}
        for client in clients:
            own = {"private_round": model.private_rounds[client], "needed": [each[client] for each in needed]}
            requests[client] = Message({**info, **own, "study": self.study}, model.shared)
        replies = self.transport(requests)
        good, failures = {}, []
        for client in requests:
            problem = replies[client].info.get("error")
            if (
                not problem
                and info["do"] == "train"
                and (name := _misfit(replies[client].tensors, model.shared))
            ):
                problem = f"Its tensor {name!r} does not fit the model, or is not finite."
            if problem:
                failures.append(
                    f"Client {client} failed in round {info.get('round', self.latest.round)}. {problem}"
                )
            else:
                good[client] = replies[client]
        if len(good) < (self.settings.quorum or len(requests)):
            failures.append("The same command continues. With federation.quorum=N, N answers are enough.")
            raise RunError("\n".join(failures))
        for failure in failures:
            log.warning("%s Going on without it.", failure)
        return good


def _misfit(given: Tensors, expected: Tensors) -> str | None:
    for name in sorted(given.keys() | expected.keys()):
        if name not in given or name not in expected:
            return name
        if (given[name].shape, given[name].dtype) != (expected[name].shape, expected[name].dtype):
            return name
        if not given[name].isfinite().all():
            return name
    return None
