"""Storage clients draw from Python's global generator, mostly to time a retry, and on threads of their own.

In the middle of a step, that would change what the step draws next. So they get a generator of their own.
"""

import random
import sys
from functools import lru_cache
from importlib.util import module_from_spec
from types import FunctionType, ModuleType

CLIENTS = (
    *("fsspec", "s3fs", "gcsfs", "adlfs", "ocifs", "ossfs", "sshfs", "huggingface_hub"),
    *("botocore", "aiobotocore", "google", "azure", "msal", "oci", "oss2", "paramiko", "asyncssh"),
    *("aiohttp", "grpc", "httpx", "requests", "urllib3", "backoff", "tenacity"),
)


def _second_random_module() -> ModuleType:
    assert random.__spec__ and random.__spec__.loader
    random.__spec__.loader.exec_module(module := module_from_spec(random.__spec__))
    return module


_PRIVATE = _second_random_module()
_STAND_INS = {id(random): _PRIVATE} | {
    id(getattr(random, name)): getattr(_PRIVATE, name) for name in random.__all__ if name.islower()
}


def give_to_clients() -> None:
    """To all of their modules that have been imported by now."""
    _give(len(sys.modules))


@lru_cache(1)
def _give(modules: int) -> None:
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in CLIENTS:
            continue
        names = getattr(module, "__dict__", {})
        for key, value in names.copy().items():
            if id(value) in _STAND_INS:  # import random, or from random import uniform
                names[key] = _STAND_INS[id(value)]
            for each in list(vars(value).values()) if issubclass(type(value), type) else [value]:
                if type(each) is FunctionType and each.__defaults__:  # def pause(draw=random.random)
                    each.__defaults__ = tuple(_STAND_INS.get(id(old), old) for old in each.__defaults__)
