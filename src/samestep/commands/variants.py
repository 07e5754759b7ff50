"""`variants=FILE`: a sweep over named sets of settings, which src/hydra_plugins/ crosses with the command's values."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep.errors import UserError

_FORM = (
    "Write a line for each, such as `narrow: {model.width: 16}`, and `full: {}` for one that changes nothing."
)


def for_hydra(arguments: list[str]) -> list[str]:
    files = [each.partition("=")[2] for each in arguments if each.startswith("variants=")]
    others = [each for each in arguments if not each.startswith("variants=")]
    if not files:
        if any(_key(each) == "variant" for each in arguments):
            raise UserError("variant= chooses among the names in a file. Add variants=FILE.")
        return arguments
    if any(each in ("sweep=optuna", "hydra/sweeper=optuna") for each in others):
        raise UserError("variants= does not go with a search. Search for one variant at a time.")
    if OverridesParser.create().parse_override(f"variants={files[-1]}").is_sweep_override():
        raise UserError(f"variants={files[-1]} names several files. List all variants in one.")
    return [*others, "hydra/sweeper=variants", f"hydra.sweeper.file={files[-1]}", "--multirun"]


def crossed(file: str, given: Sequence[Override], jobs: list[list[str]]) -> list[list[str]]:
    """Each of the `jobs` that Hydra has made of the `given` arguments, as each variant."""
    variants = _read(file)
    varied = sorted({_key(each) for overrides in variants.values() for each in overrides})
    for each in given:
        if each.is_sweep_override() and each.key_or_group in varied:
            raise UserError(
                f"The command sweeps {each.key_or_group}, and {file} sets it. Leave it to one of them."
            )
    if "dataset.folds" in varied and any(each.key_or_group == "dataset.fold" for each in given):
        raise UserError(
            f"{file} sets dataset.folds, by which the command counts its folds. Give it on the command line."
        )
    named = [each for each in given if each.key_or_group == "variant"]
    chosen = [str(name) for each in named for name in _values(each)] or list(variants)
    if unknown := [name for name in chosen if name not in variants]:
        raise UserError(f"variant={unknown[0]} is not in {file}. Choose from: {', '.join(variants)}.")
    without_name = dict.fromkeys(tuple(each for each in job if _key(each) != "variant") for job in jobs)
    found = []
    for name in chosen:
        own = {*map(_key, variants[name])}
        marks = [f"++variant={_typed(name)}", f"hydra.sweeper.varied={_typed(sorted(own))}"]
        found += [
            [*(each for each in job if _key(each) not in own), *variants[name], *marks]
            for job in without_name
        ]
    return found


def _read(file: str) -> dict[str, list[str]]:
    """Each variant's settings, as they would stand on a command line."""
    try:
        with Path(file).open("rb") as opened:
            variants: Any = OmegaConf.to_container(OmegaConf.load(opened))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"variants={file} cannot be read: {error}") from None
    if not (variants and isinstance(variants, dict)):
        raise UserError(f"variants={file} names no variants. {_FORM}")
    for name, settings in variants.items():
        if not isinstance(name, str):
            raise UserError(f"{file}: YAML reads a name as {name!r}, which is no text. Put it in quotes.")
        if not isinstance(settings, dict | None):
            raise UserError(f"{file}: the variant {name} is {settings!r}, and no dict of settings. {_FORM}")
    return {name: list(_overrides(settings or {})) for name, settings in variants.items()}


def _overrides(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if not re.fullmatch(r"[+~]*[\w./@-]+", str(key)):
            raise UserError(f"{key!r} in the file of variants= is no key. {_FORM}")
        if isinstance(value, dict) and value:
            yield from _overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_typed(value)}"


def _typed(value: object) -> str:
    match value:
        case str() if not re.fullmatch(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z][\w./-]*", value, re.ASCII):
            return QuotedString(value, Quote.single).with_quotes()
        case list():
            return f"[{','.join(map(_typed, value))}]"
        case dict():
            return "{" + ",".join(f"{key}:{_typed(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else str(value)


def _values(override: Override) -> list[object]:
    return list(override.sweep_iterator()) if override.is_discrete_sweep() else [override.value()]


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
