"""Records what a release does, for test_released.py to hold later commits to.

In an empty folder, with the release's `src` and `tests` first on PYTHONPATH and then this checkout's `tests`:

    python CHECKOUT/tests/released/write.py CHECKOUT/tests/released/format-N

It calls the release's own code, and is written for format 1, commit 0c30133. For a later one, adapt its imports.
"""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import harness
import torch
from omegaconf import MissingMandatoryValue
from released import cases

from samestep.errors import Stopped
from samestep.resume import signals
from samestep.run.identity import Identity
from samestep.run.sweep import identify

# A run stops once it has looked for a signal this often. By then each federated client must have trained, since
# initial weights are rounded differently on other processors.
STOPS = {"retrieval": 6, "traffic": 8, "sources": 13, "federated": 55, "probe": 10, "factory": 10}
SETTINGS = [
    "dataset=toy seed=3 compile=true tags=[a] trainer.devices=2 trainer.max_time=60 loader.num_workers=2",
    "dataset=toy +mine=1 +trainer.min_epochs=2 +trainer.benchmark=true trainer.sync_batchnorm=true",
    "dataset=toy trainer.limit_train_batches=1.0 init_from=a.ckpt best.patience=2 +optimizer.foreach=null",
    "dataset=toys combine=max_size loader.per_device=true callbacks=[throughput,learning_rate]",
]
SWEEPS = [
    "--multirun seed=0,1",
    "sweep=seeds dataset=roads trainer.devices=4 logger=[csv,wandb] optimizer.fused=false",
    "-m trainer.devices=1,2 run.name=a hydra/launcher=slurm hydra.launcher.nodes=2 paths.outputs=there",
    "seed=0,1 +callbacks.probe._target_=a.B callbacks=throughput --config-dir mine --multirun",
    "--multirun loader.per_device=true trainer.devices=2 resume=epoch federation=fedavg federation.rounds=2,3",
]


def record_run(name, home):
    overrides = (*cases.RUNS[name].split(), cases.EXACT)
    calls = iter(range(10**6))
    stopping = mock.patch.object(signals, "requested", lambda: signal.SIGTERM * (next(calls) >= STOPS[name]))
    with stopping, contextlib.suppress(Stopped):
        harness.execute(harness.job(*overrides))
    (folder,) = Path("outputs").glob("[!.]*")
    run = harness.Run(folder)
    assert run.result["status"] == "interrupted" and run.result["step"] > 1
    leave_out = shutil.ignore_patterns("provenance", ".lock", "previous.ckpt")
    shutil.copytree(folder, home / "stopped" / folder.name, ignore=leave_out)
    expected = {"stopped at": run.result["step"]}

    harness.execute(harness.job(*overrides))
    expected |= {"result": run.result, "trace": run.trace, "rows": run.rows}
    torch.save(run.weights, home / "weights.pt")
    checkpoint = home / "stopped" / folder.name / "checkpoints/best.ckpt"
    if name == "federated":
        checkpoint = shutil.copy(folder / "clients/1/best.ckpt", home / "client.ckpt")
    expected["scores"] = harness.evaluate(f"checkpoint={checkpoint}", *cases.TRUSTED.get(name, ()))["metrics"]
    if name in cases.QUESTIONS:
        with contextlib.redirect_stdout(io.StringIO()) as answer:
            harness.predict(f"checkpoint={checkpoint}", *cases.QUESTIONS[name])
        expected["answer"] = answer.getvalue().replace(f"{os.getcwd()}/", "")
    (home / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("outputs")


def folder_name(overrides):
    try:
        job = harness.job(*overrides.split())
    except MissingMandatoryValue as missing:
        return folder_name(f"{overrides} {missing.full_key}=something")
    return overrides, f"{job.name}-{Identity.of(job.cfg, 'fingerprint', None, '').digest}"


def main(target):
    shutil.copytree(harness.ROOT / "conf", target / "conf", ignore=shutil.ignore_patterns("local"))
    cases.write_flow(Path("flow.csv"))
    for name in cases.RUNS:
        record_run(name, target / name)
    # Another Pillow would draw other pixels.
    shutil.copytree("data", target / "data", ignore=shutil.ignore_patterns("*.lock"))
    with contextlib.suppress(SystemExit):
        cases.plain_script(target / "fit/stopped", "train after 5")
    for name in (".lock", "previous.ckpt"):
        (target / "fit/stopped" / name).unlink(missing_ok=True)
    torch.save(cases.plain_script("whole").state_dict(), target / "fit/weights.pt")

    options = [f"{path.parent.name}={path.stem}" for path in sorted(target.glob("conf/*/*.yaml"))]
    commands = [
        option if option.startswith(("dataset=", "experiment=")) else f"dataset=toy {option}"
        for option in options
        if not option.startswith(("hydra=", "sweep=", "federation="))
    ]
    names = {
        "runs": dict(map(folder_name, commands + SETTINGS)),
        "sweeps": {line: identify(line.split()) for line in SWEEPS},
    }
    (target / "folders.json").write_text(json.dumps(names, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
