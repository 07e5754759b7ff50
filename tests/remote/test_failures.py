"""Outages, second machines, kills and wrong settings."""

import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
import toy
from buckets import KEY, SECRET, new_machine
from clusters import HOLD
from harness import Command, assert_identical, execute, in_a_fresh_process, job, lines_in
from pytorch_lightning import Callback

from samestep.commands import main
from samestep.errors import RunError, UserError
from samestep.remote import lease
from samestep.remote.bucket import Bucket
from samestep.runs import listing
from samestep.system.urls import local_path

TOY = ("dataset=toy", "resume.every_n_steps=2")


class At(Callback):
    only_observes = True

    def __init__(self, acts):
        self.acts = acts

    def on_train_batch_end(self, trainer, *_):
        self.acts.get(trainer.global_step, list)()


def train_with(bucket, acts, *more):
    return execute(replace(job(*TOY, f"run.dir={bucket.url}/run", *more), probes=[At(acts)]))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_training_goes_on_through_an_outage(bucket, train, caplog):
    def recover():
        wait_for(lambda: "Training goes on, and the upload is tried again" in caplog.text)
        bucket.start()

    assert train_with(bucket, {1: bucket.stop, 9: recover})["status"] == "finished"
    assert "is reached again" in caplog.text
    assert_identical(bucket.run(), train(*TOY))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "finish"])
def test_an_ending_that_is_not_uploaded_is_an_error(ending, bucket, train, caplog, capsys, monkeypatch):
    monkeypatch.setattr(lease, "DURATION", 0)  # in the outage it cannot be given up
    monkeypatch.setattr("samestep.runs.run.PATIENCE", 1)
    monkeypatch.setattr("samestep.trainer.checkpointer.Policy.upload_patience", 1)
    acts = {3: bucket.stop} | ({4: lambda: os.kill(os.getpid(), signal.SIGTERM)} if ending == "stop" else {})
    with pytest.raises(RunError, match="NOT in the bucket") as raised:
        train_with(bucket, acts)
    said = caplog.text + capsys.readouterr().out
    assert raised.value.exit_code == 1 and "Stopped." not in said and "Finished" not in said
    bucket.start()
    assert bucket.run().result["status"] == "running" and bucket.run().result["step"] <= 2
    train_with(bucket, {})
    assert f"at step {4 if ending == 'stop' else 10}" in caplog.text  # this machine's work is not lost
    assert_identical(bucket.run(), train(*TOY))


@pytest.mark.slow
def test_a_dead_machines_lease_expires(bucket, train, monkeypatch, caplog):
    monkeypatch.setattr(lease, "DURATION", 1)
    monkeypatch.setattr(lease, "HEARTBEAT", 0.2)
    train(*TOY, dir=f"{bucket.url}/run", stop_at="train after 3")
    bucket.put("run/store/lease-2", json.dumps({"token": "a", "process": "elsewhere", "time": 0}).encode())
    new_machine()
    assert train(*TOY, dir=f"{bucket.url}/run").result["status"] == "finished"
    assert "shows no sign of life" in caplog.text and "at step 3" in caplog.text


def test_of_several_who_create_an_object_one_succeeds(bucket):
    own = Bucket(local_path(bucket.url))
    assert [own.create("lease", word) for word in (b"a", b"b")] == [True, False]
    assert bucket.objects() == {"lease": b"a"}


