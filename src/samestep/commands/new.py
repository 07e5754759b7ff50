"""samestep-new NAME: writes a small project that depends on samestep. Its files are in `project/`, beside this one."""

import argparse
import json
import keyword
import re
import sys
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

import jinja2

from samestep.commands.launch.command_line import CONF
from samestep.errors import RunError, UserError
from samestep.system import failures

TEMPLATES = Path(__file__).with_name("project")


def main() -> None:
    parser = argparse.ArgumentParser(
        "samestep-new", description="Start a project: a task, its configs and a test."
    )
    parser.add_argument(
        "folder", type=Path, metavar="NAME", help="a new or empty folder, which also names the package"
    )
    folder = parser.parse_args().folder
    try:
        with failures.explained():
            written = write_project(folder)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    print("\n  ".join([f"{folder} now holds:", *written]))
    print("In that folder, samestep-train trains its task. Its README.md says what to edit.")


def write_project(folder: Path) -> list[str]:
    name = _package_name(folder.resolve().name)
    if folder.exists() and (
        not folder.is_dir() or any(path.name not in (".git", ".venv") for path in folder.iterdir())
    ):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another name.")
    values, written = {"name": name, "requirement": json.dumps(_requirement())}, []
    for template in sorted(TEMPLATES.rglob("*.jinja")):
        within = template.relative_to(TEMPLATES).with_suffix("").as_posix().replace("NAME", name)
        (path := folder / within).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(jinja2.Template(template.read_text(), keep_trailing_newline=True).render(values))
        written.append(within)
    return written


def _package_name(text: str) -> str:
    name = text.replace("-", "_").lower()
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name):
        raise UserError(
            f"{text!r} cannot name a Python package. Take letters, digits and dashes, as in bird-songs."
        )
    found = find_spec(name)
    is_a_config = any(CONF.glob(f"*/{name}.yaml"))
    if (
        (found and found.origin)
        or is_a_config
        or name in ("conf", "data", "outputs", "tests", "yes", "no", "on", "off", "true", "false", "null")
    ):
        raise UserError(
            f"{name} is taken, by a module, a folder or a config. Choose another, such as my-{text}."
        )
    return name


def _requirement() -> str:
    """From where this very samestep was installed, since an index may have another package of its name."""
    try:
        installed = distribution("samestep")
    except PackageNotFoundError:  # it runs from a checkout
        return f"samestep @ {CONF.parent.as_uri()}"
    if not (origin := json.loads(installed.read_text("direct_url.json") or "{}")):
        return f"samestep=={installed.version}"
    if vcs := origin.get("vcs_info"):
        return f"samestep @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"samestep @ {origin['url']}"
