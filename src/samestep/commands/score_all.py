"""`eval.py` on a sweep or a list of runs. Each gets processes of its own, so no failure reaches the others."""

import logging
import os
import re
from importlib import import_module
from pathlib import Path

from samestep.commands.launch import cluster
from samestep.commands.launch.local import import_libraries, launch
from samestep.config.job import Job, Result
from samestep.errors import RunError, UserError
from samestep.remote.siblings import newest_sibling
from samestep.remote.storage import fetch
from samestep.runs.entries import Entry, entries_in, gaps_in
from samestep.system import urls

log = logging.getLogger(__name__)

_FILES = (".ckpt", ".safetensors", ".pt", ".pth", ".bin")


def several_checkpoints(job: Job) -> dict[Path, Entry | None]:
    """Empty if `checkpoint` names only one. A file has no entry."""
    named = job.cfg["checkpoint"]
    if isinstance(named, str) and named.startswith("[") and named.endswith("]") and not os.path.exists(named):
        named = [each.strip(" '\"") for each in named[1:-1].split(",")]
    found: dict[Path, Entry | None] = {}
    for each in named if isinstance(named, list) else [named]:
        urls.check("checkpoint", each)
        path = urls.local_path(each)
        if not (is_a_file := path.suffix in _FILES or path.is_file()):
            fetch(path / "run.json")
        if (is_a_run := (path / "run.json").is_file()) or is_a_file:
            if not isinstance(named, list):
                return {}
            path = newest_sibling(path) if is_a_run else path
        runs = {} if is_a_file else _newest(entries_in(path))
        if not (runs or is_a_file) and isinstance(named, list):
            raise UserError(
                f"There is no run in {each!r}, which checkpoint= lists. A run's folder has a run.json."
            )
        found |= {path.resolve(): None} if is_a_file else runs
    return found


def _newest(entries: list[Entry]) -> dict[Path, Entry]:
    """By their best checkpoints. As in a table, a run that was trained anew counts once."""
    runs = {re.sub(r"~\d+$", "", str(entry.folder)): entry for entry in entries}.values()
    return {entry.folder.resolve() / "checkpoints" / "best.ckpt": entry for entry in runs}


def score_all(job: Job, checkpoints: dict[Path, Entry | None]) -> Result:
    """Raises once all have had their turn, if any has failed or is unfinished."""
    for key, value in (("run.dir", job.settings.run.dir), ("output", job.cfg.get("output"))):
        if value:
            raise UserError(
                f"{key}={value} is for one checkpoint, and these are {len(checkpoints)}. Leave it out."
            )
    if cluster.under_launcher():
        raise UserError(
            "eval.py starts the ranks for each of several runs itself. Run it without torchrun or srun."
        )
    import_libraries()
    import_module("samestep.commands.evaluate")  # once, and not in each run's process
    results, problems = {}, {}
    for number, (path, entry) in enumerate(checkpoints.items(), 1):
        name = urls.url_of(path) or os.path.relpath(path)
        log.info(f"Run {number} of {len(checkpoints)}: {name}")
        try:
            if entry and entry.status not in ("finished", "pruned"):
                raise UserError(
                    f"Its status is {entry.status}. Finish it, or name this file to score it as it is."
                )
            results[name] = launch(
                job.changed(checkpoint=name, rescore=bool(job.cfg.get("rescore"))), fork=True
            )
        except RunError as error:
            log.error(f"{name} is not scored. {'' if error.printed else error}")
            problems[name] = error
    kept = sum(each["status"] == "up to date" for each in results.values())
    print(f"Scored: {len(results) - kept}. Up to date: {kept}. Failed: {len(problems)}.")
    if names := sorted({name for each in results.values() for name in each.get("in_tables_as", ())}):
        print(f"For samestep-runs --scores: {', '.join(names)}")
    named = job.cfg["checkpoint"]
    if isinstance(named, str) and (gaps := gaps_in(urls.local_path(named))):
        raise RunError(f"{'. '.join(gaps)}. Run the sweep again, and then this command.")
    if problems:
        raise RunError(f"These have no scores: {', '.join(problems)}. The reasons are above.")
    return {"status": "finished", "metrics": {}, "runs": results}
