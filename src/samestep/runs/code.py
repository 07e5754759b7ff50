"""The source files that a run depends on. If one changes, a finished run is out of date.

Code counts by whole packages, since a package may load its own modules in ways that no import statement shows.
Within samestep, federation and each task are packages of their own, and count only if the run uses them.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import find_spec, resolve_name
from pathlib import Path

_as_imported: dict[Path, str] = {}


def code_digest(targets: Set[str], is_federated: bool) -> str:
    used = {*targets, "samestep.federated"} if is_federated else set(targets)
    return sha256(json.dumps(sorted(source_digests(used).values())).encode()).hexdigest()[:10]


def source_digests(targets: set[str]) -> dict[Path, str]:
    """Of the files of samestep's core and of the `used_packages`."""
    others = [each for package in used_packages(targets) - {"samestep"} for each in _modules(package)]
    return {file: _digest(file) for _, file in (*_core(), *others)}


def used_packages(targets: set[str]) -> set[str]:
    """Those that hold `targets`, and those that these import. An installed library is not searched."""
    pending, seen = set(map(_package_of, targets)), {"samestep"}
    while pending := pending - seen:
        seen.add(package := pending.pop())
        for module, file in _modules(package):
            pending |= set(map(_package_of, _imports(module, file.read_bytes())))
    return seen


def note_the_imported_core() -> None:
    """A sweep's jobs have these modules as they are now, even if their files are edited later."""
    for module, file in _core():
        if module in sys.modules and file not in _as_imported:
            _as_imported[file] = _digest(file)


def _digest(file: Path) -> str:
    return _as_imported.get(file) or sha256(file.read_bytes()).hexdigest()


@cache
def _core() -> list[tuple[str, Path]]:
    return [(module, file) for module, file in _modules("samestep") if _package_of(module) == "samestep"]


def _package_of(name: str) -> str:
    optional = re.match(r"samestep\.(federated\b|tasks\.\w+)", name)
    return optional[0] if optional else name.partition(".")[0]


def _modules(package: str) -> Iterator[tuple[str, Path]]:
    """The name and file of each module of a package. An installed library, other than samestep, has none."""
    try:
        spec = None if package in sys.stdlib_module_names else find_spec(package)
    except (ImportError, ValueError):
        return
    for root in map(Path, (spec.submodule_search_locations or [spec.origin or ""]) if spec else []):
        installed = {"site-packages", "dist-packages"} & set(root.parts)
        if root.name and (not installed or package.partition(".")[0] == "samestep"):
            if root.is_file():
                yield package, root
            for file in filter(Path.is_file, root.rglob("*.py")):
                yield ".".join([package, *file.relative_to(root).with_suffix("").parts]), file


@cache
def _imports(module: str, code: bytes) -> list[str]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # a file that does not parse cannot be in use
        for node in _statements(ast.parse(code)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative import that leads outside the package
                    source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                    names += [f"{source}.{alias.name}" for alias in node.names]
    return names


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth. Unlike `ast.walk`, it leaves out the expressions, which are most of a file."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)
