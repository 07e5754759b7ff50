"""Where other processes are at this moment, and which of a job's ranks keeps the others waiting."""

import faulthandler
import multiprocessing
import os
import re
import select
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# A process that has no handler for it ignores it. faulthandler's works even while Python cannot run.
_ASKING = signal.SIGURG

_IN_A_COLLECTIVE = re.compile(
    r"torch/distributed/|torch/nn/parallel/|in _engine_run_backward|samestep/system/devices/"
)
_IN_A_DEBUGGER = re.compile(r"in (interaction|do_wait_suspend)$", re.MULTILINE)  # pdb; debugpy and PyCharm


@dataclass
class Whereabouts:
    name: str  # such as "Rank 1"
    status: str  # psutil's
    stack: (
        str  # of the thread whose turn it is, the innermost call first. Empty if the process gave no answer
    )

    @property
    def is_frozen(self) -> bool:
        return self.status == "stopped"

    @property
    def is_in_a_debugger(self) -> bool:
        return self.status == "tracing-stop" or bool(_IN_A_DEBUGGER.search(self.stack))

    @property
    def waits_for_workers(self) -> bool:
        return "in _try_get_data" in self.stack

    @property
    def fault(self) -> str:
        """A sentence, or nothing if it only waits for other ranks."""
        innermost = self.stack.partition("\n")[0].strip()
        if self.is_frozen:
            return f"{self.name} is frozen, as by kill -STOP."
        if not self.stack:
            return f"{self.name} does not answer, and may be waiting for a disk or a device."
        if self.waits_for_workers:
            return f"{self.name} waits for a loader worker."
        return "" if _IN_A_COLLECTIVE.search(innermost) else f"{self.name} is stuck at {innermost}."


def answer_to(writer: Any) -> None:
    """A process that is spawned calls this with its parent's `Stacks.writer`."""
    faulthandler.register(_ASKING, writer.fileno())


class Stacks:
    """This process, and all that are forked from it before `close`, can be asked for their stacks."""

    def __init__(self) -> None:
        self._answers, self.writer = multiprocessing.Pipe(duplex=False)
        answer_to(self.writer)

    def close(self) -> None:
        faulthandler.unregister(_ASKING)
        self._answers.close()
        self.writer.close()

    def survey(self, pids: dict[int, int]) -> list[Whereabouts]:
        """Of these ranks, by their numbers, of their frozen children, and of the busy workers that they wait for."""
        import psutil

        found = []
        for rank, pid in pids.items():
            with suppress(psutil.Error):  # it has just ended
                found.append(own := self._of(f"Rank {rank}", psutil.Process(pid)))
                for child in psutil.Process(pid).children():
                    if own.waits_for_workers or child.status() == "stopped":
                        theirs = self._of(f"Its child, process {child.pid},", child)
                        found += [theirs] if theirs.is_frozen or "in __getitem__" in theirs.stack else []
        return found

    def _of(self, name: str, process: Any) -> Whereabouts:
        self._read(patience=0)  # an earlier answer that came too late
        status, text = process.status(), ""
        if status not in ("stopped", "tracing-stop"):
            process.send_signal(_ASKING)
            text = self._read(patience=1)
        threads = [
            each.partition("\n\n")[0].rstrip() for each in text.split("(most recent call first):\n")[1:]
        ]
        in_a_turn = [each for each in threads if "in _begin_turns" in each and "in _wait_for\n" not in each]
        return Whereabouts(name, status, (in_a_turn or threads or [""])[-1])  # the main thread comes last

    def _read(self, patience: float) -> str:
        data = b""
        while select.select([self._answers], [], [], 0.1 if data else patience)[0]:
            data += os.read(self._answers.fileno(), 1 << 16)
        return data.decode(errors="replace")


def kill_descendants() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def described(survey: list[Whereabouts]) -> str:
    """The stacks, in the order of a traceback."""
    parts = [[f"{each.name} is here:", *reversed(each.stack.splitlines())] for each in survey if each.stack]
    return "\n".join(line for part in parts for line in part)


def blame(survey: list[Whereabouts]) -> str:
    return " ".join(filter(None, (each.fault for each in survey))) or (
        "Every rank here waits in a collective: for another node, or since they have called different ones."
    )
