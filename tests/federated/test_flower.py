"""Real SuperLinks and SuperNodes, on loopback."""

import os
import runpy
import signal
import socket
from contextlib import suppress

import psutil
import pytest
import torch
from federated import meters
from harness import ROOT, Command, Run, lines_in

from samestep.federated.flower import OUTBOUND_OFF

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


def test_a_site_with_other_settings_or_another_authority_does_not_train(start, tmp_path):
    write_certificate = runpy.run_path(str(ROOT / "scripts/flower_loopback.py"))["write_certificate"]
    (tmp_path / "other").mkdir()
    (certificate, key), (other, _) = write_certificate(tmp_path), write_certificate(tmp_path / "other")
    common = (*STUDY, "federation.clients=1", free_address())
    trust = f"federation.flower.ca_certificate={certificate}"
    server = start(
        *common, trust, f"federation.flower.certificate={certificate}", f"federation.flower.key={key}"
    )
    server.until(lambda: "Waiting for 1 sites" in server.output)

    site = start(*common, f"federation.flower.ca_certificate={other}", "federation.flower.site=0")
    site.until(lambda: "ca_certificate" in site.output, timeout=180)
    site.process.terminate()
    assert site.wait(linger=5) == 143 and server.process.poll() is None

    start(*common, trust, "federation.flower.site=0", "optimizer.lr=0.01")
    assert server.wait(linger=5) == 2 and "Site 0 has optimizer.lr=0.01" in server.output, server.output
