"""A run's folder: finding the one that a command means, and deciding what to do in it."""

import json
import logging
import re
import shutil
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from glob import escape
from pathlib import Path
from typing import Any

from samestep.errors import UserError
from samestep.files import atomic_write, write_json
from samestep.resume import store
from samestep.resume.store import FORMAT, KEY, Store
from samestep.run import provenance
from samestep.run.identity import Identity, short_digest
from samestep.run.job import Job, Result

log = logging.getLogger(__name__)

_OURS = ("config.yaml", "result.json", "metrics.csv", "trace.jsonl", "report.html", "checkpoints")


@dataclass
class RunFolder:
    path: Path
    id: str = ""
    finished: bool = False
    start: Path | None = None  # the checkpoint to continue

    @property
    def checkpoints(self) -> Store:
        return Store(self.path / "checkpoints")

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file of the run, or nothing if it is not there."""
        try:
            return dict(json.loads((self.path / name).read_text()))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self.path / name} is damaged ({error}). Restore it, or use resume=never."
            ) from error

    def update_result(self, **changes: Any) -> Result:
        result = self.read("result.json") | changes | {"folder": str(self.path)}
        write_json(self.path / "result.json", result)
        return result


def claim(job: Job, identity: Identity, world_size: int, held: ExitStack) -> RunFolder:
    """Find the run, lock it for as long as `held` lasts, and say where it goes on."""
    policy, named = job.cfg["resume"]["policy"], job.cfg["resume"]["path"]
    origin = Path(str(named)).expanduser().resolve() if named else None
    family = _family(place_of(job, f"{re.sub(r'[^A-Za-z0-9_.+=-]+', '_', job.name)[:100]}-{identity.digest}"))
    named_dir = bool(job.cfg["run"]["dir"]) and not job.sweep
    run = None if policy == "never" else _existing(family, identity, origin, refuse=named_dir)
    if run:
        held.enter_context(store.locked(run.path))
        run = _reopen(run, identity)
    if run and run.finished:
        return run
    if not (run and run.start):
        _require_a_start(job, identity, origin, family[-1])
    if not run:
        run = RunFolder(_free(family), uuid.uuid4().hex[:12])
        run.path.mkdir(parents=True, exist_ok=True)
        held.enter_context(store.locked(run.path))
    about = {"origin": origin and str(origin), "initial_weights": None} | run.read("run.json")
    about |= {key: value for key, value in asdict(identity).items() if value is not None}
    write_json(run.path / "run.json", {"format": FORMAT, "id": run.id} | about)
    if origin and not run.start:
        run.start = _adopt(origin, run)
    provenance.record(job, run.path, identity.code)
    # Whatever kills the run from here on, this stays true.
    so_far = {"step": 0, "epoch": 0} | run.read("result.json")
    so_far |= {"status": "interrupted", "world_size": world_size, "metrics": {}, "weights_sha256": None}
    run.update_result(**so_far | {"name": job.name, "error": None})
    return run


def place_of(job: Job, name: str) -> Path:
    """`run.dir`, or else `name` among the outputs. Each job of a sweep has a folder of its own."""
    chosen = job.cfg["run"]["dir"]
    if job.sweep:
        return Path(str(chosen or job.sweep[0]), f"{job.sweep[1]}-{name}").expanduser()
    return (Path(str(chosen)) if chosen else Path(job.cfg["paths"]["outputs"], name)).expanduser()


def _reopen(run: RunFolder, identity: Identity) -> RunFolder | None:
    """The run as finished or with its checkpoint, or None if its result is out of date."""
    about, result = run.read("run.json"), run.read("result.json")
    changed, run.id = identity.changes(about), about["id"]
    if result.get("status") == "finished" and short_digest(about["settings"]) == identity.digest:
        if changed:
            log.warning(
                "%s is finished, but its %s changed since. Training anew beside it.", run.path, changed
            )
            return None
        run.finished = True
        return run
    run.start = run.checkpoints.newest()
    if not run.start and result.get("step"):
        raise UserError(
            f"{run.path} had reached step {result['step']}, but its checkpoints are gone. Restore them, "
            "or start anew with resume=never."
        )
    if changed and run.start:
        log.warning("The %s changed since %s was started. Continuing all the same.", changed, run.path)
    return run


def _require_a_start(job: Job, identity: Identity, origin: Path | None, folder: Path) -> None:
    if origin:
        _require_fitting(origin, identity)
    elif job.cfg["resume"]["policy"] == "must":
        raise UserError(
            f"resume=must, but there is nothing to continue in {folder}. Use resume=auto to start it."
        )
    elif job.cfg["init_from"] and not identity.initial_weights:
        raise UserError(
            f"init_from={job.cfg['init_from']} is not a file. Name a checkpoint, such as RUN/checkpoints/best.ckpt."
        )


def _family(base: Path) -> list[Path]:
    """The folder, and the runs beside it that were started anew: `name~2`, `name~3` and so on."""
    base = base.resolve() if base.name in ("", "..") else base
    if base.exists() and not base.is_dir():
        raise UserError(f"run.dir={base} is a file. Name a folder.")
    later = [
        path
        for path in base.parent.glob(f"{escape(base.name)}~*")
        if path.name.rpartition("~")[2].isdecimal()
    ]
    return [base, *sorted(later, key=lambda path: int(path.name.rpartition("~")[2]))]


def _existing(family: list[Path], identity: Identity, origin: Path | None, refuse: bool) -> RunFolder | None:
    """The newest run of the family with these settings, or else the newest that can be made longer."""
    refusal, runs = None, [RunFolder(path) for path in reversed(family)]
    for run in sorted(
        runs, key=lambda run: short_digest(run.read("run.json").get("settings")) != identity.digest
    ):
        if not (about := run.read("run.json")):
            if taken := [name for name in _OURS if (run.path / name).exists()]:
                refusal = f"{run.path} is not a run's folder, and its {taken[0]} would be overwritten."
        elif about["format"] != FORMAT:
            raise UserError(
                f"{run.path} has format {about['format']}, and this samestep reads {FORMAT}. Upgrade it."
            )
        elif differences := identity.differences(about["settings"]):
            refusal = f"{run.path} holds a run with other settings or data:\n  " + "\n  ".join(differences)
        elif origin is None or str(origin) == about["origin"] or origin == run.checkpoints.last.resolve():
            return run
        else:
            return None  # going back to an earlier checkpoint must not overwrite the later ones
    if refusal and refuse:
        raise UserError(f"{refusal}\nChoose another run.dir, or start anew beside it with resume=never.")
    return None


def _free(family: list[Path]) -> Path:
    if len(family) == 1 and not any((family[0] / name).exists() for name in ("run.json", *_OURS)):
        return family[0]
    number = int(family[-1].name.rpartition("~")[2]) if len(family) > 1 else 1
    return family[0].with_name(f"{family[0].name}~{number + 1}")


def _require_fitting(path: Path, identity: Identity) -> None:
    state = store.read(path).get(KEY)
    if not state or not state.get("resumable") or "settings" not in state["run"]:
        raise UserError(
            f"resume.path={path} does not hold a whole training state. For its weights, use init_from."
        )
    if differences := identity.differences(state["run"]["settings"]):
        raise UserError(
            f"resume.path={path} was trained with other settings or data:\n  "
            + "\n  ".join(differences)
            + "\nRestore them, or take its weights alone with init_from."
        )


def _adopt(origin: Path, run: RunFolder) -> Path:
    """Copy a named checkpoint into the run, with the history and the best weights of the run that it is from."""
    home, state, names = RunFolder(origin.parent.parent), store.load(origin)[KEY], []
    if home.read("run.json").get("id") == state["run"]["id"]:
        names = ["metrics.csv", "trace.jsonl"]
        with suppress(UserError):  # a later best is not this run's, unless it finds that one again
            if store.read(home.checkpoints.best)[KEY]["best"] == state["best"]:
                names.append("checkpoints/best.ckpt")
    copies = {home.path / name: run.path / name for name in names}
    run.checkpoints.folder.mkdir(exist_ok=True)
    for old, new in [*copies.items(), (origin, run.checkpoints.last)]:
        if old.exists():
            with old.open("rb") as source, atomic_write(new) as copy:
                shutil.copyfileobj(source, copy)
    return run.checkpoints.last
