"""A folder in an fsspec file system, with the few operations that every object store has."""

import os
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from samestep.errors import RunError, UserError
from samestep.system import heartbeat
from samestep.system.urls import url_of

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
        import fsspec

        self.folder, self.url = folder, str(url_of(folder))
        protocol, options = self.url.partition(":")[0], dict[str, object]()
        if protocol in ("s3", "s3a"):
            # botocore would draw its pauses from Python's global generator, in the middle of a training step.
            own = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
            options["config_kwargs"] = own | {"retries": {"total_max_attempts": 1, "mode": "legacy"}}
        try:
            self._fs, self._path = fsspec.url_to_fs(self.url, use_listings_cache=False, **options)
        except ImportError as error:
            way_out = "pip install '.[s3]' in the checkout" if protocol.startswith("s3") else error
            raise UserError(f"{self.url} needs a library that is not installed: {way_out}.") from None
        except ValueError as error:
            raise UserError(
                f"Cannot use {self.url}: {error}. Name a folder, or a URL such as s3://bucket/runs."
            ) from None
        if protocol in ("s3", "s3a"):
            self._fs.retries = 1  # its own five would multiply ours
        self.answered = 0.0  # when it last did, by `time.monotonic`

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of each object and folder in this one, by name."""
        return {name: about["size"] for name, about in self._listed(folder).items()}

    def folders(self) -> list[str]:
        return sorted(name for name, about in self._listed("").items() if about["type"] == "directory")

    def _listed(self, folder: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            found = self._ask(lambda: self._fs.ls(self._at(folder), detail=True))
            return {each["name"].rstrip("/").rpartition("/")[2]: each for each in found}
        return {}

    def version(self, name: str) -> tuple[str, int]:
        """A word that changes with the object, and its size."""
        about = self._ask(lambda: self._fs.info(self._at(name)))
        if about["type"] != "file":
            raise FileNotFoundError(name)
        return str([about.get(key) for key in ("ETag", "etag", "mtime", "size")]), about["size"]

    def get(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._ask(lambda: self._fs.cat_file(self._at(name), start=start, end=end))

    def put(self, name: str, data: bytes) -> None:
        """It appears whole or not at all."""

        def put() -> None:
            if self._fs.async_impl:  # an object store
                return self._fs.pipe_file(self._at(name), data)
            folder, _, own = self._at(name).rpartition("/")
            self._fs.makedirs(folder, exist_ok=True)
            self._fs.pipe_file(partial := f"{folder}/.{own}.{uuid.uuid4().hex[:8]}.partial", data)
            self._fs.mv(partial, self._at(name))

        self._ask(put, expected=())

    def create(self, name: str, data: bytes) -> bool:
        """Whether it was this call that made the object."""

        def create() -> None:
            if self._fs.async_impl:
                try:
                    return self._fs.pipe_file(self._at(name), data, mode="create")
                except OSError as error:  # s3fs knows a conflict only in Amazon's own words
                    is_conflict = "PreconditionFailed" in str(error.__cause__)
                    raise FileExistsError(name) if is_conflict else error from error.__cause__
            self._fs.makedirs(self._at(name).rpartition("/")[0], exist_ok=True)
            with self._fs.open(self._at(name), "xb") as file:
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
                self._ask(lambda: self._fs.rm_file(self._at(name)))
            heartbeat.own.written += 1

        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(remove, names))

    def _at(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}".rstrip("/")

    def _ask(
        self, request: Callable[[], T], expected: tuple[type[Exception], ...] = (FileNotFoundError,)
    ) -> T:
        pauses = list(PAUSES)
        while True:
            try:
                answer, self.answered = request(), time.monotonic()
                return answer
            except Exception as error:  # each file system has errors of its own
                text = _without_secrets(str(error) or repr(error))
                if "NoSuchBucket" in f"{error.__cause__} {error.__context__}":
                    raise UserError(
                        f"The bucket of {self.url} does not exist. Create it, or name another."
                    ) from None
                if isinstance(error, expected):
                    raise
                if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
                    raise Refused(
                        f"{self.url} refuses this run: {text.rstrip('.')}. Check the credentials, such as "
                        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and that they may list, read, write and delete."
                    ) from None
                if not pauses:
                    raise Outage(f"Cannot reach {self.url}: {text.rstrip('.')}.") from None
            time.sleep(pauses.pop(0))


def _without_secrets(text: str) -> str:
    for name in _SECRETS:
        if len(secret := os.environ.get(name, "")) >= 8:
            text = text.replace(secret, f"<{name}>")
    return text
