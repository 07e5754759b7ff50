"""Silent connections, old credentials, and buckets that a run no longer needs."""

import time

import pytest
from buckets import new_machine
from harness import assert_identical

from samestep.errors import RunError
from samestep.remote import bucket as bucket_module
from samestep.remote import lease, sender
from samestep.remote.bucket import Bucket, Outage, Refused
from samestep.remote.mirror import mirrored
from samestep.system import clients
from samestep.system.files import write_text
from samestep.system.urls import local_path

TOY = ("dataset=toy", "resume.every_n_steps=2")


@pytest.fixture
def run(mock, monkeypatch):
    monkeypatch.setattr(bucket_module, "PAUSES", (0.01,))
    (folder := local_path("s3://bucket/run")).mkdir(parents=True)
    return folder


@pytest.mark.slow
def test_a_silent_connection_is_reported_and_replaced(run, mock, monkeypatch, caplog):
    faults = ["silence"]
    mock.fault = lambda method, name: faults.pop() if "parts/" in name and faults else None
    with mirrored(run, patience=30):
        monkeypatch.setattr(clients, "SECONDS", 0.5)
        write_text(run / "result.json", "saved")
    assert mock.objects["run/result.json"][0] == b"saved" and "no answer within" in caplog.text


@pytest.mark.slow
def test_the_leases_heartbeat_is_no_progress(run, mock, monkeypatch):

    monkeypatch.setattr(lease, "HEARTBEAT", 0.05)
    mock.fault = lambda method, name: "silence" if "parts/" in name else None
    with mirrored(run, patience=30), pytest.raises(RunError, match=r"has not answered.*NOT in the bucket"):
        write_text(run / "result.json", "saved")
        (mirror := sender.held[run]).upload(patience=0.5)
    assert sum("parts/" in name for _, name in mock.requests) <= 1
    # Let the upload end here. Otherwise its next attempt would reach the next test's bucket.
    mock.fault = lambda *_: None
    mock.closed.set()
    while mirror.is_busy:
        time.sleep(0.01)


@pytest.mark.slow
def test_keys_that_are_renewed_only_later_are_read(run, mock, monkeypatch):
    (bucket := Bucket(run)).put("a", b".")
    mock.keys = {"renewed"}
    with pytest.raises(Refused):
        bucket.put("b", b".")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    assert bucket.version("a") and bucket.create("b", b".")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "fault"),
    [
        ("resume.fork", 403),
        ("resume.fork", 404),
        ("resume.fork", "outage"),
        ("resume.path", 404),
        ("init_from", 404),
        ("init_from", "outage"),
    ],
)
def test_a_run_that_has_begun_does_without_its_parents_bucket(
    key, fault, run, mock, train, tmp_path, monkeypatch
):
    def down(*_, **__):
        raise Outage("Cannot reach it.")

    train(*TOY, dir="s3://bucket/run", stop_at="train after 3")
    settings = (*TOY, f"{key}=s3://bucket/run/checkpoints/last.ckpt")
    whole = train(*settings, dir=tmp_path / "whole")
    train(*settings, dir=tmp_path / "child", stop_at="train after 6")
    new_machine()
    mock.requests.clear()
    if fault == "outage":
        monkeypatch.setattr(Bucket, "_ask", down)
    mock.fault = lambda *_: fault
    assert_identical(train(*settings, dir=tmp_path / "child"), whole)
    assert key == "init_from" or not mock.requests
    assert_identical(train(*settings, dir=tmp_path / "child"), whole)
    assert not (tmp_path / "child~2").exists()
    with pytest.raises(RunError, match=r"refuses this run|does not exist|Cannot reach"):
        train(*settings, dir=tmp_path / "new")
