"""Harms a real run again and again at seeded random moments, and checks that it ends where it would have."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import psutil
from harness import COLD, Command, Run, lines_in, piped_into, train

MOMENTS = ("start-up", "training", "validation", "checkpoint write", "training", "final test")
ENDINGS = (
    "SIGKILL",
    "SIGTERM",
    "SIGKILL",
    "SIGHUP",
    "frozen rank, then SIGTERM",
    "frozen worker, then SIGTERM",
)
SURVIVED = ("killed rank", "killed worker", "killed worker", "frozen rank")  # with `run.max_restarts`

# None of these loses a line, so the files must come out the same.
DAMAGES = {
    "result.json": lambda data: b"",
    "run.json": lambda data: data[: len(data) // 2],
    "config.yaml": lambda data: bytes(len(data)),
    "metrics.csv": lambda data: b"\xef\xbb\xbf" + data.replace(b",", b";").replace(b".", b","),
    "trace.jsonl": lambda data: data.replace(b"\n", b"\n\0\0\0\0", 1),
}


def torment(overrides, devices, faults, folder, seed=0):
    """The overrides should make a run of at least four epochs. With several `devices`, it moves between them."""
    settings = [*overrides, "resume.every_n_steps=2", *["virtual_devices=4"] * (len(devices) > 1)]
    reference = train(*settings, f"trainer.devices={devices[0]}")
    rng, tally, moments = (
        random.Random(f"{seed} {settings} {devices}"),
        Counter(),
        itertools.cycle(MOMENTS[-faults:]),
    )
    settings += ["loader.num_workers=1", "+callbacks.events._target_=toy.Events", "resume.stop_timeout=20"]
    for number in itertools.count(1):
        life = _Life(
            [*settings, f"run.dir={folder}/life-{number}"],
            Run(folder / f"life-{number}"),
            devices,
            rng,
            tally,
        )
        for moment in itertools.islice(moments, min(faults, len(MOMENTS))):
            if life.is_finished() or tally.total() >= faults:
                break
            life.suffer(moment)
        ending, run = Command(*life.next_settings()), life.run
        assert ending.wait() == 0, ending.output
        assert run.result["weights_sha256"] == reference.result["weights_sha256"]
        assert (run.result["metrics"], run.trace, run.rows) == (
            reference.result["metrics"],
            reference.trace,
            reference.rows,
        )
        if tally.total() >= faults:
            break
        assert number <= faults, "the runs end before they can be harmed"
    print(f"{' '.join(overrides[:2])} on {devices}: {tally.total()} faults in {number} runs, {dict(tally)}")


@dataclass
class _Life:
    """One run, from its first command to its last. Only faults that come while it is unfinished count."""

    settings: list
    run: Run
    devices: list
    rng: random.Random
    tally: Counter
    count: int = field(init=False, default=0)  # of the last command's devices
    damaged: dict = field(default_factory=dict)  # a command may have ended before it could mend a file

    def is_finished(self):
        with suppress(OSError, ValueError):
            return self.run.result["status"] == "finished"
        return False

    def next_settings(self):
        """Between two commands, a side file is damaged and the run moves to other devices."""
        name = self.rng.choice(list(DAMAGES))
        path = self.run.dir / name
        is_saved = self.run.path("last").exists() and path.exists() and not self.is_finished()
        if is_saved and self.damaged.get(name) != path.read_bytes():
            path.write_bytes(DAMAGES[name](path.read_bytes()))
            self.damaged[name] = path.read_bytes()
            self.tally[f"damaged {name}"] += 1
        earlier, self.count = self.count, self.rng.choice(self.devices)
        if is_saved and earlier != self.count:
            self.tally["other device count"] += 1
        return [*self.settings, f"trainer.devices={self.count}"]

    def suffer(self, moment):
        """One command, with perhaps a fault that it survives, and then one that ends it."""
        rng = self.rng
        survived = rng.choice(SURVIVED) if rng.random() < 0.5 and moment != "start-up" else None
        options = ["run.max_restarts=1"] * bool(survived) + ["run.stall_timeout=15"] * (
            survived == "frozen rank"
        )
        loses_output = rng.random() < 0.4
        self.events, self.starts = self.run.dir.with_name("events"), self.run.dir / "provenance/commands.txt"
        self.events.unlink(missing_ok=True)
        # Only a new interpreter can be struck within its imports.
        self.is_cold = moment == "start-up" and not loses_output and rng.random() < 0.3
        self.command = command = Command(
            *self.next_settings(),
            *options,
            env={"TOY_NOTES": str(self.events.parent)},
            prefix=COLD if self.is_cold else None,
            before=[partial(piped_into, "head", f"-c{rng.randint(1, 300)}")] if loses_output else [],
        )
        self.is_forked = self.count > 1 or bool(survived)
        if survived and self._reach("training"):
            starts = lines_in(self.starts)
            if self._strike(survived):
                command.until(lambda: lines_in(self.starts) > starts or command.process.poll() is not None)
                assert lines_in(self.starts) > starts or self.is_finished(), f"{survived}:\n{command.output}"
                self.tally[survived] += lines_in(self.starts) > starts
                self.events.unlink(missing_ok=True)

        # Nothing watches a command that is its own rank.
        possible = [each for each in ENDINGS if self.is_forked or "frozen rank" not in each]
        ending = rng.choice(ENDINGS[:4] if moment == "start-up" else possible)
        has_struck = self._reach(moment) and self._strike(
            ending, to_a_rank=not survived and moment != "start-up"
        )
        code = command.wait(timeout=300, linger=10 if ending == "SIGKILL" or loses_output else 0)
        about = f"{moment}, {survived}, {ending}, {code}:\n{command.output}"
        expected = {"SIGKILL": (1, -9), "SIGHUP": (129, -1)}.get(ending, (143, -15))
        assert code in (0, *expected), about
        # Python and torch may print one of their own as a process is killed, be it one that the run survives.
        since_a_kill = command.output.rpartition("Restarting (")[2]
        assert ending == "SIGKILL" or "Traceback" not in since_a_kill, about
        if has_struck and not self.is_finished():
            self.tally[ending] += 1
            self.tally["closed output"] += loses_output and moment != "start-up"

    def _reach(self, moment):
        """Whether the command is still there at that moment."""
        events, folder, process = self.events, self.run.dir, self.command.process
        steps, start_up = (
            self.rng.randint(1, 3),
            time.monotonic() + self.rng.uniform(0, 6 if self.is_cold else 0.5),
        )
        starts = lines_in(self.starts)

        def seen(word):
            return events.exists() and word in events.read_text()

        reached = {
            "start-up": lambda: time.monotonic() > start_up or lines_in(self.starts) > starts,
            "training": lambda: lines_in(events) >= steps,
            "validation": lambda: seen("validating"),
            "checkpoint write": lambda: events.exists() and any((folder / "checkpoints").glob(".*.partial")),
            "final test": lambda: seen("test"),
        }[moment]
        self.command.until(lambda: reached() or process.poll() is not None, pause=0.005)
        return process.poll() is None

    def _strike(self, fault, to_a_rank=False):
        """Whether the process that it was meant for was there."""
        with suppress(psutil.Error, ProcessLookupError, IndexError):
            command = psutil.Process(self.command.process.pid)

            def a_child(process):
                return self.rng.choice([each for each in process.children() if each.name() != "head"])

            def a_rank():
                return a_child(command) if self.is_forked else command

            if fault.startswith("SIG"):
                target = self.rng.choice(["parent", "group", "rank"][: 2 + to_a_rank])
                pid = {"parent": command.pid, "group": -command.pid}.get(target) or a_rank().pid
                os.kill(pid, signal.Signals[fault])
                return True
            victim = a_child(a_rank()) if "worker" in fault else a_rank()
            victim.send_signal(signal.SIGKILL if fault.startswith("killed") else signal.SIGSTOP)
            if fault.endswith("SIGTERM"):
                command.terminate()
            return True
        return False
