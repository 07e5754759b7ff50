"""Failures of the machine, which need a way out and no traceback."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from samestep.errors import Lost, PeerFailed, RunError

_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)
_SHARED_MEMORY = re.compile(r"</torch_|unable to \w+ shared memory|workers are out of shared memory")
_WORKER = re.compile(r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)")
_PEER = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Broken pipe|(Read|Write) error)|ncclRemoteError", re.DOTALL
)

SHARED_MEMORY_IS_FULL = (
    "Loader workers hand their batches over in /dev/shm, and that is full. Lower loader.num_workers (0 needs "
    "none), or enlarge it, as with docker's --shm-size."
)


def explanation(error: BaseException) -> RunError | None:
    """What to say in place of this exception. None if it may be a fault in the code."""
    if isinstance(error, RunError):
        return error
    text = str(error).strip() if isinstance(error, RuntimeError) else ""
    if isinstance(error, OSError) and error.errno in _DISK:
        return RunError(
            f"{error}. Earlier checkpoints are whole. Free some space or mend the path and its permissions, then "
            "run the same command again."
        )
    if _SHARED_MEMORY.search(text):
        return RunError(SHARED_MEMORY_IS_FULL)
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
        return RunError(
            f"This machine cannot provide {amount[1] if amount else 'enough'} of memory. Look for a size among "
            "the settings that is too large, or ask for more memory."
        )
    # A worker's queue may be the first to show that it is gone.
    is_queues = isinstance(error, ConnectionError | EOFError | FileNotFoundError) and _arose_in(
        error, "_try_get_data"
    )
    if _WORKER.search(text) or is_queues:
        return Lost(
            "A loader worker was killed. If that was for want of memory, lower loader.num_workers. Run the same "
            "command to continue."
        )
    return PeerFailed("Another rank has ended. Its output says why.") if _PEER.search(text) else None


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (found := explanation(error)) in (None, error):
            raise
        raise found from error


def _arose_in(error: BaseException, function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_tb(error.__traceback__))
