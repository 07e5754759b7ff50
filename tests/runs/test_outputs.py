"""No command replaces a file that it did not write."""

import hashlib
import shutil
from pathlib import Path

import pytest
import toy
from harness import ROOT, evaluate, predict

from samestep.errors import UserError
from samestep.runs.outputs import Output


@pytest.fixture
def checkpoint(train):
    return f"checkpoint={train('dataset=toy', 'trainer.max_steps=1').path()}"


@pytest.mark.slow
def test_any_tasks_answer_replaces_only_its_own_output(checkpoint, tmp_path, monkeypatch):
    def answer(self, query: str, output="answer.txt"):
        Path(output).write_text(query)

    monkeypatch.setattr(toy.Net, "answer", answer)
    monkeypatch.chdir(tmp_path)
    for query in ("first", "second"):
        predict(checkpoint, f"query={query}")
        assert Path("answer.txt").read_text() == query
    for name, keys in {"answer.txt": [], "notes.txt": ["output=notes.txt"]}.items():
        Path(name).write_text("mine")
        with pytest.raises(UserError, match=f"{name} exists.*name another output"):
            predict(checkpoint, "query=third", *keys)
        assert Path(name).read_text() == "mine"


def test_an_empty_file_needs_no_receipt(tmp_path):
    (path := tmp_path / "found.png").touch()
    with Output(path, "output").written_in_place():
        path.write_bytes(b"new")
    assert path.read_bytes() == b"new"


def test_what_a_failure_left_is_replaced(tmp_path):
    path = tmp_path / "next.csv"
    with pytest.raises(ZeroDivisionError), Output(path, "output").written_in_place():
        path.write_text("half")
        raise ZeroDivisionError
    with Output(path, "output").written_in_place():
        path.write_text("whole")
    assert path.read_text() == "whole"


def test_an_evaluation_replaces_only_an_earlier_one(checkpoint, tmp_path):
    folder = f"run.dir={tmp_path}"
    for name, text in [("result.json", '{"mae": 3}'), ("result.json", "3"), ("report.html", "<p>Mine")]:
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match=f"{name} exists.*name another run.dir"):
            evaluate(checkpoint, folder)
        assert (tmp_path / name).read_text() == text
        (tmp_path / name).unlink()
    assert evaluate(checkpoint, folder) == evaluate(checkpoint, folder)


def test_the_outputs_of_an_earlier_release_are_still_ours(tmp_path):
    """Those of predict.py had a receipt of one checksum, and the others none."""
    (path := tmp_path / "next.csv").write_text("old")
    (tmp_path / ".next.csv.samestep").write_text(hashlib.sha256(b"old").hexdigest())
    Output(path, "output").require_free()
    folder = shutil.copytree(ROOT / "tests/released/format-2/export", tmp_path / "export")
    (folder / "README.md").write_text("mine")
    with Output(folder / "config.yaml", "output").replaced() as new:
        (new / "model.safetensors").write_text("new")
    assert {each.name: each.read_text() for each in folder.glob("[!.]*")} == {
        "README.md": "mine",
        "model.safetensors": "new",
    }
