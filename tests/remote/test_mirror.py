"""No mishap may cost a checkpoint. A short text stands for one here."""

import shutil
import time
from contextlib import contextmanager

import pytest

from samestep.errors import Displaced, RunError
from samestep.remote import fetching, lease, sender
from samestep.remote.bucket import Bucket, Outage, Refused
from samestep.remote.mirror import mirrored
from samestep.system import leases
from samestep.system.files import write_text
from samestep.system.urls import local_path

LAST = "checkpoints/last.ckpt"


@pytest.fixture
def on(folder, tmp_path, monkeypatch):
    """The run's folder on the machine of this name."""

    def switch(machine):
        monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / machine))
        (path := local_path(f"{folder.url}/run")).joinpath("checkpoints").mkdir(parents=True, exist_ok=True)
        return path

    return switch


def save(path, text=None):
    with mirrored(path, patience=2):
        if text:
            write_text(path / LAST, text)
    return path


def saved(folder):
    return (folder.run().dir / LAST).read_text()


@contextmanager
def changed(method, change):
    """`change(original, *arguments)` takes the place of a method of `Bucket`."""
    original = getattr(Bucket, method)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, method, lambda *arguments: change(original, *arguments))
        yield


def test_files_that_are_gone_from_the_disk_come_back(on, folder):
    shutil.rmtree(save(on("a"), "one") / "checkpoints")
    assert (save(on("a")) / LAST).read_text() == saved(folder) == "one"


def test_deleting_the_lease_does_no_harm(on, folder):
    save(on("a"), "one"), save(on("b"), "two")
    folder.remove("run/store/lease-2")
    save(on("c"), "three")
    assert saved(folder) == "three"


def test_a_manifest_that_arrives_after_a_takeover_removes_nothing(on, folder, monkeypatch):
    monkeypatch.setattr(lease, "DURATION", 0)
    first = save(on("a"), "one")

    def late(put, bucket, name, data):
        if bucket.folder == first and "manifest" in name and (first / LAST).read_text() == "two":
            save(on("b"))
        put(bucket, name, data)

    with changed("put", late), pytest.raises(Displaced):
        save(first, "two")
    assert saved(folder) == "one"


def test_a_bad_read_is_repeated_and_a_damaged_file_is_kept(on, folder):
    save(on("a"), "one")
    bad_reads = [True]

    def short(get, bucket, name):
        return get(bucket, name)[: -1 if "parts" in name and bad_reads and bad_reads.pop() else None]

    with changed("get", short):
        assert (save(on("b")) / LAST).read_text() == "one"
        bad_reads += [True] * 3
        assert not (save(on("c")) / LAST).exists()
    assert (folder.run().dir / f"{LAST}.damaged").read_text() == "one"


def test_work_that_is_not_uploaded_outlasts_a_fetch_and_a_failed_start(on, folder):
    path = save(on("a"), "one")
    write_text(path / LAST, "two"), write_text(path / "best.ckpt", "best")
    fetching.fetch(path / "best.ckpt"), fetching.fetch(path / LAST)

    def down(put, bucket, name, data):
        if "manifest" in name:
            raise Outage("down")
        put(bucket, name, data)

    with changed("put", down), pytest.raises(Outage):
        save(path)
    assert (save(path) / "best.ckpt").exists() and saved(folder) == "two"


@pytest.mark.slow
def test_a_stop_after_a_long_outage_tries_again(on, folder, monkeypatch):
    monkeypatch.setattr("samestep.remote.bucket.PAUSES", ())
    with mirrored(path := on("a"), patience=2):
        write_text(path / LAST, "one")
        folder.stop()
        sender.held[path].start()
        time.sleep(2.5)
        folder.start()
        sender.held[path].upload(patience=2)
        assert saved(folder) == "one"


def test_credentials_that_cannot_delete_fail_at_the_start_and_later_only_warn(on, folder, caplog):
    def refuse(remove, bucket, names):
        if list(names):
            raise Refused("denied")

    with changed("remove", refuse), pytest.raises(RunError, match="denied"):
        save(on("a"), "one")
    with mirrored(path := save(on("a"), "one"), patience=2), changed("remove", refuse):
        write_text(path / LAST, "two")
        sender.held[path].upload(patience=2)
    assert saved(folder) == "two" and "Old checkpoints stay" in caplog.text


def test_files_are_fetched_within_a_sweep_and_beside_a_live_run(on, folder):
    save(on("a"), "one")
    folder.put("run/start.ckpt", b"weights")
    with leases.holding((path := on("b")).parent):
        fetching.fetch(path / LAST)
    assert (path / LAST).read_text() == "one"
    with leases.holding(path), mirrored(path, patience=2):
        fetching.fetch(path / "start.ckpt")
        assert (path / "start.ckpt").read_text() == "weights"
