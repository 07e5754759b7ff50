"""Records what a release does, for the tests here to hold later commits to.

With the release checked out, and in an empty folder whose path may stand in the files:

    PYTHONPATH=CHECKOUT/tests OMP_NUM_THREADS=1 python -m released.write CHECKOUT/tests/released/format-N

`format-2` is from commit 2e9a1bc, and `format-1` from 0c30133. `format-4` has only the run that needs that format.
"""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import harness
from omegaconf import MissingMandatoryValue
from released import cases

from samestep.commands.sweep import identify
from samestep.federated import rounds
from samestep.resume import frozen
from samestep.runs import provenance
from samestep.runs.identity import Identity
from samestep.system import leases

SETTINGS = [
    "dataset=toy virtual_devices=4 trainer.tf32=true loader.lanes_per_device=2 resume.skip_steps=[1,2]",
    "dataset=toy virtual_devices=false resume.keep_every_n_steps=2 best.keep=2 trainer.fsdp=false",
    "dataset=toy +callbacks.probe._target_=toy.Noise callbacks=[throughput,learning_rate]",
    "dataset=traffic_file dataset.resample=1h dataset.time_columns=[a,b]",
]
SWEEPS = [
    "--multirun seed=0,1 virtual_devices=false",
    "sweep=folds hydra/launcher=local +callbacks.probe._target_=a.B",
    "sweep=optuna best.pruner.n_startup_trials=2 resume.stop_timeout=9 trainer=fsdp",
]


def keep(target):
    """Copy `outputs` without what only says where and when it was made. A bucket's files are in its manifest."""
    leave_out = shutil.ignore_patterns(".*", "provenance", "previous.ckpt", "multirun.yaml", "*.png")
    shutil.copytree("outputs", target, ignore=leave_out)


def stopping_after(function):
    return lambda *arguments: (function(*arguments), signal.raise_signal(signal.SIGTERM))


def record_run(command, home):
    overrides = (*command.split(), cases.EXACT)
    with mock.patch.object(rounds, "_save", stopping_after(rounds._save)):
        harness.train(*overrides, dir="", stop_at="never" if "federation" in command else cases.STOP)
    keep(home / "stopped")
    harness.train(*overrides)
    keep(home / "finished")
    shutil.rmtree("outputs")


def record_sweep(home):
    for state, code in (("stopped", 143), ("finished", 0)):
        command = cases.sweep(env={"TOY_MISHAP": "loss 6 signal"})
        assert command.wait() == code, command.output
        keep(home / state)
    shutil.rmtree("outputs")


def record_script(name, home):
    harness.on_ranks(2, cases.script_on_ranks, "outputs", *cases.SCRIPTS[name], cases.STOP)
    keep(home / "stopped")
    expected = harness.on_ranks(2, cases.script_on_ranks, "outputs", *cases.SCRIPTS[name])
    keep(home / "finished")
    (home / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("outputs")


def folder_name(overrides):
    try:
        job = harness.job(*overrides.split())
    except MissingMandatoryValue as missing:
        return folder_name(f"{overrides} {missing.full_key}=something")
    return overrides, f"{job.name}-{Identity.of(job.cfg, 'fingerprint', None, '').digest}"


def record_names(target):
    options = [f"{path.parent.name}={path.stem}" for path in sorted(harness.ROOT.glob("conf/*/*.yaml"))]
    commands = [
        option if option.startswith(("dataset=", "experiment=")) else f"dataset=toy {option}"
        for option in options
        if not option.startswith(("hydra=", "sweep=", "federation=", "project="))
    ]
    configs = "".join(path.read_text() for path in harness.ROOT.glob("conf/**/*.yaml"))
    names = {
        "runs": dict(map(folder_name, commands + SETTINGS)),
        "sweeps": {line: identify(line.split()) for line in SWEEPS},
        "targets": sorted(set(re.findall(r"_target_: (samestep[\w.]+)", configs))),
    }
    (target / "folders.json").write_text(json.dumps(names, indent=1) + "\n")


def main(target):
    os.environ.update(SAMESTEP_OUTPUTS="outputs", SAMESTEP_LOCAL="disk")
    provenance.packages = leases._this_machine = str  # a bucket would keep both
    sys.orig_argv[1:] = []
    if target.name == "format-4":
        frozen.LEAST_BYTES = 1
        return record_run(cases.FORMAT_4, target)
    cases.write_inputs(Path())
    harness.train("dataset=toy", cases.EXACT, dir="parent", stop_at="train after 3")
    target.mkdir()
    for folder in (target, "."):
        shutil.copy("parent/checkpoints/last.ckpt", Path(folder, "parent.ckpt"))
    for name, command in cases.FORMAT_2.items():
        record_run(command, target / name)
    record_sweep(target / "sweep")
    for name in cases.SCRIPTS:
        record_script(name, target / name)
    (finished,) = (target / "default/finished").iterdir()
    harness.export(f"checkpoint={finished}", f"output={target}/export")
    record_names(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
