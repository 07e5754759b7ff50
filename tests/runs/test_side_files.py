"""Only checkpoints are needed to continue, and a change in the code or the data is noticed."""

import csv
import json
import re
import shutil
import sys
from dataclasses import replace

import pytest
import toy
from harness import Run, assert_identical, execute, job, train

from samestep.errors import Stopped, UserError
from samestep.reporting.summary import retire_records, summarize
from samestep.system.checksums import short_digest


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return train("dataset=toy", dir=folder / "a", stop_at="train after 8"), train(
        "dataset=toy", dir=folder / "b"
    )


@pytest.fixture
def run(runs, tmp_path):
    """Stopped after 8 of 10 steps, in a folder that the command finds by itself."""
    name = f"toy-toy-{short_digest(json.loads((runs[0].dir / 'run.json').read_text())['settings'])}"
    return Run(shutil.copytree(runs[0].dir, tmp_path / "outputs" / name))


@pytest.fixture
def reference(runs):
    return runs[1]


def damage(path, change):
    path.write_bytes(damaged := change(path.read_bytes()))
    return damaged


def european(data):
    return b"\xef\xbb\xbf" + data.replace(b",", b";").replace(b".", b",")


def in_line(number, change):
    def changed(data):
        lines = data.splitlines(keepends=True)
        return b"".join([*lines[:number], change(lines[number]), *lines[number + 1 :]])

    return changed


LOSSLESS = {
    "metrics.csv": {
        "BOM": lambda data: b"\xef\xbb\xbf" + data,
        "semicolons and decimal commas": european,
        "sep line": lambda data: b"sep=;\r\n" + data.replace(b",", b";"),
        "UTF-16 with tabs": lambda data: data.decode().replace(",", "\t").encode("utf-16"),
        "UTF-16, cut within a character": lambda data: data.decode().encode("utf-16") + b"8",
        "no last newline": lambda data: data[: data.rindex(b"\n7,") - 1],
        "sorted": lambda data: b"".join(sorted(data.splitlines(keepends=True), reverse=True)),
        "empty columns and rows": lambda data: data.replace(b"\r\n", b",,\r\n") + b",,,,,,,,\r\n",
        "no empty last cells": lambda data: re.sub(rb";+\r", b"\r", european(data)),
        "decimal commas in quotes": lambda data: re.sub(rb"(\d+)\.(\d+)", rb'"\1,\2"', data),
        "NULs between rows": in_line(3, lambda line: bytes(4) + line),
        "NULs in the header": in_line(0, lambda line: bytes(4) + line[4:]),
    },
    "trace.jsonl": {
        "BOM and CRLF": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        "UTF-16, and a live run's bytes": lambda data: data.decode().encode("utf-16") + b'{"step": ',
        "CR": lambda data: data.replace(b"\n", b"\r"),
        "compact": lambda data: data.replace(b" ", b""),
        "NULs between lines": in_line(3, lambda line: bytes(4) + line),
        "a stray line": in_line(3, lambda line: b"\xff\xfe note\n" + line),
    },
    **{
        name: {
            "empty": lambda data: b"",
            "half": lambda data: data[:40],
            "NULs": lambda data: bytes(len(data)),
        }
        | {"a list": lambda data: b"[1]", "no entries": lambda data: b"{}"}
        for name in ("run.json", "result.json")
    },
}


@pytest.mark.parametrize(("name", "how"), [(name, how) for name in LOSSLESS for how in LOSSLESS[name]])
def test_a_damaged_file_is_kept_aside_and_nothing_is_lost(name, how, run, reference, caplog):
    damaged = damage(run.dir / name, LOSSLESS[name][how])
    assert train("dataset=toy") == run
    assert_identical(run, reference)
    assert f"{run.dir / name} is" in caplog.text and "at step 8" in caplog.text
    assert (run.dir / f"{name}.damaged").read_bytes() == damaged


@pytest.mark.parametrize("at", [0, 9, -6])
def test_nuls_within_a_line_cost_that_line_alone(at, run, reference):
    for name, number in (("trace.jsonl", 2), ("metrics.csv", 3)):
        damage(run.dir / name, in_line(number, lambda line: line[:at] + bytes(4) + line[at + 4 :]))
    train("dataset=toy")
    assert (run.trace, run.rows) == tuple(each[:2] + each[3:] for each in (reference.trace, reference.rows))


def test_what_a_kill_leaves_after_the_checkpoint_is_no_damage(run, reference, caplog):
    damage(run.dir / "metrics.csv", lambda data: data + b"8,1,0.0" + bytes(50))
    damage(run.dir / "trace.jsonl", lambda data: data + b'{"step": 8, "ep' + bytes(50))
    assert_identical(train("dataset=toy"), reference)
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("named", [False, True])
def test_checkpoints_alone_are_enough(named, run, reference, caplog):
    for path in run.dir.iterdir():
        if path.name != "checkpoints":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert train("dataset=toy", dir=named and run.dir) == run
    assert run.result["weights_sha256"] == reference.result["weights_sha256"]
    assert run.rows == reference.rows[7:] and "run.json is missing" in caplog.text


@pytest.mark.slow
def test_a_checkpoint_still_tells_other_settings_and_other_code(run, caplog, monkeypatch):
    train("dataset=toy")
    (run.dir / "run.json").unlink()
    with pytest.raises(UserError, match="seed: 0 -> 1"):
        train("dataset=toy", "seed=1", dir=run.dir)
    monkeypatch.setattr("samestep.runs.identity.source_digests", lambda *_, **__: {})
    assert train("dataset=toy") != run and "source code changed" in caplog.text


