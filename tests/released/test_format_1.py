"""Runs of format 1 open and go on. They get other random numbers, so their weights end elsewhere."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import Run, evaluate, predict
from released import cases
from released.checks import OTHER_NOISE, assert_same_course, continued, need_packages_in, witness

from samestep.runs import listing

KEPT = Path(__file__).with_name("format-1")
TASKS = {"retrieval": "retrieval", "traffic": "traffic", "federated": "traffic"}


@pytest.fixture(params=cases.FORMAT_1)
def name(request, tmp_path, monkeypatch):
    """A case, with its stopped run in outputs/ as the release left it."""
    need_packages_in(f"samestep.tasks.{TASKS[request.param]}" if request.param in TASKS else "")
    need_packages_in(f"samestep.{request.param}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_DATA", str(shutil.copytree(KEPT / "data", tmp_path / "data")))
    cases.write_flow(tmp_path / "flow.csv")
    shutil.copytree(KEPT / request.param / "stopped", tmp_path / "outputs")
    return request.param


def expected_of(name):
    return json.loads((KEPT / name / "expected.json").read_text())


def test_a_stopped_run_is_found_and_continues_on_the_same_batches(name, tmp_path, caplog, notes):
    expected, (folder,) = expected_of(name), (tmp_path / "outputs").iterdir()
    run, stopped_at = Run(folder), expected["stopped at"]
    result = continued([*cases.FORMAT_1[name].split(), cases.EXACT], run.path("last"), notes)
    assert result["folder"] == str(folder)
    assert re.search(rf"Resuming from .* (step|round) {stopped_at}\b", caplog.text)
    assert caplog.text.count(OTHER_NOISE) == 1
    assert_same_course(run, expected["trace"], expected["rows"], steps=stopped_at)
    assert result.keys() >= expected["result"].keys()
    for key in ("status", "step", "epoch", "total_steps"):
        assert result[key] == expected["result"][key], key
    # The checkpoints that it has written since must describe the same model.
    best = "clients/1/best.ckpt" if name == "federated" else "checkpoints/best.ckpt"
    scores = evaluate(f"checkpoint={folder / best}", *cases.TRUSTED.get(name, ()))["metrics"]
    own = result["clients"][1]["metrics"] if name == "federated" else result["metrics"]
    assert scores == pytest.approx({key: own[key] for key in own if key.startswith("test/")})


def test_its_checkpoint_is_scored_and_answers(name, tmp_path, capsys):
    expected = expected_of(name)
    (path,) = [*(KEPT / name).glob("client.ckpt")] or tmp_path.glob("outputs/*/checkpoints/best.ckpt")
    here = ["dataset.path=flow.csv"] if TASKS.get(name) == "traffic" else []
    scores = evaluate(f"checkpoint={path}", *here, *cases.TRUSTED.get(name, ()))["metrics"]
    assert {key: scores[key] for key in expected["scores"]} == pytest.approx(expected["scores"], abs=1e-8)
    if name in cases.QUESTIONS:
        capsys.readouterr()
        predict(f"checkpoint={path}", *here, *cases.QUESTIONS[name])
        ours, theirs = (
            re.sub(r"\S*data/", "", text) for text in (capsys.readouterr().out, expected["answer"])
        )
        assert ours == theirs


def test_a_stopped_plain_script_continues(tmp_path, caplog, notes):
    folder = shutil.copytree(KEPT / "fit/stopped", tmp_path / "run")
    cases.plain_script(folder, callbacks=[witness(torch.load(folder / "last.ckpt"), is_study=False)])
    assert "at step 5" in caplog.text and OTHER_NOISE in caplog.text and notes("witnessed") == ["5"]
    assert torch.load(folder / "last.ckpt")["global_step"] == 12


def test_its_runs_are_listed():
    assert [row[1] for row in listing.rows(KEPT / "sources/stopped")] == ["interrupted"]
