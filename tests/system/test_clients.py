"""Deadlines, renewed credentials, refusals, and the global generator."""

import asyncio
import random
import sys
import threading
from types import ModuleType, SimpleNamespace

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from samestep.system import clients, private_random


class Silent(AsyncFileSystem):
    protocol, cancelled = "silent", threading.Event()

    async def _pipe_file(self, path, value):
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


def test_a_write_does_not_go_on_after_its_deadline(monkeypatch):
    monkeypatch.setattr(clients, "SECONDS", 0.05)
    with pytest.raises(TimeoutError, match="no answer within"):
        clients.Client(Silent().to_json()).ask(lambda system: system.pipe_file("a", b""))
    assert Silent.cancelled.wait(10)


def test_a_slow_line_gets_more_time_and_a_new_connection(monkeypatch):
    monkeypatch.setattr(clients, "SECONDS", 0.05)
    client, used = clients.Client(MemoryFileSystem().to_json()), []

    def slow(system):
        used.append(system)
        threading.Event().wait(0.11)

    for _ in range(6):
        try:
            client.ask(slow)
            break
        except TimeoutError:
            pass
    client.ask(used.append)
    assert used[0] is not used[1] and used[-1] is used[-2]


@pytest.mark.slow
def test_renewed_keys_are_read(mock, tmp_path, monkeypatch):
    def renew(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy")
        mock.keys = {key}

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    client = clients.client_of(fsspec.filesystem("s3").to_json())
    for key in ("first", "second"):
        renew(key)
        client.ask(lambda system, key=key: system.pipe_file(f"bucket/{key}", b"."))
    assert set(mock.objects) == {"first", "second"}


def error_with(**attributes):
    return type("HttpError", (Exception,), attributes)()


@pytest.mark.parametrize(
    ("error", "is_refusal"),
    [
        (OSError("Forbidden: b/bucket/o\nNo access."), True),  # gcsfs
        (error_with(code=401), True),
        (error_with(status=403), True),  # aiohttp
        (error_with(response=SimpleNamespace(status_code=403)), True),  # huggingface_hub
        (error_with(code=503, response={}), False),
        (OSError("Cannot reach bucket/Forbidden: 403"), False),
    ],
)
def test_a_refusal_is_told_from_an_outage(error, is_refusal):
    assert clients.is_refusal(error) == is_refusal


@pytest.mark.slow
def test_botocore_leaves_the_global_generator_alone(mock):
    from botocore.utils import InstanceMetadataFetcher

    config = {"retries": {"mode": "standard", "max_attempts": 1}}
    client = clients.client_of(fsspec.filesystem("s3", config_kwargs=config).to_json())
    state, faults = random.getstate(), [503]
    mock.fault = lambda *_: faults.pop() if faults else None
    client.ask(lambda system: system.pipe_file("bucket/a", b"."))
    role = {"expiry_time": "2001-01-01T00:00:00Z"}  # as a refresh gets it. This asks no server
    InstanceMetadataFetcher(base_url=mock.endpoint)._evaluate_expiration(role)
    assert role["expiry_time"] > "2002" and mock.count("PUT") == 2 and random.getstate() == state


def test_a_client_gets_its_own_generator_however_it_imports_it_and_other_code_does_not(monkeypatch):
    code = "import random\nfrom random import uniform\ndef draw(one=random.random):\n"
    code += "    return one() + uniform(0, 1) + random.randint(0, 9) + random.Random(0).random()"
    for name, draws in (("gcsfs.made_up", False), ("made_up", True)):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(code, vars(module))
        private_random.give_to_clients()
        state = random.getstate()
        module.draw()
        assert (random.getstate() != state) == draws
