"""The transport for clients on this machine. Every rank runs the server, and some of the clients."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from samestep.data.ranks import Ranks
from samestep.errors import RunError, UserError
from samestep.federated.client import Client
from samestep.federated.messages import Message


@dataclass
class LocalTransport:
    clients: Mapping[int, Client]  # this rank's: those whose number leaves it as the remainder
    ranks: Ranks

    def __call__(self, requests: dict[int, Message]) -> dict[int, Message]:
        queues = [[k for k in requests if k % self.ranks.count == rank] for rank in range(self.ranks.count)]
        replies: dict[int, Message] = {}
        # The ranks meet after each client, so that a stop or an error on one soon reaches all.
        for turn in range(max(map(len, queues))):
            own = {client: requests[client] for client in queues[self.ranks.rank][turn : turn + 1]}
            for some in self.ranks.share(self.ranks.together(partial(self._answer, own))):
                replies |= some
        return replies

    def _answer(self, requests: dict[int, Message]) -> dict[int, Message]:
        replies = {}
        for client, request in requests.items():
            try:
                replies[client] = self.clients[client].handle(request)
            except UserError:
                raise
            except RunError as error:
                replies[client] = Message({"error": str(error)})
        return replies
