"""A run that is trained anew gets a folder beside the earlier one: `name~2`, `name~3` and so on."""

from glob import escape
from pathlib import Path

from samestep.remote.storage import look_for_runs


def siblings_of(base: Path) -> list[Path]:
    """`base`, and then those that are there, the newest last."""
    suffixes = [path.name.rpartition("~")[2] for path in base.parent.glob(f"{escape(base.name)}~*")]
    return [
        base,
        *(
            base.with_name(f"{base.name}~{number}")
            for number in sorted(filter(str.isdecimal, suffixes), key=int)
        ),
    ]


def newest_sibling(folder: Path) -> Path:
    """The run that a run's folder stands for."""
    if folder.name in ("", ".."):
        return folder
    look_for_runs(folder, f"{folder.name}~")
    return [folder, *(path for path in siblings_of(folder) if (path / "run.json").is_file())][-1]
