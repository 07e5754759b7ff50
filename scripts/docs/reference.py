"""Writes docs/reference.md from the docstrings of the public API and of the settings. `make docs` runs it."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import samestep
from samestep.commands.launch.command_line import CONF
from samestep.config import settings
from samestep.system.types import described

PAGE = Path(__file__).parents[2] / "docs/reference.md"
INTRODUCTION = """# Reference

`make docs` writes this page from the code, so change the docstrings and not the page.

## Settings

Change a setting on the command line, as in `loader.batch_size=32`, or in a YAML file. The defaults are those of
`conf/train.yaml`; a data set or a model may bring others, which `--cfg job` shows. A setting that is marked *identity*
affects the result, so another value starts [another run](resume.md#which-run-a-command-means).
"""


def tree_of(code: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]


def documented_fields(tree: ast.ClassDef) -> dict[str, str]:
    """The text that follows each annotated attribute."""
    return {
        ast.unparse(line.target): " ".join(str(ast.literal_eval(after.value)).split())
        for line, after in zip(tree.body, tree.body[1:], strict=False)
        if isinstance(line, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def defaults(name: str) -> Any:
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return OmegaConf.to_container(compose(name, ["dataset=[]"]))


def table(title: str, group: type, values: Any, prefix: str = "", counts: bool = True) -> Iterator[str]:
    texts, inner = documented_fields(tree_of(group)), []
    yield f"\n### {title}\n\n| key | default | takes | meaning |\n|---|---|---|---|"
    for each in fields(group):
        key, in_identity = prefix + each.name, counts and each.metadata["identity"] != "never"
        if isinstance(each.type, type) and is_dataclass(each.type):
            inner.append(table(f"`{key}`", each.type, values[each.name], f"{key}.", in_identity))
        elif each.name in texts:
            value = values.get(each.name, None if each.default is MISSING else each.default)
            shown = re.sub(r"\$\{oc\.env:(\w+),.*", r"$\1", json.dumps(value).strip('"')).replace(
                "???", "required"
            )
            text = texts[each.name] + " *Identity.*" * in_identity
            yield f"| `{key}` | `{shown}` | {described(each.type)} | {text} |"
    for lines in inner:
        yield from lines


def as_markdown(docstring: str | None) -> str:
    """With each example in a code block."""
    paragraphs = re.sub(r" +# doctest:.*", "", docstring or "").split("\n\n")
    return "\n\n".join(f"```pycon\n{each}\n```" if each.startswith(">>>") else each for each in paragraphs)


def signature(name: str, tree: ast.FunctionDef) -> str:
    """Without the types, which the text gives where they matter."""
    for argument in ast.walk(tree.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(tree.args))})"


def api(name: str) -> Iterator[str]:
    tree = tree_of(getattr(samestep, name))
    yield f"\n### samestep.{name}\n"
    methods = [
        each for each in tree.body if isinstance(each, ast.FunctionDef) and isinstance(tree, ast.ClassDef)
    ]
    for call in (
        [tree] if isinstance(tree, ast.FunctionDef) else [each for each in methods if each.name == "__init__"]
    ):
        if not signature(name, call).endswith("()"):
            yield f"`{signature(f'samestep.{name}', call)}`\n"
    yield as_markdown(ast.get_docstring(tree))
    if isinstance(tree, ast.ClassDef):
        yield ""
        yield from (f"- **`{field}`**: {text}" for field, text in documented_fields(tree).items())
        for method in methods:
            if (text := ast.get_docstring(method)) and not method.name.startswith("_"):
                is_property = any("property" in ast.unparse(each) for each in method.decorator_list)
                shown = method.name if is_property else signature(method.name, method)
                yield f"- **`{shown}`**: {' '.join(text.partition('>>>')[0].split())}"


def page() -> str:
    lines = [INTRODUCTION.rstrip(), *table("At the top", settings.Settings, defaults("train"))]
    for command, group in (
        ("eval", "EvalSettings"),
        ("replay", "ReplaySettings"),
        ("export", "ExportSettings"),
    ):
        lines += table(f"`{command}.py`", getattr(settings, group), defaults(command))
    with suppress(ImportError):  # federation can be deleted
        from samestep.federated.settings import FederationSettings

        values = OmegaConf.to_container(OmegaConf.load(CONF / "federation/fedavg.yaml"))
        lines += table("`federation`", FederationSettings, values, "federation.")
    lines += ["\n## Python", *(line for name in samestep.__all__ for line in api(name))]
    text = re.sub(r"(?<=ee )docs/([\w-]+\.md)", r"[\1](\1)", "\n".join(lines))
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
