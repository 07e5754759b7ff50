"""Real SuperLinks and SuperNodes, on loopback."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from federated import meters
from harness import ROOT, Command, Run, lines_in

from samestep.errors import UserError
from samestep.federated.flower import OUTBOUND_OFF
from samestep.federated.settings import FlowerSettings

pytest.importorskip("flwr")
pytestmark = pytest.mark.slow
STUDY = (*meters.TASK, "federation=fedprox", "federation.clients=2", "federation.rounds=2")


@pytest.fixture
def start():
    commands = []

    def start(*arguments, **options):
        commands.append(Command(*arguments, **options))
        return commands[-1]

    yield start
    for process in (process for command in commands for process in command.processes()):
        with suppress(psutil.Error):
            process.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return f"federation.flower.address=127.0.0.1:{spare.getsockname()[1]}"


def assert_same_as_local(run, homes, local):
    for key in ("status", "metrics", "clients", "weights_sha256"):
        assert run.result[key] == local.result[key]
    assert run.rows == local.rows
    for site, home in enumerate(homes):
        (theirs,) = home.glob(f"site{site}-*/last.ckpt")
        states = (
            torch.load(path)["state_dict"] for path in (theirs, local.dir / f"clients/{site}/last.ckpt")
        )
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_loopback_command_gives_the_local_weights(train, start, tmp_path):
    run = Run(tmp_path / "run")
    command = start(*STUDY, f"run.dir={run.dir}", script="../scripts/flower_loopback")
    command.until(lambda: lines_in(run.dir / "trace.jsonl"), timeout=600)
    programs = set()
    for process in command.processes():
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith("flower-"):
                programs.add(process.name()[:15])
                assert OUTBOUND_OFF.items() <= process.environ().items()
            for connection in process.net_connections("inet"):
                assert {end.ip for end in (connection.laddr, connection.raddr) if end} == {"127.0.0.1"}
    assert programs == {"flower-superlin", "flower-supernod", "flower-superexe"}
    assert command.wait(linger=5) == 0, command.output
    assert_same_as_local(run, [run.dir] * 2, train(*STUDY))


def test_a_study_outlives_a_killed_site_and_a_killed_server(train, start, tmp_path):
    """Each process has a folder of its own, in which only its own data file exists."""
    homes, run = [tmp_path / "a", tmp_path / "b"], Run(tmp_path / "run")
    for home, members in zip(homes, ("m0 m1 m2", "m3 m4"), strict=True):
        home.mkdir()
        (home / "data").write_text(members)
    common = (*STUDY, "federation.rounds=3", free_address(), "federation.flower.insecure=true")

    def site(number):
        files = [homes[other] / "data" if other == number else f"absent{other}" for other in range(2)]
        own = (f"federation.files=[{files[0]},{files[1]}]", f"run.dir={homes[number]}")
        return start(*common, *own, f"federation.flower.site={number}")

    def server(*more):
        return start(*common, "federation.files=[absent0,absent1]", f"run.dir={run.dir}", *more)

    sites, first = [site(0), site(1)], server("federation.flower.timeout=90")
    first.until(lambda: "round 1 of" in first.output, timeout=600)
    sites[1].process.kill()
    assert sites[1].wait(linger=5) == -signal.SIGKILL
    assert first.wait(linger=5) == 1 and "Client 1 failed in round 2" in first.output, first.output
    assert (run.result["status"], run.result["step"]) == ("failed", 1)

    sites[1], second = site(1), server()
    second.until(lambda: "round 2 of" in second.output, timeout=600)
    os.kill(second.process.pid, signal.SIGKILL)
    second.wait(linger=5)
    third = server()
    assert third.wait(linger=5) == 0 and "after round 2" in third.output, third.output
    assert [command.wait(120, linger=5) for command in sites] == [0, 0]
    files = f"federation.files=[{homes[0] / 'data'},{homes[1] / 'data'}]"
    assert_same_as_local(run, homes, train(*STUDY, "federation.rounds=3", files))


def test_only_the_listed_sites_reach_the_server_and_only_with_its_settings(start, tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/flower_loopback.py"))
    (tmp_path / "other").mkdir()
    (certificate, key), (other, _) = map(script["write_certificate"], (tmp_path, tmp_path / "other"))
    own, strangers = (script["write_site_key"](tmp_path, number) for number in range(2))
    common, prefix = (*STUDY, "federation.clients=1", address := free_address()), "federation.flower."
    trust = f"{prefix}ca_certificate={certificate}"
    server = start(
        *common,
        trust,
        f"{prefix}certificate={certificate}",
        f"{prefix}key={key}",
        f"{prefix}site_keys=[{own}.pub]",
    )
    server.until(lambda: "Waiting for 1 sites" in server.output)

    # Flower's own command line, with which the server has just submitted its app.
    (tmp_path / "config.toml").write_text(
        f'[superlink.there]\naddress = "{address.partition("=")[2]}"\nroot-certificates = "{certificate}"\n'
    )
    line = [Path(sys.executable).with_name("flwr"), "list", "there", "--format=json"]
    env = os.environ | OUTBOUND_OFF | {"FLWR_HOME": str(tmp_path)}
    answer = json.loads(subprocess.run(line, env=env, capture_output=True).stdout)
    assert not answer["success"] and re.search("404|Not Found", str(answer)), answer

    for authority, site_key, cause in (
        (other, own, "(?i)certificate.verify"),
        (certificate, strangers, "No connection"),
    ):
        site = start(
            *common, f"{prefix}ca_certificate={authority}", f"{prefix}site_key={site_key}", f"{prefix}site=0"
        )
        site.until(lambda site=site: ".site_key" in site.output, timeout=180)
        site.process.terminate()
        assert site.wait(linger=5) == 143 and server.process.poll() is None
        assert re.search(cause, site.output), site.output

    start(*common, trust, f"{prefix}site=0", f"{prefix}site_key={own}", "optimizer.lr=0.01")
    assert server.wait(linger=5) == 2 and "Site 0 has optimizer.lr=0.01" in server.output, server.output


def test_a_study_without_keys_is_refused_beyond_loopback():
    with pytest.raises(UserError, match="anybody who reaches hub:8000"):
        FlowerSettings(address="hub:8000", insecure=True)
    files = dict.fromkeys(("ca_certificate", "certificate", "key"), Path(__file__))
    with pytest.raises(UserError, match=r"site_keys names None.*ssh-keygen"):
        FlowerSettings(address="hub:8000", **files)
