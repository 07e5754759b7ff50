"""The real wandb client, offline, judged by the files that it would upload."""

import json
import socket
from contextlib import suppress

import psutil
import pytest
import toy
from harness import COLD, Command, Run, lines_in
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from samestep.reporting.tracking import wandb_logger


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def uploads(folder):
    starts = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        rows = [
            {
                "/".join(item.nested_key) or item.key: json.loads(item.value_json)
                for item in record.history.item
            }
            for record in found
            if record.HasField("history")
        ]
        config = {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for record in found
            for item in record.config.update
        }
        axes = {record.metric.step_metric for record in found if record.metric.glob_name == "*"}
        (run, *_), (end,) = (
            [getattr(r, kind) for r in found if r.HasField(kind)] for kind in ("run", "exit")
        )
        summary = {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for record in found
            for item in record.summary.update
        }
        starts.append(
            {
                "run": run,
                "summary": summary,
                "rows": rows,
                "config": config,
                "axes": axes,
                "exit": end.exit_code,
            }
        )
    return starts


@pytest.fixture(autouse=True)
def _nobody_is_logged_in(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with socket.socket() as silent:  # a server that never answers, so that nothing leaves this machine
        silent.bind(("127.0.0.1", 0))
        silent.listen()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        yield


@pytest.mark.slow
def test_a_run_keeps_its_id_and_its_axis_across_a_resume(train, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(toy.Net, "pictures", lambda *_: {"A picture": Figure(figsize=(1, 1))})
    settings = (
        "dataset=toy",
        "logger=[wandb,tensorboard,csv]",
        "tags=[one,2]",
        "trainer.log_every_n_steps=1",
    )
    train(*settings, dir=tmp_path / "run", stop_at="train after 7")
    assert caplog.text.count("wandb is offline, since you are not logged in") == 1
    run = train(*settings, "run.report=true", dir=tmp_path / "run")
    first, second = uploads(run.dir)
    assert first["run"].run_id == second["run"].run_id and list(first["run"].tags) == ["one", "2"]
    assert second["run"].resume  # or syncing it would replace the first
    assert (first["exit"], second["exit"]) == (143, 0) and second["axes"] == {"trainer/global_step"}
    assert first["config"]["optimizer"]["lr"] == 0.05
    rows = first["rows"] + second["rows"]
    for name in ("train/loss", "val/loss"):
        expected = [(int(row["step"]), float(row[name])) for row in run.rows if name in row]
        assert [(row["trainer/global_step"], row[name]) for row in rows if name in row] == expected
    assert [row["test/loss"] for row in rows if "test/loss" in row] == [run.result["metrics"]["test/loss"]]
    assert not any(key.startswith("pictures/") for row in rows for key in row)
    assert not list(run.dir.glob("wandb/**/*.png"))
    (asked,) = uploads(train(*settings, "run.report=true", "logger.wandb.pictures=true").dir)
    assert any(key.startswith("pictures/A picture") for key in asked["rows"][-1])

    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(10))
    assert events.Tags()["images"] == ["A picture"]
    assert len(list(run.dir.glob("csv/*/metrics.csv"))) == 2


@pytest.mark.slow
def test_a_server_that_does_not_answer_does_not_hang_the_run(train, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    run = train("dataset=toy", "logger=wandb", "logger.wandb.timeout=2")
    assert "wandb is offline, since it could not connect" in caplog.text and uploads(run.dir)[0]["exit"] == 0


@pytest.mark.slow
def test_a_signal_to_every_process_still_saves(tmp_path):
    run = Run(tmp_path / "run")
    settings = ("dataset=toy", "dataset.size=100", "logger=wandb", "trainer.log_every_n_steps=1")
    command = Command(*settings, f"run.dir={run.dir}", env={"TOY_SLEEP_TRAIN": "0.1"})
    command.until(lambda: lines_in(run.dir / "trace.jsonl") >= 2)
    for process in command.processes():
        with suppress(psutil.NoSuchProcess):  # wandb has helpers that last only a moment
            process.terminate()
    assert command.wait(timeout=120) == 143 and "Traceback" not in command.output, command.output
    assert run.result["step"] == len(run.trace)


@pytest.mark.slow
def test_each_job_of_a_sweep_is_a_run_in_its_group(tmp_path):
    command = Command("--multirun", "dataset=toy", "logger=wandb", "trainer.devices=1,2", prefix=COLD)
    assert command.wait() == 0, command.output
    (sweep,) = (tmp_path / "outputs").iterdir()
    (one,), (two,) = map(uploads, sorted(sweep.glob("[01]-*")))
    assert (
        one["run"].run_id != two["run"].run_id and one["run"].run_group == two["run"].run_group == sweep.name
    )
    assert "warning" not in command.output.lower()


def test_the_last_uploads_have_a_time_limit(tmp_path):
    logger = wandb_logger(str(tmp_path), "id", "name", "project", finish_timeout=7)
    assert logger.experiment.settings.finish_timeout == 7
    logger.finish(0)


@pytest.mark.slow
def test_a_trial_of_an_agent_reports_under_the_agents_id_even_if_it_is_finished(tmp_path):
    for trial in ("first", "second"):
        variables = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial, "WANDB_PROJECT": "theirs"}
        arguments = ("dataset=toy", "logger=wandb", "--optimizer.lr=0.01", "--trainer.gradient_clip_val=None")
        command = Command(*arguments, f"run.dir={tmp_path}/run", env=variables)
        assert command.wait() == 0 and "Ignoring" not in command.output, command.output
    first, second = uploads(tmp_path / "run")
    assert first["config"]["optimizer"]["lr"] == 0.01
    for trial, start in (("first", first), ("second", second)):
        assert (start["run"].run_id, start["run"].sweep_id, start["run"].project) == (
            trial,
            "sweep",
            "theirs",
        )
        assert start["summary"]["result/val/loss"] == Run(tmp_path / "run").result["best"]["score"]


@pytest.mark.parametrize(("code", "marked"), [(143, True), (0, False)])
def test_a_stopped_trial_asks_its_agent_to_hand_it_out_again(code, marked, tmp_path, monkeypatch):
    logger = wandb_logger(str(tmp_path), "id", "name", "project")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    logger.finish(code)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert any(record.HasField("preempting") for record in records(path)) is marked
