"""The ways in which a run ends early, each with its exit code."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)  # the last is submitit's


class RunError(Exception):
    """A failure that its message explains in full, so it is shown without a traceback."""

    exit_code = 1
    told = False  # under torchrun or srun, the ranks print it themselves


class UserError(RunError, ValueError):
    """A mistake in the config or the data. The message names the key or file, the value and the way out."""

    exit_code = 2


class PeerFailed(RunError):
    """Another rank has failed, and has more to tell."""


class Stopped(BaseException):
    """A request to stop was honoured. Like `KeyboardInterrupt`, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number
