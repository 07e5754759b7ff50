"""No command replaces a file that it did not write."""

from pathlib import Path

import pytest
import toy
from harness import evaluate, predict

from samestep.commands.outputs import own_output
from samestep.errors import UserError


@pytest.fixture
def checkpoint(train):
    return f"checkpoint={train('dataset=toy', 'trainer.max_steps=1').path()}"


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
        with pytest.raises(UserError, match=f"output={name} exists"):
            predict(checkpoint, "query=third", *keys)
        assert Path(name).read_text() == "mine"


def test_an_empty_file_needs_no_receipt(tmp_path):
    (path := tmp_path / "found.png").touch()
    with own_output(path):
        path.write_bytes(b"new")
    assert path.read_bytes() == b"new"


def test_what_a_failure_left_is_replaced(tmp_path):
    path = tmp_path / "next.csv"
    with pytest.raises(ZeroDivisionError), own_output(path):
        path.write_text("half")
        raise ZeroDivisionError
    with own_output(path):
        path.write_text("whole")
    assert path.read_text() == "whole"


def test_an_evaluation_replaces_only_an_earlier_one(checkpoint, tmp_path):
    folder = f"run.dir={tmp_path}"
    for name, text in [("result.json", '{"mae": 3}'), ("result.json", "3"), ("report.html", "<p>Mine")]:
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match=f"run.dir=.* holds a {name}"):
            evaluate(checkpoint, folder)
        assert (tmp_path / name).read_text() == text
        (tmp_path / name).unlink()
    assert evaluate(checkpoint, folder) == evaluate(checkpoint, folder)
