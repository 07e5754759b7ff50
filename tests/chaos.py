"""Kills a real run again and again at seeded random moments, and checks that it ends where it would have."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
from harness import Command, Run, lines_in, train

MOMENTS = ("start-up", "training", "validation", "checkpoint write", "training", "final test")


def torment(overrides, devices, kills, folder, seed=0):
    """The overrides should make a run of at least four epochs."""
    settings = [*overrides, f"trainer.devices={devices}", "resume.every_n_steps=2"]
    reference = train(*settings)
    rng, tally, life = random.Random(f"{seed} {settings}"), Counter(), 0
    settings += ["loader.num_workers=1", "+callbacks.events._target_=toy.Events"]
    while tally.total() < kills:
        life += 1
        run = Run(folder / f"life-{life}")
        for moment in MOMENTS[-kills:]:
            number = rng.choice([signal.SIGKILL, signal.SIGTERM])
            if _kill_once(settings, run, moment, number, rng):
                tally[moment, number.name] += 1
        ending = Command(*settings, f"run.dir={run.dir}")
        assert ending.wait() == 0, ending.output
        assert run.result["weights_sha256"] == reference.result["weights_sha256"]
        assert (run.result["metrics"], run.trace, run.rows) == (
            reference.result["metrics"],
            reference.trace,
            reference.rows,
        )
        assert life <= kills, "the runs end before they can be killed"
    print(f"{' '.join(overrides[:2])} on {devices}: {tally.total()} kills in {life} runs, {dict(tally)}")


def _kill_once(settings, run, moment, number, rng):
    """Whether the run was still going when the signal came."""
    events = run.dir.with_name("events")
    events.unlink(missing_ok=True)
    command = Command(*settings, f"run.dir={run.dir}", env={"TOY_NOTES": str(events.parent)})
    steps, start_up = rng.randint(1, 3), time.monotonic() + rng.uniform(0.1, 8)

    def seen(word):
        return events.exists() and word in events.read_text()

    reached = {
        "start-up": lambda: time.monotonic() > start_up or (run.dir / "config.yaml").exists(),
        "training": lambda: lines_in(events) >= steps,
        "validation": lambda: seen("validating"),
        "checkpoint write": lambda: events.exists() and any((run.dir / "checkpoints").glob(".*.partial")),
        "final test": lambda: seen("test"),
    }[moment]
    command.until(lambda: reached() or command.process.poll() is not None, pause=0.0005)
    with suppress(psutil.Error, ProcessLookupError):
        target = rng.choice(["parent", "group", "rank"])
        if target == "group":
            os.killpg(command.process.pid, number)
        else:
            ranks = command.ranks() if target == "rank" and moment != "start-up" else []
            os.kill(rng.choice(ranks).pid if ranks else command.process.pid, number)
    code = command.wait(linger=10 if number == signal.SIGKILL else 0)
    about = f"{moment}, {target}, {code}:\n{command.output}"
    assert code in ((0, 1, -9) if number == signal.SIGKILL else (0, 143, -15)), about
    assert number == signal.SIGKILL or "Traceback" not in command.output, about
    return code != 0 and not ((run.dir / "result.json").exists() and run.result["status"] == "finished")
