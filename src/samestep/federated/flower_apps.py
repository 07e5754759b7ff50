"""The Flower app. Flower runs it in processes of its own, where it only relays messages.

The study and each site stay in the processes that their users started, with their data loaded, and talk to
this app through a socket in a private folder. A message is a pair of JSON text and named arrays.
"""

import json
import os
import time
from multiprocessing.connection import Client
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

Packet = tuple[str, dict[str, Any]]
server = ServerApp()
client = ClientApp()


def pack(packet: Packet) -> RecordDict:
    arrays = ArrayRecord({name: Array(values) for name, values in packet[1].items()})
    return RecordDict({"info": ConfigRecord({"json": packet[0]}), "arrays": arrays})


def unpack(content: RecordDict) -> Packet:
    arrays = content.array_records["arrays"]
    return str(content.config_records["info"]["json"]), {name: arrays[name].numpy() for name in arrays}


@client.query()
def identify(message: Message, context: Context) -> Message:
    return Message(pack((os.environ["SAMESTEP_SITE"], {})), reply_to=message)


@client.train()
def relay(message: Message, context: Context) -> Message:
    with Client(os.environ["SAMESTEP_SOCKET"]) as site:
        site.send(unpack(message.content))
        return Message(pack(site.recv()), reply_to=message)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    with Client(os.environ["SAMESTEP_SOCKET"]) as study:
        sites = _Sites(grid, study.recv())
        while True:
            try:
                requests, timeout = study.recv()
            except EOFError:
                return
            study.send(sites.exchange(requests, timeout))


class _Sites:
    """Knows which node is which site. Without keys, a site that was restarted comes back as a new node."""

    def __init__(self, grid: Grid, registered: list[int]) -> None:
        self.grid, self.registered = grid, registered  # by site, the node that has its key
        self.nodes: dict[int, int] = {}  # by site
        self.asked: dict[int, str] = {}  # by node, the id of the question who it is
        self.mistaken: dict[int, int] = {}  # by the site that a key is for, the one that its holder names
        self.unanswered: set[str] = set()

    def exchange(self, requests: dict[int, Packet], timeout: float) -> dict[int, Packet]:
        deadline = time.monotonic() + timeout
        sent: dict[int, tuple[int, str]] = {}  # by site, the node and the message's id
        replies: dict[int, Packet] = {}
        while len(replies) < len(requests) and time.monotonic() < deadline:
            online = self._look()
            for site in requests.keys() - replies.keys():
                node = self.nodes.get(site)
                if site in self.mistaken:
                    replies[site] = _failure(
                        f"The holder of its key says that it is site {self.mistaken[site]}."
                    )
                elif node is not None and node not in online:
                    replies[site] = _failure("Its SuperNode is offline.")
                elif node is not None and sent.get(site, (None,))[0] != node:
                    request = Message(pack(requests[site]), node, "train", ttl=timeout)
                    (message,) = self.grid.push_messages([request])
                    sent[site] = node, message
            waiting = {message: site for site, (_, message) in sent.items() if site not in replies}
            if waiting:
                for reply in self.grid.pull_messages(list(waiting)):
                    site = waiting[reply.metadata.reply_to_message_id]
                    failure = reply.has_error() and _failure(f"Flower says: {reply.error.reason!r}")
                    replies[site] = failure or unpack(reply.content)
            time.sleep(0.2)
        late = _failure(f"It gave no answer within federation.flower.timeout={timeout} seconds.")
        return {site: replies.get(site, late) for site in requests}

    def _look(self) -> set[int]:
        online = set(self.grid.get_node_ids())
        for node in online - self.asked.keys():
            (self.asked[node],) = self.grid.push_messages([Message(pack(("", {})), node, "query")])
            self.unanswered.add(self.asked[node])
        if not self.unanswered:
            return online
        for reply in self.grid.pull_messages(list(self.unanswered)):
            self.unanswered.remove(reply.metadata.reply_to_message_id)
            if not reply.has_error():
                site, node = int(unpack(reply.content)[0]), reply.metadata.src_node_id
                if not self.registered or self.registered[site : site + 1] == [node]:
                    self.nodes[site] = node
                else:
                    self.mistaken[self.registered.index(node)] = site
        return online


def _failure(reason: str) -> Packet:
    return json.dumps({"error": reason}), {}
