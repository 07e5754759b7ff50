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
    found = {
        str(file.relative_to(tmp_path)) for file in source_digests({"aa.Net"}).keys() - source_digests(set())
    }
    assert found == files.keys() - {"cc.py"} and not {"aa", "bb"} & sys.modules.keys()


def optional_packages(targets):
    parts = [
        file.relative_to(PACKAGE).parts for file in source_digests(targets) if file.is_relative_to(PACKAGE)
    ]
    return {each[1] if each[0] == "tasks" else each[0] for each in parts if is_optional(each)}


def is_optional(parts):
    return parts[0] == "federated" or (parts[0] == "tasks" and len(parts) > 2)


@pytest.mark.parametrize("task", [path.parent.name for path in PACKAGE.glob("tasks/*/__init__.py")])
def test_a_task_counts_only_where_it_is_used(task, tmp_path, monkeypatch):
    assert PACKAGE / "trainer/fit_loop.py" in source_digests(set())
    assert optional_packages({"toy.Net", "samestep.data.samplers.RandomSampler"}) == set()
    assert optional_packages({f"samestep.tasks.{task}.module.Model"}) == {task}
    (tmp_path / "mine.py").write_text(f"from samestep.tasks import {task}")
    monkeypatch.syspath_prepend(tmp_path)
    assert optional_packages({"mine.Model"}) == {task}


def test_so_does_federation():
    assert source_digests({"samestep.federated"}).keys() - source_digests(set()) == set(
        PACKAGE.glob("federated/*.py")
    )
