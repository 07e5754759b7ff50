"""Between the user and Hydra: arguments in the form that it needs, and its errors in plain words."""

import argparse
import difflib
import itertools
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from samestep.config import checks
from samestep.config.direction import default_mode
from samestep.config.fields import declared_keys
from samestep.config.job import Job, Result
from samestep.config.settings import Settings
from samestep.errors import install_extra
from samestep.system import credentials, urls

_PACKAGE = Path(__file__).resolve().parents[2]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

# For what must lie on this machine, where `paths.outputs` is a URL.
OmegaConf.register_new_resolver(
    "samestep.local", lambda value: str(urls.local_path(value)) if urls.is_url(value) else value, replace=True
)

OmegaConf.register_new_resolver("samestep.mode", default_mode, replace=True)

FLAGS_WITH_A_VALUE = ["--cfg", "-c", "--package", "-p", "--experimental-rerun"]
FLAGS_WITH_A_VALUE += ["--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd"]
_ENTRY = re.compile(r"""(\w+): *('[^']*'|"[^"]*"|\$\{[^}]*}|[^,{}\[]+)""")  # of a dict
_MEANT_FOR_HYDRA = re.compile(
    r"[a-z_]*\(.*,.*\)|\{.*:.*\}"
)  # a tuple, a function of several values, or a dict
_LITERAL = r"(?i)true|false|-?[\d.]+(e-?\d+)?|\[[\w.,-]*\]"  # a switch, a number or a simple list


def flags_last(arguments: list[str]) -> list[str]:
    """The overrides and then the flags, since argparse refuses overrides on both sides of a flag."""
    overrides: list[str] = []
    flags: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        # After any other flag, such as --info, a word is its value unless it has the form of an override.
        optional_value = re.fullmatch(r"-[\w-]+", before) and not re.search("=|^~", argument)
        is_flag = argument.startswith("-") or before in FLAGS_WITH_A_VALUE or optional_value
        (flags if is_flag else overrides).append(argument)
    return overrides + flags


def for_hydra(arguments: list[str], config_name: str) -> list[str]:
    """With quotes around each value that Hydra's grammar would refuse, such as `flow (1).csv` or `Müller`."""
    result: list[str] = []
    sweeps = any(
        re.fullmatch(r"--multirun|-m|hydra.mode=MULTIRUN|(sweep|variants)=.*", each) for each in arguments
    )
    if "WANDB_SWEEP_ID" in os.environ:
        arguments = list(map(_from_wandb_agent, arguments))
    for argument in arguments if config_name == "train" else for_a_checkpoint(arguments):
        key, equals, value = argument.partition("=")
        is_override = (
            equals and not key.startswith("-") and result[-1:] not in [[flag] for flag in FLAGS_WITH_A_VALUE]
        )
        result.append(f"{key}={_readable(value, sweeps)}" if is_override else argument)
    return result


def _from_wandb_agent(argument: str) -> str:
    """It passes a trial's settings as `--key=value`, with Python's spelling of the value."""
    key, equals, value = argument.partition("=")
    if not (key.startswith("--") and equals) or key in (*FLAGS_WITH_A_VALUE, "--info"):
        return argument
    return f"{key[2:]}={'null' if value == 'None' else value}"


def _readable(value: str, may_be_several: bool) -> str:
    if re.fullmatch(r"[\w./+-]*", value, re.ASCII):
        return value
    with suppress(HydraException):
        OverridesParser.create().parse_override(f"key={value}")
        return value
    parts = _split_outside_brackets(value)
    if parts is None or _MEANT_FOR_HYDRA.fullmatch(value):
        return value  # a slip, such as [64,128 or (384,128), which Hydra's message then shows
    if may_be_several and len(parts) > 1:
        return ",".join(_readable(part.strip(), may_be_several=False) for part in parts)
    if value.startswith("[") and value.endswith("]") and _split_outside_brackets(value[1:-1]):
        return f"[{_readable(value[1:-1], may_be_several=True)}]"
    return QuotedString(value, Quote.single).with_quotes()


def _split_outside_brackets(value: str) -> list[str] | None:
    """At its commas. None if the brackets do not match."""
    parts, depth = [""], 0
    for character in value:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return None
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return None if depth else parts