@pytest.mark.parametrize("name", ["run.json", "result.json", "config.yaml"])
def test_a_finished_run_is_not_trained_again_for_an_empty_file(name, run, reference, notes):
    train("dataset=toy")
    (run.dir / name).write_text("")
    notes("events")
    assert_identical(train("dataset=toy"), reference)
    assert not [event for event in notes("events") if event.startswith("train")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.json", "result.json"])
def test_a_run_with_batches_per_device_is_found_without(name, caplog, tmp_path):
    settings = ("dataset=toy", "loader.per_device=true")
    train(*settings, "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 2")
    (tmp_path / "run" / name).unlink()
    assert (
        train(*settings, dir=tmp_path / "run").result["virtual_devices"] == 2 and "at step 2" in caplog.text
    )


def test_a_named_checkpoint_brings_its_history_without_a_run_json(run, reference, tmp_path):
    (run.dir / "run.json").unlink()
    assert_identical(train("dataset=toy", f"resume.path={run.path('last')}", dir=tmp_path / "new"), reference)


def test_a_folder_that_cannot_be_continued_is_mentioned(run, caplog):
    shutil.rmtree(run.dir / "checkpoints")
    (run.dir / "run.json").unlink()
    assert train("dataset=toy") != run and f"{run.dir} has no readable run.json" in caplog.text


@pytest.mark.slow
def test_a_users_notes_stay_in_the_metrics(run):
    damage(run.dir / "metrics.csv", lambda data: data.replace(b"\r\n", ",gut für 1\r\n".encode("cp1252")))
    train("dataset=toy", "run.report=true")
    assert [row.get("gut für 1") for row in run.rows] == ["gut für 1"] * 7 + [None] * 3


@pytest.mark.parametrize("how", ["deleted", "replaced", "saved in place"])
def test_a_file_that_is_saved_during_the_run_loses_no_later_line(how, run, reference, monkeypatch, caplog):
    def save(module, *_):
        path = run.dir / "metrics.csv"
        if module.global_step == 9:
            saved = european(path.read_bytes())
            if how != "saved in place":
                path.unlink()
            if how != "deleted":
                path.write_bytes(saved)

    monkeypatch.setattr(toy.Net, "on_train_batch_end", save)
    assert_identical(train("dataset=toy"), reference)
    assert "metrics.csv" in caplog.text


def test_an_interrupted_rerun_keeps_a_sweeps_rows(tmp_path, caplog):
    def record(job, status, **more):
        entries = {"job": job, "overrides": [f"lr={job}"], "metric": "loss", "status": status, **more}
        (tmp_path / f".jobs/{job}.json").write_text(json.dumps(entries))

    def scores():
        with (tmp_path / "summary.csv").open() as file:
            return [row["test/loss"] for row in csv.DictReader(file)]

    (tmp_path / ".jobs").mkdir()
    for number in range(3):
        record(number, "finished", metrics={"test/loss": number})
    for _ in range(2):
        retire_records(tmp_path)
        record(0, "finished", metrics={"test/loss": 9})
        record(1, "interrupted")
        (tmp_path / ".jobs/2.json").write_text("")
        summarize(tmp_path, tmp_path)
        assert scores() == ["9", "1", "2"] and "The rows of 2 jobs are from an earlier start" in caplog.text
    summarize(tmp_path, tmp_path, is_complete=True)
    assert scores() == ["9", ""]


@pytest.mark.slow
def test_edited_data_mentions_the_unfinished_run(run, monkeypatch, caplog):
    train("dataset=toy", "seed=1")
    assert "unfinished" not in caplog.text
    read = toy.read
    monkeypatch.setattr(toy, "read", lambda **settings: read(**settings | {"seed": 1}))
    assert train("dataset=toy") != run
    assert f"{run.dir} has the same settings, and is unfinished at step 8" in caplog.text


MODEL = """
import toy, torch
from torch import nn

class Net(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.spare = nn.Linear(2, 2)
        {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("self.more = nn.Linear(2, 2)", "it lacks more.bias"),
        ("del self.spare", "the model has no spare"),
        ("self.spare = nn.Linear(3, 2)", "size mismatch for spare.weight"),
        ("self.register_buffer('more', torch.ones(1))", "it lacks more"),
        ("self.body.insert(1, nn.Identity())", "the model has no body.1"),
        ("self.body = self._modules.pop('body')", None),  # another order of the same parameters
        ("self.spare.requires_grad_(False)", None),
        ("self.parameter_groups = lambda *_, **__: [{'params': [each]} for each in self.parameters()]", None),
    ],
)
def test_a_model_that_was_edited_since_the_stop(edit, message, tmp_path, monkeypatch):
    def use(line):
        (tmp_path / "edited.py").write_text(MODEL.format(line))
        monkeypatch.delitem(sys.modules, "edited", raising=False)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    use("")
    settings = ("dataset=toy", "model._target_=edited.Net")
    reference, run = train(*settings), train(*settings, dir=tmp_path / "run", stop_at="train after 7")
    use(edit)
    if message:
        with pytest.raises(UserError, match=f"does not fit the model: {message}.*Restore the model's code"):
            train(*settings, dir=run.dir)
        use("")
    assert train(*settings, dir=run.dir).result["weights_sha256"] == reference.result["weights_sha256"]


def test_an_edited_config_mentions_the_unfinished_run_of_the_same_command(caplog):
    def start(*edits):
        return execute(
            replace(job("dataset=toy", *edits), command=["train.py"], probes=[toy.Events("train after 2")])
        )

    for edits in ([], ["optimizer.lr=0.1"]):
        with pytest.raises(Stopped):
            start(*edits)
    assert "The config has changed (optimizer.lr: 0.05 -> 0.1)" in caplog.text
