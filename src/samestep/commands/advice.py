"""The commands that the message of a diverged run ends with."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samestep.commands.launch.command_line import CONF, project_conf
from samestep.config.job import Job
from samestep.errors import Diverged
from samestep.runs.folder import RunFolder
from samestep.system.urls import shown


@contextmanager
def advising_a_replay(job: Job, folder: Path, has_own_loaders: bool) -> Iterator[None]:
    """Around a fit. A LightningDataModule's batches cannot be shown, as it makes them only within one."""
    try:
        yield
    except Diverged as error:
        message, step = error.args
        replay = _replaying(job, folder, step)
        lines = [message, f"To find the layer: {shlex.join([*replay, 'train=true'])}"]
        if has_own_loaders:
            lines.append(f"To step over it, add to this command: {_skipping(job, folder, step)}")
            lines.append(f"To see the batch: {shlex.join(replay)}")
        raise Diverged("\n".join(lines), step) from None


def _replaying(job: Job, folder: Path, step: int) -> list[str]:
    script = Path(job.command[1]).with_name("replay.py") if job.command[1:] else Path()
    command = [job.command[0], str(script)] if script.is_file() else ["samestep-replay"]
    command += [f"checkpoint={shown(folder)}", f"step={step}"]
    # Only code that the command's own configs or overrides name may be run.
    naming_code = [each.lstrip("+") for each in job.overrides if "_target_" in each]
    command += [f"++{each}" for each in naming_code if not re.match(r"~|logger\b|best\.", each)]
    own_configs = [each for each in job.config_dirs if Path(each) not in (CONF, project_conf())]
    return command + [f"--config-dir={each}" for each in own_configs[:1]]


def _skipping(job: Job, folder: Path, step: int) -> str:
    """It takes the step before too. If that one's gradient was not finite, this one's batch is not to blame."""
    settings, first = job.settings, max(step - 1, RunFolder(folder).read("result.json").get("step", 0))
    ranges = [*([each[0], each[-1]] for each in settings.resume.skip_steps or ()), [min(first, step), step]]
    skipped = json.dumps(ranges if ranges[1:] else ranges[0], separators=(",", ":"))
    more = [f"resume.fork={shown(folder / 'checkpoints/last.ckpt')}", f"resume.skip_steps={skipped}"]
    more += [f"run.dir={shown(folder)}-skip-{step}"] if settings.run.dir else []
    return shlex.join(more + ["resume.path=null"] * bool(settings.resume.path))