def for_a_checkpoint(arguments: list[str]) -> list[str]:
    """The arguments of a command that takes a checkpoint, as Hydra needs them."""
    chooses_data = any(argument.startswith(("dataset=", "experiment=")) for argument in arguments)
    sweeps = "--multirun" in arguments or "-m" in arguments
    questions = set(map(str, OmegaConf.load(CONF / "predict.yaml"))) - {"defaults"}
    result = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        literal = re.fullmatch(_LITERAL, value) or (sweeps and re.fullmatch(r"[\d.,-]+", value))
        is_text = key == "checkpoint" or (key in questions and not literal)
        if is_text and not re.fullmatch(r"null|'.*'|\".*\"", value):
            # A sentence or a path is text, whatever commas, quotes or dollars it holds.
            escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
            argument = f"{key}={QuotedString(escaped, Quote.single).with_quotes()}"
        elif key.startswith(("dataset.", "model.")) and not chooses_data:
            argument = f"++{argument}"  # it changes the checkpoint's settings, which Hydra has not seen
        result.append(argument)
    return result


def project_conf() -> Path | None:
    """The working directory's `conf/`, unless that is samestep's own."""
    folder = Path("conf").resolve()
    return folder if folder.is_dir() and folder != CONF.resolve() else None


def with_own_configs_first(arguments: list[str]) -> tuple[Path, list[str]]:
    """The folder in which Hydra is to look first, and the arguments. It looks in `--config-dir` only after that."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    named, others = (
        parser.parse_known_args(arguments)
        if _has_flag(arguments, "--config-dir", "-cd")
        else (None, arguments)
    )
    folder = named.config_dir if named else project_conf()
    if not (folder and folder.is_dir()) or _has_flag(arguments, "--config-path", "-cp"):
        return CONF, arguments
    return folder.resolve(), [*others, f"--config-dir={CONF}"]


def _has_flag(arguments: list[str], *flags: str) -> bool:
    return any(argument.partition("=")[0] in flags for argument in arguments)


def hidden_configs(job: Job) -> list[Path]:
    """The user's files that the job has chosen and Hydra has not read, as `hydra.searchpath` comes after samestep's."""
    folders = list(map(Path, job.config_dirs))
    if CONF not in folders:
        return []
    first, later = folders[: folders.index(CONF)], folders[folders.index(CONF) + 1 :]
    names = [f"{group}/{option}.yaml" for group, option in job.choices.items() if option]
    ours = [
        name
        for name in names
        if (CONF / name).is_file() and not any((each / name).is_file() for each in first)
    ]
    pairs = [(folder / name, CONF / name) for folder in later for name in ours]
    return [own for own, read in pairs if own.is_file() and own.read_bytes() != read.read_bytes()]


def typed_command() -> list[str]:
    arguments = without_secrets(sys.orig_argv[1:], lambda _: credentials.HIDDEN)
    return [Path(sys.executable).name, *map(credentials.hidden_in, arguments)]


def without_secrets(arguments: list[str], stand_in: Callable[[str], str]) -> list[str]:
    """With `stand_in(secret)` for each that is a value, an entry of a dict or a part of a URL."""

    def replaced(key: str, value: str) -> str:
        is_text = "${" not in value and value.lower() not in ("null", "true", "false")
        secret = value.strip("'\"")
        return stand_in(secret) if is_text and credentials.is_secret(key, secret) else value

    def of_argument(argument: str) -> str:
        key, equals, value = argument.partition("=")
        if value.startswith("{"):
            value = _ENTRY.sub(lambda entry: f"{entry[1]}:{replaced(f'{key}.{entry[1]}', entry[2])}", value)
        else:
            value = replaced(key, value)
        return credentials.in_urls(key + equals + value, stand_in)

    return list(map(of_argument, arguments))


def with_secrets_in_the_environment(arguments: list[str]) -> list[str]:
    """Hydra and wandb would store the arguments as they are."""
    numbers = itertools.count()

    def variable_for(secret: str) -> str:
        os.environ[name := f"SAMESTEP_{next(numbers)}_SECRET"] = secret
        return f"${{oc.env:{name}}}"

    return without_secrets(arguments, variable_for)


def job_from(work: Callable[[Job], Result], config_name: str, cfg: DictConfig, hydra: Any) -> Job:
    """`hydra` is Hydra's own part of the config."""
    values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    credentials.hidden(values)  # from now on, no message shows its secrets
    checks.refuse_a_data_group(OmegaConf.to_container(cfg))
    number, is_sweep = int(hydra.job.get("num", 0)), hydra.mode == RunMode.MULTIRUN
    # Optuna draws `n_jobs` trials at a time, and waits for them all.
    at_once = hydra.sweeper.n_jobs if is_sweep and "optuna" in hydra.sweeper["_target_"] else None
    return Job(
        work,
        values,
        trains=config_name == "train",
        scores=config_name == "eval",
        choices=dict(hydra.runtime.choices),
        overrides=OmegaConf.to_container(hydra.overrides.task, resolve=False),  # type: ignore[arg-type]
        config_dirs=[source.path for source in hydra.runtime.config_sources if source.schema == "file"],
        sweep_folder=urls.local_path(hydra.sweep.dir) if is_sweep else None,
        number=number,
        earlier_trials=number - number % at_once if at_once else None,
    )


