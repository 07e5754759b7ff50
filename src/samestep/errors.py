"""The ways in which a run ends early, each with its exit code."""

import sys

from samestep.system.credentials import hidden_in


class RunError(Exception):
    """A failure that its message explains in full, so it is shown without a traceback."""

    exit_code = 1
    printed = False  # under torchrun or srun, the ranks print it themselves

    def __str__(self) -> str:
        return hidden_in(super().__str__())


class UserError(RunError, ValueError):
    """A mistake in the config or the data. The command prints the message alone, and exits with code 2.

    Name the key or file, the value and the way out:

    >>> UserError("dataset.root=birds has no images. Name the folder that holds them.").exit_code
    2
    """

    exit_code = 2


class Crash(RunError):
    """A rank's process was killed, or raised an unexpected exception. The message holds any traceback."""


class Lost(Crash):
    """A rank or a loader worker has died or stalled. That may be the machine's fault, so a restart may help."""


class Diverged(RunError):
    """A loss or a weight is not finite. The arguments are the message and the step."""

    def __str__(self) -> str:
        return hidden_in(str(self.args[0]))


class Displaced(RunError):
    """Another process holds the run's folder now."""


class PeerFailed(RunError):
    """Another rank has failed. Its error is the one to show."""


class Stopped(BaseException):
    """The run has stopped for a signal. Like `KeyboardInterrupt`, this passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def install_extra(name: str) -> str:
    """The command for a message. With this interpreter, pip keeps the samestep that is installed, editable or not."""
    return f"{sys.executable} -m pip install 'samestep[{name}]'"
