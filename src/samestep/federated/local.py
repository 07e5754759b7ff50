"""The transport for clients on this machine. Every rank runs the server, and some of the clients."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from samestep.errors import RunError, UserError
from samestep.federated.client import Client
from samestep.federated.messages import Message
from samestep.system.devices.ranks import Ranks


@dataclass
class LocalTransport:
    clients: Mapping[int, Client]  # this rank's: client k is on rank k % world_size
    ranks: Ranks

    def __call__(self, requests: dict[int, Message]) -> dict[int, Message]:
        world_size = self.ranks.world_size
        queues = [[k for k in requests if k % world_size == rank] for rank in range(world_size)]
        replies: dict[int, Message] = {}
        # The ranks all-gather after each client, so that a stop or an error on one soon reaches all.
        for turn in range(max(map(len, queues))):
            own = {client: requests[client] for client in queues[self.ranks.rank][turn : turn + 1]}
            for some in self.ranks.all_gather(self.ranks.on_all(partial(self._answer, own))):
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