def swept_values(job: Job, hydra: Any) -> dict[str, list[Any]]:
    """By key, the values that the jobs of its sweep take, as its command and `hydra.sweeper.params` tell."""
    presets = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    found: dict[str, list[Any]] = {}
    for argument in (*presets, *job.command) if job.sweep_folder else ():
        if re.match(r"[\w+./@-]+=.*[,(]", argument):
            with suppress(HydraException):  # a text, which has got its quotes since
                (override,) = OverridesParser.create().parse_overrides([argument])
                if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
                    found[override.key_or_group] = []
                elif override.is_discrete_sweep():
                    found[override.key_or_group] = list(override.sweep_iterator())
    return found


def in_its_sweep(job: Job, hydra: Any) -> Job:
    """With what it must know of the other jobs."""
    swept, trainer = swept_values(job, hydra), job.cfg["trainer"]
    job = replace(job, swept=[*swept, *hydra.sweeper.get("varied", ())])
    if not swept.keys() & {"trainer.devices", "trainer.num_nodes"}:
        return job
    devices = swept.get("trainer.devices", [trainer["devices"]])
    counts = [len(each) if isinstance(each, list) else each for each in devices]
    nodes = swept.get("trainer.num_nodes", [trainer["num_nodes"]])
    largest = [
        max((each for each in values if isinstance(each, int)), default=0) for values in (counts, nodes)
    ]
    return replace(job, most_devices=math.prod(largest))


def explained(error: Exception) -> str:
    """One of Hydra's or OmegaConf's errors as a message that names the way out."""
    text = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown. Choose from: {', '.join(error.options)}."
    if isinstance(error, MissingConfigException) and re.search("optuna|submitit|tpe", text):
        return f"{text}\nInstall the plugin: {install_extra('slurm' if 'submitit' in text else 'optuna')}"
    if isinstance(error, OverrideParseException):
        way_out = """Write a list as [1,2], and text as "key='...'"."""
        return f"Cannot read `{error.override}`: {text.splitlines()[0]}. {way_out}"
    if unknown := re.match(r"Could not override '(.*)'\.\nTo append", text):
        keys = dict(declared_keys(Settings))
        close = [] if unknown[1] in keys else difflib.get_close_matches(unknown[1], keys, n=1, cutoff=0.9)
        way_out = f"Check its spelling against `--cfg job`, or write +{unknown[1]}=... to add it."
        return f"{unknown[1]} is not a setting here. " + (f"Did you mean {close[0]}?" if close else way_out)
    if "Could not override 'data'. No match" in text:
        return f"{text}\nHere that group is called dataset."
    if isinstance(error, OmegaConfBaseException):
        reason = "it has no default" if isinstance(error, MissingMandatoryValue) else text.splitlines()[0]
        reason = reason.partition(" while resolving interpolation: ")[2] or reason
        if "'paths.output_dir' not found" in reason:  # as lightning-hydra-template calls a run's folder
            return (
                f"{error.full_key} names paths.output_dir, which is no setting here. A run saves and logs in "
                "its own folder, so delete that entry."
            )
        return f"Set {error.full_key}=... on the command line: {reason}."
    if isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {str(error.__cause__).splitlines()[0]}"
    return text