@pytest.mark.slow
def test_a_second_machine_is_refused_until_the_first_is_silent(bucket, train, tmp_path, notes, monkeypatch):
    settings, folder = (*TOY, HOLD), f"{bucket.url}/run"
    first = Command(*settings, f"run.dir={folder}", env={"SAMESTEP_LOCAL": str(tmp_path / "first")})
    first.until(lambda: lines_in(tmp_path / "holding"))
    with pytest.raises(UserError, match=f"Another process is training in {folder}"):
        train(*settings, dir=folder)
    assert [row[1] for row in listing.rows(local_path(bucket.url))] == ["running"]
    os.kill(first.process.pid, signal.SIGSTOP)
    monkeypatch.setattr(lease, "DURATION", 2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # so that `Hold` does not
    execute(job(*settings, f"run.dir={folder}"))
    os.kill(first.process.pid, signal.SIGCONT)
    assert first.wait() == 1 and "Another machine has taken" in first.output
    assert_identical(bucket.run(), train(*settings))
    assert json.loads(bucket.objects()["run/result.json"])["status"] == "finished"


STEPS_OF_THIS_START = itertools.count(1)  # as an attribute, a checkpoint would keep it


class Killer(Callback):
    """Kills its process after some steps, or within one of the uploads that follow them."""

    only_observes = True

    def __init__(self, steps, upload, delay):
        self.steps, self.upload, self.delay = steps, upload, delay

    def on_train_batch_end(self, trainer, *_):
        time.sleep(0.05)  # so that uploads keep up
        count = next(STEPS_OF_THIS_START)
        if count == 1:
            toy.note("starts", trainer.global_step - 1)
        if count == self.steps:
            self.strike()

    def strike(self):
        put, die = Bucket.put, lambda: os.kill(os.getpid(), signal.SIGKILL)

        uploads = itertools.count(1)

        def fatally(bucket, name, data):
            if next(uploads) == self.upload:
                toy.note("within uploads", name)
                threading.Timer(self.delay, die).start()
            put(bucket, name, data)

        Bucket.put = fatally if self.upload else die()


@pytest.mark.slow
def test_chaos_of_twenty_kills_on_disposable_machines(bucket, train, notes):
    settings, rng = (*TOY, "model.width=20000", "dataset.size=200", "trainer.max_epochs=8"), random.Random(0)
    training = job(*settings, f"run.dir={bucket.url}/run")
    for kill in range(20):
        killer = Killer(rng.randint(4, 16), rng.randint(1, 8) if kill % 2 else 0, rng.uniform(0, 0.004))
        with pytest.raises(EOFError):  # it has died without an answer
            in_a_fresh_process(main.start, replace(training, probes=[killer]))
        new_machine()
        run = bucket.run()
        assert not run.result["step"] or run.result["step"] <= run.checkpoint("last")["global_step"]
        if kill == 10:
            bucket.stop()
            bucket.start()
    assert len(notes("within uploads")) == 10 and len(set(notes("starts"))) >= 8
    execute(training)
    assert_identical(bucket.run(), train(*settings))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.dir=s3://key:hunter2@bucket/run", "has a login or a query"),
        ("init_from='s3://bucket/a.ckpt?token=hunter2'", "has a login or a query"),
        ("init_from=https://hunter2@localhost/a.ckpt", "has a login or a query"),
        ("paths.outputs=s3:/bucket/runs", "neither a folder nor a URL"),
        ("paths.outputs=file:///a/../b", "without '..'"),
        ("paths.outputs=floppy://bucket/runs", "Cannot use floppy://bucket/runs"),
        ("paths.cache=file:///cache", "must be a folder on this machine"),
    ],
)
def test_a_wrong_url_is_refused(setting, message, train):
    with pytest.raises(UserError, match=message) as raised:
        train(*TOY, setting)
    assert "hunter2" not in str(raised.value)


def test_a_missing_extra_is_named(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UserError, match=r"pip install 'samestep\[s3\]'"):
        train(*TOY, "paths.outputs=s3://bucket/runs")
    assert not Path("s3:").exists()


def test_a_folder_with_other_results_is_left_alone(bucket, train):
    bucket.put("run/result.json", b"mine")
    with pytest.raises(UserError, match="that no run has uploaded"):
        train(*TOY, dir=f"{bucket.url}/run")
    assert bucket.objects() == {"run/result.json": b"mine"}


@pytest.mark.s3
@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("s3://bucket/runs", {"AWS_SECRET_ACCESS_KEY": "another-secret"}, "Check the credentials"),
        ("s3://bucket/runs", {"AWS_ACCESS_KEY_ID": "another-key"}, "Check the credentials"),
        ("s3://bucket/runs", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Check the credentials"),
        ("s3://absent/runs", {}, "does not exist"),
    ],
)
def test_wrong_credentials_and_a_missing_bucket_exit_with_2(url, variables, message, s3):
    command = Command(*TOY, f"paths.outputs={url}", env=variables)
    assert command.wait() == 2 and message in command.output, command.output
    assert not any(word in command.output for word in ("Traceback", "Starting", "another-secret"))
    assert not fsspec.filesystem("s3", use_listings_cache=False).exists("absent")


@pytest.mark.s3
def test_no_credential_is_kept(s3, tmp_path):
    command = Command(*TOY, f"paths.outputs={s3.url}", "run.report=true", "logger=[wandb,tensorboard]")
    assert command.wait() == 0, command.output
    kept = [*s3.objects().values(), *(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())]
    assert len(kept) > 20 and not any(word.encode() in data for word in (KEY, SECRET) for data in kept)


@pytest.mark.s3
def test_a_stop_says_so_if_the_server_hangs(s3, tmp_path, notes):
    command = Command(*TOY, HOLD, f"run.dir={s3.url}/run", "resume.stop_timeout=20")
    command.until(lambda: lines_in(tmp_path / "holding"))
    s3.process.send_signal(signal.SIGSTOP)
    try:
        command.process.terminate()
        assert command.wait(timeout=60) == 1 and "NOT in the bucket" in command.output, command.output
    finally:
        s3.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_sweep_refuses_a_secret_before_it_writes_anything(folder, tmp_path):
    command = Command(
        *TOY, f"paths.outputs={folder.url}", "-m", "seed=1,2", "init_from=file://a:hunter2@b/c.ckpt"
    )
    assert command.wait() == 2 and "hunter2" not in command.output
    assert not folder.objects() and not (tmp_path / "disk").exists()


@pytest.mark.slow
def test_a_second_machine_on_a_sweep_is_refused(bucket, tmp_path, notes):
    line = (*TOY, HOLD, f"paths.outputs={bucket.url}", "-m", "seed=1,2")
    first = Command(*line, env={"SAMESTEP_LOCAL": str(tmp_path / "first")})
    first.until(lambda: lines_in(tmp_path / "holding"))
    assert (second := Command(*line)).wait() == 2 and "running already" in second.output
    first.process.terminate()
    assert first.wait() == 128 + signal.SIGTERM
