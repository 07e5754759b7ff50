"""The transport for clients on other machines: a SuperLink beside the study, and a SuperNode at each site."""

import base64
import json
import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from samestep.errors import RunError, UserError
from samestep.federated.messages import Message, Transport
from samestep.federated.settings import FlowerSettings
from samestep.system import signals
from samestep.system.files import folder_for_sockets

log = logging.getLogger(__name__)

OUTBOUND_OFF = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
APP = """
[project]
name = "samestep"
version = "1.0.0"
[tool.flwr.app]
publisher = "samestep"
components = {serverapp = "flower_apps:server", clientapp = "flower_apps:client"}
"""
# Runs a command, and ends its whole process group when it exits or when our end of its input closes. That
# happens however this process dies, so no SuperLink is left holding the port.
TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & "$@"; kill -KILL 0'


def _trust(link: FlowerSettings) -> list[str]:
    """The flags with which a site and the server prove to each other who they are."""
    if link.insecure:
        return ["--insecure"]
    return [
        f"--root-certificates={_absolute(link.ca_certificate)}",
        f"--auth-supernode-private-key={_absolute(link.site_key)}",
    ]


def _public_keys(link: FlowerSettings, clients: int) -> list[str]:
    """The sites', as their requests spell them."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    if link.insecure:
        return []
    keys = []
    for path in link.site_keys or ():
        try:
            key = serialization.load_ssh_public_key(Path(path).read_bytes().strip())
        except (ValueError, UnsupportedAlgorithm):
            raise UserError(
                f"{path} in federation.flower.site_keys is no .pub file of ssh-keygen's."
            ) from None
        pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        keys.append(base64.b64encode(pem).decode())
    if not len(set(keys)) == len(keys) == clients:
        raise UserError(
            f"federation.flower.site_keys={link.site_keys} needs another key for each of {clients} sites."
        )
    return keys


def _absolute(path: Path | None) -> str:
    return str(Path(str(path)).absolute())


@contextmanager
def superlink(link: FlowerSettings, clients: int) -> Iterator[Transport]:
    """Start a SuperLink with the relaying app, and yield the way to the sites."""
    host, port = str(link.address).split(":")
    try:
        socket.create_server((host, int(port))).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on federation.flower.address={link.address}: {error.strerror}."
        ) from None
    keys = _public_keys(link, clients)
    own_port = _free_port()
    own_address = f"127.0.0.1:{own_port}"

    with ExitStack() as cleanup:
        flower = _Flower(
            cleanup, SAMESTEP_SITE_KEYS=json.dumps(keys), SAMESTEP_SUPERLINK=f"http://{own_address}"
        )
        (app := flower.home / "app").mkdir()
        (app / "pyproject.toml").write_text(APP)
        shutil.copy(Path(__file__).with_name("flower_apps.py"), app)
        (flower.home / "config.toml").write_text(
            f'[superlink.study]\naddress = "{own_address}"\ninsecure = true\n'
        )
        # The app's runner is started here, since one that the SuperLink starts leaves its process group.
        (flower.home / "secret").write_text(secrets.token_hex())
        inside = ("--insecure", f"--superexec-auth-secret-file={flower.home / 'secret'}")
        flower.start(
            "flower-superlink", "--host=127.0.0.1", f"--port={own_port}", "--isolation=process", *inside
        )
        flower.until(lambda: _listens("127.0.0.1", own_port), "The SuperLink did not start")
        flower.start("flower-superexec", f"--runtime-api-address={own_address}", *inside)
        nodes = [flower.register(Path(path)) for path in link.site_keys or () if keys]
        flower.ask("Cannot submit the study", "run", str(app))
        tls = (
            [f"--ssl-certfile={_absolute(link.certificate)}", f"--ssl-keyfile={_absolute(link.key)}"]
            if keys
            else []
        )
        where = (f"--app-dir={Path(__file__).parent}", f"--host={host}", f"--port={port}")
        flower.start("uvicorn", "--factory", "gate:app", "--log-level=warning", *where, *tls)
        flower.until(
            lambda: _listens(host, int(port)),
            f"Cannot serve {link.address}. Check the certificate and its key",
        )
        flower.until(lambda: wait([flower.listener], 0.2), "Flower did not start the study's app")
        relay = cleanup.enter_context(flower.accept())
        relay.send(nodes)
        log.info("Waiting for %d sites at %s.", clients, link.address)

        def exchange(requests: dict[int, Message], timeout: float = link.timeout) -> dict[int, Message]:
            try:
                relay.send(({site: _encode(request) for site, request in requests.items()}, timeout))
                flower.until(lambda: relay.poll(0.2), "The SuperLink went quiet", timeout + 60)
                return {site: _decode(packet) for site, packet in relay.recv().items()}
            except (EOFError, ConnectionError):
                raise flower.failure("Flower ended the study's app") from None

        yield exchange
        exchange({site: Message({"do": "leave"}) for site in range(clients)}, 15)


def serve_site(link: FlowerSettings, handle: Callable[[Message], Message]) -> None:
    """Answer the server until its study is finished. The site outlasts a server that stops and resumes."""
    log.info("Site %d is connecting to %s.", link.site, link.address)
    with ExitStack() as cleanup:
        flower = _Flower(cleanup, SAMESTEP_SITE=str(link.site))
        pause = 0  # grows while no SuperNode gets through
        while True:
            flower.start(
                "flower-supernode", f"--superlink={link.address}", *_trust(link), f"--port={_free_port()}"
            )
            while flower.running():
                if wait([flower.listener], 0.2):
                    pause = 0
                    if _answer(flower.accept(), handle) == "leave":
                        time.sleep(3)  # for the SuperNode to pass the reply on
                        return
            if not pause:
                advice = "If the server is up, check federation.flower.address, .ca_certificate and .site_key"
                log.warning("%s", flower.failure(f"No connection; trying on. {advice}"))
            pause = min(pause + 2, 30)
            time.sleep(pause)


def _answer(relay: Connection, handle: Callable[[Message], Message]) -> str | None:
    with relay, suppress(EOFError, ConnectionError):
        request = _decode(relay.recv())
        action = request.info.get("do")
        try:
            reply = Message({}) if action == "leave" else handle(request)
        except Exception as error:
            # The text may quote the site's data or paths, so it stays here.
            log.error("Cannot %s: %s", action, error, exc_info=not isinstance(error, RunError))
            reply = Message({"error": f"It raised {type(error).__name__}; the site's own output says why."})
        if action == "train" and "error" not in reply.info:
            log.info("round %d: train loss %.4f", request.info["round"], reply.info["train_loss"])
        relay.send(_encode(reply))
        return action
    return None


class _Flower:
    """Flower's programs, with a private home that holds their log and the socket for the app."""

    def __init__(self, cleanup: ExitStack, **variables: str) -> None:
        self.cleanup = cleanup
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        home = tempfile.TemporaryDirectory(dir=folder_for_sockets(), ignore_cleanup_errors=True)
        self.home = Path(cleanup.enter_context(home))
        self.log = self.home / "log"
        self.listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(self.home / "socket"))
        self.listener.listen()
        self.env = os.environ | OUTBOUND_OFF | variables
        self.env |= {"FLWR_HOME": str(self.home), "SAMESTEP_SOCKET": str(self.home / "socket")}
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])

    def start(self, *command: str) -> None:
        with self.log.open("ab") as output:
            options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                ["sh", "-c", TETHER, "sh", *command], env=self.env, start_new_session=True, **options
            )
        self.processes[command[0]] = self.cleanup.enter_context(process)

    def ask(self, problem: str, *command: str) -> dict[str, Any]:
        """The SuperLink's answer to Flower's command line."""
        with self.log.open("ab") as output:
            line = ["flwr", *command, "study", "--format=json"]
            printed = subprocess.run(line, env=self.env, stdout=subprocess.PIPE, stderr=output).stdout
            with suppress(ValueError):
                if (answer := json.loads(printed)).get("success"):
                    return answer
            output.write(printed)
        raise self.failure(problem)

    def register(self, key: Path) -> int:
        """The node that the holder of this public key will be."""
        return int(self.ask("Cannot register a site", "supernode", "register", _absolute(key))["node-id"])

    def running(self) -> bool:
        signals.raise_if_requested()
        return all(process.poll() is None for process in self.processes.values())

    def until(self, ready: Callable[[], object], problem: str, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            if not self.running() or time.monotonic() > deadline:
                raise self.failure(problem)

    def accept(self) -> Connection:
        return Connection(self.listener.accept()[0].detach())

    def failure(self, problem: str) -> RunError:
        lines = re.sub(r"\x1b\[[\d;]*m", "", self.log.read_text(errors="replace")).splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith("INFO")]
        return RunError("\n  ".join([f"{problem}. Flower's last lines:", *lines[-8:]]))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def _listens(host: str, port: int) -> bool:
    time.sleep(0.2)
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def _encode(message: Message) -> tuple[str, dict[str, Any]]:
    return json.dumps(message.info), {name: value.numpy() for name, value in message.tensors.items()}


def _decode(packet: tuple[str, dict[str, Any]]) -> Message:
    return Message(json.loads(packet[0]), {name: torch.tensor(value) for name, value in packet[1].items()})
