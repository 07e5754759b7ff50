"""Which source files count as a run's code."""

import sys

import pytest
from harness import ROOT

from samestep.runs.code import source_digests

PACKAGE = ROOT / "src/samestep"


@pytest.mark.parametrize(
    "line",
    [
        "import os, bb",
        "import os; import bb as b",
        "if True: import bb",
        "import os, \\\n    bb",
        "from bb import (\n    x,\n)",
        "def later():\n    import json, bb.inner",
    ],
)
def test_every_form_of_import_is_followed(line, tmp_path, monkeypatch):
    files = {"aa.py": f'"""\nimport cc\n"""\n{line}', "bb/__init__.py": "", "bb/broken.py": "(", "cc.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert source_digests({"aa.Net"}).keys() == {"aa", "bb", "bb.broken", "samestep.core"}
    assert not {"aa", "bb"} & sys.modules.keys()


def optional_packages(targets):
    return {name.split(".")[2] for name in source_digests(targets) if name.startswith("samestep.tasks.")}


@pytest.mark.parametrize("task", [path.parent.name for path in PACKAGE.glob("tasks/*/__init__.py")])
def test_a_task_counts_only_where_it_is_used(task, tmp_path, monkeypatch):
    assert optional_packages({"toy.Net", "samestep.data.samplers.RandomSampler"}) == set()
    assert optional_packages({f"samestep.tasks.{task}.module.Model"}) == {task}
    (tmp_path / "mine.py").write_text(f"from samestep.tasks import {task}")
    monkeypatch.syspath_prepend(tmp_path)
    assert optional_packages({"mine.Model"}) == {task}


def test_so_does_federation():
    assert len(source_digests(set(), is_federated=True)) == 1 + len([*PACKAGE.glob("federated/*.py")])


def test_the_core_counts(monkeypatch):
    before = source_digests(set())
    monkeypatch.setattr("samestep.runs.code._as_imported", {PACKAGE / "trainer/fit_loop.py": "edited"})
    assert source_digests(set()) != before


MODULE = """
class Net:
    def loss(self, x, scale=1):
        if x:
            x = x + 0
        return f"{x:>{scale}}" + "a"
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("class Net:", '"""A module."""\n# why\n\n\nclass Net:  # what\n    """A class."""', False),
        ("(self, x, scale=1):", "(\n  self,\n  x,\n  scale = 1,\n):\n        'Its loss.'", False),
        ('"a"', "('a')", False),
        ("\n", "\r\n", False),
        ("=1", "=1.0", True),
        ("=1", "=True", True),
        ("+ 0", "+ None", True),
        ("+ 0", "- 0", True),
        ('"a"', '""', True),
        ('"a"', 'b"a"', True),
        ("{x:", "{x!r:", True),
        ("        return", "            return", True),
    ],
)
def test_only_what_the_code_does_counts(old, new, counts, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(MODULE)
    before = source_digests({"mine.Net"})
    (tmp_path / "mine.py").write_text(MODULE.replace(old, new))
    assert (source_digests({"mine.Net"}) != before) == counts


@pytest.mark.parametrize(
    ("text", "other_file", "counts"),
    [
        ('"""{}"""\nPROMPT = __doc__', "", True),
        ('import other\nclass Ask:\n    """{}"""', "import mine\nPROMPT = mine.Ask.__doc__", True),
        ('import other\nclass Ask:\n    """{}"""', "HELP = __doc__", False),
    ],
)
def test_docstrings_count_where_the_code_reads_them(text, other_file, counts, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "other.py").write_text(other_file)
    found = []
    for prompt in ("Answer briefly.", "Answer at length."):
        (tmp_path / "mine.py").write_text(text.format(prompt))
        found.append(source_digests({"mine.Net"}))
    assert (found[0] != found[1]) == counts


def test_where_a_statement_stands_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("try: f()\nexcept: pass", "try: pass\nexcept: f()"):
        (tmp_path / "mine.py").write_text(text)
        found.append(source_digests({"mine.Net"}))
    assert found[0] != found[1]
