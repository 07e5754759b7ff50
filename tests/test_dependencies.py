"""Every library that the source imports is declared, and not merely brought along by another."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from harness import ROOT


def normalized(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    declared = set(map(normalized, project["dependencies"] + extras))
    imported = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                )
                imported |= {name.partition(".")[0] for name in names}
    providers = packages_distributions()
    libraries = imported - set(sys.stdlib_module_names) - {"samestep"}
    assert [
        name for name in libraries if not declared & set(map(normalized, providers.get(name, [name])))
    ] == []
