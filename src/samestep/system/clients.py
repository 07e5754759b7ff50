"""Requests to an fsspec file system. Each has a deadline, and a refusal or a silence makes it connect anew."""

import errno
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from samestep.errors import RunError
from samestep.system import private_random

T = TypeVar("T")
SECONDS, BYTES_PER_SECOND = 10, 2**21  # a request has that long, and the time for its bytes at that speed
MOST_STRETCH = 32  # times as long, on a slow line
AT_ONCE, AT_ONCE_ELSEWHERE = 32, 4  # requests to an object store, and where each needs a login of its own


class Client:
    def __init__(self, described: str) -> None:
        self._first = AbstractFileSystem.from_json(described)
        self.is_local = bool(getattr(self._first, "local_file", False))
        self.is_object_store = bool(self._first.async_impl)
        # Whether it may draw from the global generator. Then it must not read while the lane goes on.
        self.may_draw = type(self._first).__module__.partition(".")[0] not in private_random.CLIENTS
        self.free_slots = threading.Semaphore(AT_ONCE if self.is_object_store else AT_ONCE_ELSEWHERE)
        # All threads can share an object store's file system. Any other serves one request at a time.
        options = json.loads(described) | {"skip_instance_cache": not self.is_object_store}
        if options["protocol"] == "s3":
            options["config_kwargs"] = {"max_pool_connections": AT_ONCE} | (
                options.get("config_kwargs") or {}
            )
        self._described, self._idle = json.dumps(options), list[AbstractFileSystem]()
        self._stretch: dict[int, float] = {}  # of the deadline, by a request's megabytes

    def ask(self, request: Callable[[AbstractFileSystem], T], size: int = 0) -> T:
        """`request` moves about `size` bytes. It raises `TimeoutError` if that takes too long."""
        if self.is_local:
            return request(self._first)
        try:
            return self._in_time(request, size)
        except Exception as error:
            if not is_refusal(error):
                raise
        return self._in_time(request, size)  # with the credentials as they are now

    def _in_time(self, request: Callable[[AbstractFileSystem], T], size: int) -> T:
        usual, stretch = SECONDS + size / BYTES_PER_SECOND, self._stretch.get(size >> 20, 1)
        began, seconds = time.monotonic(), usual * stretch
        try:
            answer = in_background(partial(self._send, request, began + seconds)).result(seconds)
        except (FileNotFoundError, FileExistsError, RunError):  # these are answers
            raise
        except Exception as error:
            is_late = time.monotonic() >= began + seconds
            # To a HEAD with an expired token, S3 says no more than "Bad Request".
            may_be_keys = is_refusal(error) or getattr(error, "errno", None) == errno.EINVAL
            if is_late or may_be_keys or not self.is_object_store:  # which mends a broken connection itself
                self._idle = []
                self._first.clear_instance_cache()
            if not is_late:
                raise
            self._stretch[size >> 20] = min(2 * stretch, MOST_STRETCH)  # the line may be slow
            raise TimeoutError(f"no answer within {seconds:.0f} s") from None
        self._stretch[size >> 20] = max(1, 0.9 * stretch, 3 * (time.monotonic() - began) / usual)
        return answer

    def _send(self, request: Callable[[AbstractFileSystem], T], deadline: float) -> T:
        idle = self._idle
        private_random.give_to_clients()
        try:
            system = idle.pop()
        except IndexError:
            system = AbstractFileSystem.from_json(self._described)
        private_random.give_to_clients()  # connecting may have imported more
        if self.is_object_store:
            return request(_Cancelling(system, deadline))
        answer = request(system)
        idle.append(system)
        return answer


class _Cancelling:
    """A file system whose requests end at the deadline. A write that went on could land after a later one."""

    def __init__(self, system: AbstractFileSystem, deadline: float) -> None:
        self._system, self._deadline = system, deadline

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._system, name)
        if iscoroutinefunction(getattr(found, "__wrapped__", None)):  # fsspec gives these a `timeout`
            return partial(found, timeout=max(0, self._deadline - time.monotonic()) + 0.01)
        return found


def client_of(described: str) -> Client:
    """This process's, for the file system whose `to_json` that is. A connection does not survive a fork."""
    return _client_of(described, os.getpid())


@cache
def _client_of(described: str, pid: int) -> Client:
    return Client(described)


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread for which the process does not wait at its end, as it would for a pool's."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def read(system: AbstractFileSystem, path: str, start: int | None, stop: int | None) -> bytes:
    """These bytes and no others. fsspec's own `cat_file` opens the file, and would fetch megabytes beyond them."""
    opens = getattr(system.cat_file, "__func__", None) is AbstractFileSystem.cat_file
    return system.cat_file(path, start=start, end=stop, **({"cache_type": "none"} if opens else {}))


def read_with_tag(system: AbstractFileSystem, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
    """From S3, the file's ETag comes with them. That spares a second request."""
    if not hasattr(system, "call_s3") or "?versionId=" in path:
        return read(system, path, start, stop), None
    bucket, key, _ = system.split_path(path)
    answer = system.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
    return sync(system.loop, answer["Body"].read), answer.get("ETag")


def is_refusal(error: BaseException) -> bool:
    """Whether the credentials are at fault, in the words of any client."""
    statuses = [getattr(error, name, None) for name in ("status", "code", "status_code")]
    statuses.append(getattr(getattr(error, "response", None), "status_code", None))
    return (
        isinstance(error, PermissionError)
        or any(status in (401, 403) for status in statuses)
        or any(word in type(error).__name__ for word in ("Credential", "Token", "Authentication"))
        or str(error).startswith("Forbidden: ")  # gcsfs
        or "(InvalidToken)" in str(error.__cause__)  # s3fs
    )
