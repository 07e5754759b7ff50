"""The user's code that takes part in a fit, so that a resume can tell whether it was edited.

That is the classes and functions of the model, the callbacks, the data and the optimisers, and all that these name.
Comments, docstrings and formatting do not count. An installed library counts by its version, and so does samestep.
"""

import ast
import inspect
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType

from pytorch_lightning import Trainer

from samestep.state.slots import Slots
from samestep.system.digests import is_library

_PACKAGE = Path(__file__).parents[1]
_LATER_HOOKS = re.compile(r"(test|predict)_(step|dataloader)|on_(test|predict)_\w+")
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class Code:
    """`targets` are the dotted names of further classes and functions, as a config has them."""

    def __init__(self, trainer: Trainer, targets: Iterable[str] = ()) -> None:
        self.own: dict[str, str] = {}  # a checksum of each definition, by its dotted name
        self.libraries = {"samestep": _checksum_of_the_core()}
        self._seen: set[tuple[str, str]] = set()
        slots = Slots(trainer)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        rates = [function for each in schedulers for function in getattr(each, "lr_lambdas", ())]
        attributes = [slot.value for slot in slots.by_path.values() if callable(slot.value)]
        for each in (*slots.owners.values(), *attributes, *trainer.optimizers, *schedulers, *rates):
            self._add(each)
        for module, _, name in (target.rpartition(".") for target in targets):
            self._add_global(sys.modules.get(module), name)

    def _add(self, value: object) -> None:
        if isinstance(value, partial | MethodType):
            self._add(value.func if isinstance(value, partial) else value.__func__)
        elif isinstance(value, FunctionType):
            self._add_definition(value.__module__, value.__qualname__)
        else:
            for kind in (value if isinstance(value, type) else type(value)).__mro__:
                self._add_definition(kind.__module__, kind.__qualname__)

    def _add_global(self, module: ModuleType | None, name: str) -> None:
        if module and name in vars(module):
            if callable(value := vars(module)[name]):
                self._add(value)
            self._add_definition(module.__name__, name)

    def _add_definition(self, module_name: str, name: str) -> None:
        module = sys.modules.get(module_name)
        if not module or (module_name, name) in self._seen:
            return
        self._seen.add((module_name, name))
        if not (file := self._own_file(module)):
            return
        outermost = name.partition(".")[0]
        if outermost != name and inspect.isclass(vars(module).get(outermost)):
            return self._add_definition(module_name, outermost)
        nodes = _definitions(_source(file, module, id(module.__spec__))).get(name, [])
        if text := "\n".join(_text(node) for node in nodes if not isinstance(node, ast.ImportFrom)):
            self.own[f"{module_name}.{name}"] = f"{zlib.crc32(text.encode()):08x}"
        for node in nodes:
            self._add_what_it_names(module, name, node)

    def _add_what_it_names(self, module: ModuleType, name: str, node: ast.AST) -> None:
        if isinstance(node, ast.ImportFrom):  # of a constant, which does not know where it is from
            package = (module.__package__ or "").rsplit(".", node.level - 1)[0] if node.level else ""
            source = sys.modules.get(".".join(filter(None, [package, node.module])))
            for alias in (each for each in node.names if name == (each.asname or each.name)):
                self._add_global(source, alias.name)
            return
        names, attributes = _mentions(node)
        for each in names:
            self._add_global(module, each)
        for attribute in attributes:
            self._add_global(_module_named(module, attribute.value), attribute.attr)

    def _own_file(self, module: ModuleType) -> Path | None:
        """None for a library's module, whose version this notes. The shipped tasks are there to be edited."""
        name, file = module.__name__, Path(vars(module).get("__file__") or "")
        package = name.partition(".")[0]
        if package == "samestep":
            return file if name.startswith("samestep.tasks.") else None
        if not (is_library(name) or {"site-packages", "dist-packages"} & set(file.parts)):
            return file if file.suffix == ".py" and file.is_file() else None
        if package in sys.modules and (version := vars(sys.modules[package]).get("__version__")):
            self.libraries[package] = str(version)
        return None


def edits(earlier: dict[str, str], now: dict[str, str], is_upgraded: bool) -> list[str]:
    """The names of what differs between two `Code.own`. An upgrade of samestep changes its tasks too."""
    names = [name for name in {**earlier, **now} if earlier.get(name) != now.get(name)]
    return [name for name in names if not (is_upgraded and name.startswith("samestep."))]


@cache
def _source(file: Path, module: ModuleType, version: int) -> bytes:
    """It is read once, as the file may be edited while a script's earlier fit runs. A reload is another `version`."""
    return file.read_bytes()


@cache
def _text(node: ast.AST) -> str:
    return ast.unparse(node)


@cache
def _mentions(node: ast.AST) -> tuple[list[str], list[ast.Attribute]]:
    """The global variables that it reads, and its expressions of the form `a.b`."""
    parts = list(ast.walk(node))
    names = [each for each in parts if isinstance(each, ast.Name)]
    local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    local |= {each.arg for each in parts if isinstance(each, ast.arg)}
    attributes = [each for each in parts if isinstance(each, ast.Attribute)]
    return sorted({each.id for each in names} - local), attributes


def _module_named(within: ModuleType, node: ast.expr) -> ModuleType | None:
    """The module that an expression such as `lab.losses` stands for, if any."""
    found = None
    if isinstance(node, ast.Name):
        found = vars(within).get(node.id)
    elif isinstance(node, ast.Attribute) and (outer := _module_named(within, node.value)):
        found = vars(outer).get(node.attr)
    return found if isinstance(found, ModuleType) else None


@cache
def _definitions(source: bytes) -> dict[str, list[ast.AST]]:
    """A file's classes and functions by their `__qualname__`, and the statements that set its global variables."""
    found: dict[str, list[ast.AST]] = defaultdict(list)

    def visit(node: ast.AST, prefix: str) -> None:
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            if not isinstance(node, ast.Lambda) and ast.get_docstring(node, clean=False) is not None:
                del node.body[0]
            if isinstance(node, ast.ClassDef):
                _drop_later_hooks(node)
            name = prefix + getattr(node, "name", "<lambda>")
            found[name].append(node)
            prefix = f"{name}." if isinstance(node, ast.ClassDef) else f"{name}.<locals>."
        for child in ast.iter_child_nodes(node):
            visit(child, prefix)

    with suppress(SyntaxError, ValueError):  # it is being edited, and was imported before that
        visit(tree := ast.parse(source), "")
        for statement in tree.body:
            if isinstance(statement, ast.ImportFrom):
                for alias in statement.names:
                    found[alias.asname or alias.name].append(statement)
            elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                for part in ast.walk(statement):
                    if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                        found[part.id].append(statement)
    return dict(found)


def _drop_later_hooks(node: ast.ClassDef) -> None:
    """Those of a test or a prediction are no part of a fit, unless the class itself names them."""
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    if hooks := [each for each in methods if _LATER_HOOKS.fullmatch(each.name)]:
        named = {getattr(each, "attr", None) or getattr(each, "id", None) for each in ast.walk(node)}
        node.body = [each for each in node.body if each not in hooks or each.name in named]


@cache
def _checksum_of_the_core() -> str:
    checksum = 0
    for file in sorted(_PACKAGE.rglob("*.py")):
        if not file.is_relative_to(_PACKAGE / "tasks"):
            checksum = zlib.crc32(file.read_bytes(), checksum)
    return f"{checksum:08x}"
