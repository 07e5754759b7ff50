"""Between the user and Hydra: arguments in the form that it needs, and its errors in plain words."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from samestep.config.job import Job, Result

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

FLAGS_WITH_A_VALUE = ["--cfg", "-c", "--package", "-p", "--experimental-rerun"]
FLAGS_WITH_A_VALUE += ["--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd"]
_LITERAL = r"(?i)true|false|-?[\d.]+(e-?\d+)?(,-?[\d.]+)*|\[[\w.,-]*\]"  # a switch, numbers or a simple list


def prepared(arguments: list[str], config_name: str) -> list[str]:
    """The overrides and then the flags, since argparse refuses overrides on both sides of a flag."""
    overrides: list[str] = []
    flags: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        # After any other flag, such as --info, a word is its value unless it has the form of an override.
        optional_value = re.fullmatch(r"-[\w-]+", before) and not re.search("=|^~", argument)
        is_flag = argument.startswith("-") or before in FLAGS_WITH_A_VALUE or optional_value
        (flags if is_flag else overrides).append(argument)
    return (overrides if config_name == "train" else _for_a_checkpoint(overrides)) + flags


def _for_a_checkpoint(overrides: list[str]) -> list[str]:
    chooses_data = any(override.startswith(("dataset=", "experiment=")) for override in overrides)
    questions = set(map(str, OmegaConf.load(CONF / "predict.yaml"))) - {"defaults"}
    result = []
    for override in overrides:
        key, _, value = override.partition("=")
        is_text = key == "checkpoint" or (key in questions and not re.fullmatch(_LITERAL, value))
        if is_text and not re.fullmatch(r"null|'.*'|\".*\"", value):
            # A sentence or a path is text, whatever commas, quotes or dollars it holds.
            escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
            override = f"{key}={QuotedString(escaped, Quote.single).with_quotes()}"
        elif key.startswith(("dataset.", "model.")) and not chooses_data:
            override = f"++{override}"  # it changes the checkpoint's settings, which Hydra has not seen
        result.append(override)
    return result


def typed_command() -> list[str]:
    return [Path(sys.executable).name, *sys.orig_argv[1:]]


def job_from(work: Callable[[Job], Result], config_name: str, cfg: DictConfig, hydra: Any) -> Job:
    """`hydra` is Hydra's own part of the config."""
    values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    return Job(
        work,
        values,
        trains=config_name == "train",
        choices=dict(hydra.runtime.choices),
        overrides=OmegaConf.to_container(hydra.overrides.task, resolve=False),  # type: ignore[arg-type]
        config_dirs=[source.path for source in hydra.runtime.config_sources if source.schema == "file"],
        sweep_folder=Path(hydra.sweep.dir).expanduser() if hydra.mode == RunMode.MULTIRUN else None,
        number=int(hydra.job.get("num", 0)),
    )


def explained(error: Exception) -> str:
    """One of Hydra's or OmegaConf's errors as a message that names the way out."""
    text = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown. Choose from: {', '.join(error.options)}."
    if isinstance(error, MissingConfigException) and re.search("optuna|submitit|tpe", text):
        return f"{text}\nInstall the plugin: pip install '.[optuna]' or '.[slurm]' in the checkout."
    if unknown := re.match(r"Could not override '(.*)'\.\nTo append", text):
        return (
            f"{unknown[1]} is not a setting here. Check its spelling against `--cfg job`, or write "
            f"+{unknown[1]}=... to add it."
        )
    if isinstance(error, OmegaConfBaseException):
        reason = "it has no default" if isinstance(error, MissingMandatoryValue) else text.splitlines()[0]
        return f"Set {error.full_key}=... on the command line: {reason}."
    if isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {str(error.__cause__).splitlines()[0]}"
    return text
