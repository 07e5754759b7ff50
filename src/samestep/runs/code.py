"""The source files that a run depends on. If one changes, a finished run is out of date.

Code counts by whole packages, since a package may load its own modules in ways that no import statement shows.
Within samestep, federation and each task are packages of their own, and count only if the run uses them.
Comments, docstrings and formatting do not count.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path

from samestep.system.checksums import short_digest

_THIS_FILE = Path(__file__).read_bytes()  # a digest that another version has noted does not hold
_as_imported: dict[Path, str] = {}


def code_digest(targets: Set[str], is_federated: bool) -> str:
    return short_digest(source_digests(targets, is_federated))


def source_digests(targets: Set[str], is_federated: bool = False) -> dict[str, str]:
    """By the name of each module of the `used_packages`. samestep's core counts as one."""
    packages = used_packages({*targets, "samestep.federated"} if is_federated else {*targets}) - {"samestep"}
    files = {module.removesuffix(".__init__"): file for each in packages for module, file in _modules(each)}
    texts = {module: file.read_bytes() for module, file in sorted(files.items())}
    # A docstring may be a prompt. A bare `__doc__` is that of its own file.
    reads_any = any(re.search(rb"\.__doc__\b|\bgetdoc\b", text) for text in texts.values())
    own = {
        module: _digest(files[module], text, with_docstrings=reads_any or b"__doc__" in text)
        for module, text in texts.items()
    }
    core = {module: _as_imported.get(file) or _digest(file, file.read_bytes()) for module, file in _core()}
    return own | {"samestep.core": short_digest(core)}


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
            _as_imported[file] = _digest(file, file.read_bytes())


@cache
def _digest(file: Path, code: bytes, with_docstrings: bool = False) -> str:
    """Parsing the core takes most of a second, so each file's digest is noted beside its bytecode."""
    note = Path(cache_from_source(str(file))).with_suffix(".digest")
    key = f"{sha256(_THIS_FILE + code).hexdigest()} {with_docstrings}"
    with suppress(OSError, ValueError, KeyError):
        return json.loads(note.read_bytes())[key]
    try:
        digest = short_digest(list(_words(ast.parse(code), with_docstrings)))
    except (SyntaxError, ValueError, RecursionError):
        digest = short_digest(code.hex())
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({key: digest}))
    return digest


def _words(tree: ast.AST, with_docstrings: bool) -> Iterator[object]:
    """All that a syntax tree holds. Unlike `ast.dump`, this is the same under every version of Python."""
    pending: list[object] = [tree]
    while pending:
        match node := pending.pop():
            case ast.Constant():
                yield [repr(node.value)]
            case ast.JoinedStr():  # in which some versions leave empty pieces
                yield "f-string"
                pending.append([each for each in node.values if getattr(each, "value", None) != ""])
            case ast.AST():
                yield type(node).__name__
                pending.append("its end")
                for name in node._fields:
                    part = getattr(node, name)
                    if name == "body" and isinstance(part, list) and not with_docstrings:
                        part = [each for each in part if not _is_idle(each)]
                    if part is not None and part != []:
                        pending += [part, name]
            case list():
                yield len(node)
                pending += node
            case _:
                yield node


def _is_idle(node: object) -> bool:
    """A docstring, or what stands in a body that has nothing else."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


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
