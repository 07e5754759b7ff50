"""The console is not the run: a closed terminal, a broken pipe or a full log file changes nothing."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


class _Forgiving:
    """Stands in for `sys.stdout` or `sys.stderr`. After a write has failed, all goes to /dev/null."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            self.write(text.encode("ascii", "backslashreplace").decode())
        except OSError as error:
            self._give_up(error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """By the file's number, so that code in C and handlers that hold the stream itself go on too."""
        if not isinstance(error, BlockingIOError):  # that reader is only slow
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def forgive() -> None:
    """From now on."""
    for name in ("stdout", "stderr"):
        # It is None after `>&-`. The new file then takes its number, which a checkpoint must not get.
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, stream if isinstance(stream, _Forgiving) else _Forgiving(stream))


@contextmanager
def forgiving() -> Iterator[None]:
    earlier = sys.stdout, sys.stderr
    forgive()
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        sys.stdout, sys.stderr = earlier


def is_interactive() -> bool:
    """In a notebook or at Python's prompt, where the user's objects outlast a stop."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules
