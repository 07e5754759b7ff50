"""A folder in an fsspec file system, with the few operations that every object store has."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from fsspec import AbstractFileSystem, config, url_to_fs

from samestep.errors import RunError, UserError, install_extra
from samestep.system import heartbeat
from samestep.system.checksums import PART
from samestep.system.clients import client_of, is_refusal, read
from samestep.system.urls import url_of

log = logging.getLogger(__name__)

T = TypeVar("T")
AT_ONCE = 4  # requests
PAUSES = (0.25, 0.5, 1, 2)  # seconds between the attempts at one request
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class Outage(RunError):
    """The storage does not answer, or answers with an error that may pass."""


class Refused(UserError):
    """The credentials do not allow this."""


class Bucket:
    """`folder` is the local path that stands for it. A missing object raises `FileNotFoundError`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.url = folder, str(url_of(folder))
        protocol, options = self.url.partition(":")[0], dict[str, object]()
        if protocol in ("s3", "s3a"):
            # Its own attempts would multiply ours.
            own = config.conf.get(protocol, {}).get("config_kwargs", {})
            options["config_kwargs"] = own | {"retries": {"total_max_attempts": 1, "mode": "legacy"}}
        try:
            system, self._path = url_to_fs(self.url, use_listings_cache=False, **options)
        except ImportError as error:
            way_out = install_extra("s3") if protocol.startswith("s3") else error
            raise UserError(f"{self.url} needs a library that is not installed: {way_out}") from None
        except ValueError as error:
            raise UserError(
                f"Cannot use {self.url}: {error}. Name a folder, or a URL such as s3://bucket/runs."
            ) from None
        self._described = system.to_json()
        self.answered = 0.0  # when it last did, by `time.monotonic`

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of each object and folder in this one, by name."""
        return {name: about["size"] for name, about in self._listed(folder).items()}

    def folders(self) -> list[str]:
        return sorted(name for name, about in self._listed("").items() if about["type"] == "directory")

    def _listed(self, folder: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            found = self._ask(lambda system: system.ls(self._at(folder), detail=True))
            return {each["name"].rstrip("/").rpartition("/")[2]: each for each in found}
        return {}

    def version(self, name: str) -> tuple[str, int]:
        """A word that changes with the object, and its size."""
        about = self._ask(lambda system: system.info(self._at(name)))
        if about["type"] != "file":
            raise FileNotFoundError(name)
        return str([about.get(key) for key in ("ETag", "etag", "mtime", "size")]), about["size"]

    def get(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._ask(lambda system: read(system, self._at(name), start, end), size=PART)

    def put(self, name: str, data: bytes) -> None:
        """It appears whole or not at all."""

        def put(system: AbstractFileSystem) -> None:
            if system.async_impl:  # an object store
                return system.pipe_file(self._at(name), data)
            folder, _, own = self._at(name).rpartition("/")
            system.makedirs(folder, exist_ok=True)
            system.pipe_file(partial := f"{folder}/.{own}.{uuid.uuid4().hex[:8]}.partial", data)
            system.mv(partial, self._at(name))

        self._ask(put, len(data), expected=())

    def create(self, name: str, data: bytes) -> bool:
        """Whether it was this call that made the object."""

        def create(system: AbstractFileSystem) -> None:
            if system.async_impl:
                try:
                    return system.pipe_file(self._at(name), data, mode="create")
                except OSError as error:  # s3fs knows a conflict only in Amazon's own words
                    is_conflict = "PreconditionFailed" in str(error.__cause__)
                    raise FileExistsError(name) if is_conflict else error from error.__cause__
            system.makedirs(self._at(name).rpartition("/")[0], exist_ok=True)
            with system.open(self._at(name), "xb") as file:
                file.write(data)

        try:
            self._ask(create, expected=(FileExistsError,))
        except FileExistsError:
            with suppress(FileNotFoundError):
                return self.get(name) == data  # an attempt may have arrived, and its answer not
            return False
        return True

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with suppress(FileNotFoundError):
                self._ask(lambda system: system.rm_file(self._at(name)))
            heartbeat.own.written += 1

        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(remove, names))

    def _at(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}".rstrip("/")

    def _ask(
        self,
        request: Callable[[AbstractFileSystem], T],
        size: int = 0,
        expected: tuple[type[Exception], ...] = (FileNotFoundError,),
    ) -> T:
        pauses = list(PAUSES)
        while True:
            try:
                answer, self.answered = client_of(self._described).ask(request, size), time.monotonic()
                return answer
            except Exception as error:  # each file system has errors of its own
                text = _without_secrets(str(error) or repr(error))
                if "NoSuchBucket" in f"{error.__cause__} {error.__context__}":
                    raise UserError(
                        f"The bucket of {self.url} does not exist. Create it, or name another."
                    ) from None
                if isinstance(error, expected):
                    raise
                if is_refusal(error):
                    raise Refused(
                        f"{self.url} refuses this run: {text.rstrip('.')}. Check the credentials, such as "
                        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and that they may list, read, write and delete."
                    ) from None
                if not pauses:
                    raise Outage(f"Cannot reach {self.url}: {text.rstrip('.')}.") from None
                if isinstance(error, TimeoutError):  # all attempts would take minutes
                    log.warning(f"A request to {self.url} has failed: {text}. Trying again.")
            time.sleep(pauses.pop(0))


def _without_secrets(text: str) -> str:
    for name in _SECRETS:
        if len(secret := os.environ.get(name, "")) >= 8:
            text = text.replace(secret, f"<{name}>")
    return text
