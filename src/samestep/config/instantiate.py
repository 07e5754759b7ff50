"""Objects from the config's `_target_` nodes.

Hydra's own `instantiate` would resolve `${...}` in a checkpoint's stored config, which may be a stranger's.
"""

import difflib
import inspect
import logging
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from hydra.utils import get_object
from lightning_utilities.core.apply_func import apply_to_collection
from omegaconf import OmegaConf

from samestep.errors import UserError
from samestep.system.nodes import Config

log = logging.getLogger(__name__)

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


class MissingArgument(UserError):
    """Neither the config nor the run has a value for one of a target's parameters."""


def target(key: str, node: Mapping[str, Any]) -> Callable[..., Any]:
    """The class or function that a node names. `key` is the node's place in the config, for messages."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise UserError(f"{key} needs a _target_ that names a class or function. It is {node!r}.")
    try:
        return get_object(node["_target_"])
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or str(error).splitlines()[0]
        if not isinstance(reason, ImportError | AttributeError | str):
            raise  # the module was found, and has a bug
        raise UserError(f"{key}._target_={node['_target_']} cannot be imported: {reason}") from error


class Instantiate:
    """Like Hydra's `instantiate`. An `offered` value, such as `num_classes`, is passed to every target that names
    it as a parameter, unless the config gives it another value than null.

    With `to_kwargs`, a target that takes `**kwargs` gets every offered value that it does not refuse.
    """

    def __init__(self, offered: Config, to_kwargs: bool = False) -> None:
        self.offered, self.to_kwargs = offered, to_kwargs
        self.taken: Config = {}  # the offered values that some target has received
        self._gives_configs = False

    def __call__(self, key: str, node: Mapping[str, Any]) -> Any:
        make = target(key, node)
        arguments = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
        positional = node.get("_args_", [])
        if "." not in key:  # all that is nested in it follows
            self._gives_configs = _expects_hydras(make) and node.get("_convert_", "none") == "none"
        if node.get("_recursive_", True):
            positional, arguments = self._nested(key, positional), self._nested(key, arguments)
        if self._gives_configs:
            arguments = {name: _as_config(value) for name, value in arguments.items()}
        if node.get("_partial_"):
            return partial(make, *positional, **arguments)

        parameters = inspect.signature(make).parameters
        unset = [name for name in self.offered if arguments.get(name) is None]
        filled = {name: self.offered[name] for name in unset if name in parameters}
        self._check(key, node["_target_"], list(parameters.values())[len(positional) :], arguments | filled)
        if self.to_kwargs and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            filled = {name: self.offered[name] for name in unset}
        generator_state = torch.get_rng_state()
        while True:
            try:
                made = make(*positional, **arguments | filled)
            except (TypeError, ValueError) as error:
                # No signature says what `**kwargs` takes: nn.LSTM has them, and refuses `num_classes`.
                quoted = re.findall(r"['\"`](\w+)", str(error))
                refused = next((name for name in quoted if name in filled and name not in parameters), None)
                if refused is None:
                    raise
                if "keyword" not in str(error):  # such as a pretrained network, whose classes are fixed
                    log.warning(f"{key} is built without the data set's {refused}: {error}")
                del filled[refused]
                torch.set_rng_state(generator_state)  # a failed attempt must not change the initial weights
            else:
                self.taken |= filled
                return made

    def _nested(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._nested(f"{key}.{index}", entry) for index, entry in enumerate(value)]
        if isinstance(value, Mapping) and "_target_" in value:
            return self(key, value)
        if isinstance(value, Mapping):
            return {name: self._nested(f"{key}.{name}", entry) for name, entry in value.items()}
        return value

    def _check(self, key: str, target_name: str, parameters: list[inspect.Parameter], given: Config) -> None:
        """Name a wrong or missing argument by its key in the config."""
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            for name in given.keys() - named.keys():
                options = difflib.get_close_matches(name, named) or sorted(named.keys() - self.offered)
                raise UserError(
                    f"{key}.{name} is not an argument of {target_name}. Try: {', '.join(options)}."
                )
        missing = [f"{key}.{name}" for name, p in named.items() if p.default is p.empty and name not in given]
        if missing:
            raise MissingArgument(f"{target_name} needs {', '.join(missing)}.")


def _expects_hydras(make: Callable[..., Any]) -> bool:
    """A `LightningModule` or `LightningDataModule` that was written for Hydra reads a nested dict as `cfg.lr`."""
    bases = {base.__name__ for base in getattr(make, "__mro__", ())}
    return bool(bases & {"LightningModule", "LightningDataModule"}) and "Task" not in bases


def _as_config(value: Any) -> Any:
    if type(value) is not dict:
        return value
    literal = apply_to_collection(value, str, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))
    return OmegaConf.create(literal, flags={"allow_objects": True})


def instantiate(key: str, node: Mapping[str, Any], **offered: Any) -> Any:
    return Instantiate(offered)(key, node)


@contextmanager
def blaming_config(key: str, node: Mapping[str, Any], *also: type[Exception]) -> Iterator[None]:
    """Report a constructor's complaint as a mistake in its config, which it usually is."""
    complaints: tuple[type[Exception], ...] = (TypeError, ValueError, ZeroDivisionError, *also)
    try:
        yield
    except UserError:
        raise
    except complaints as error:
        where = traceback.extract_tb(error.__traceback__)[-1]  # in case it is a bug after all
        raise UserError(f"{key} {dict(node)}: {error} ({where.filename}:{where.lineno})") from error
