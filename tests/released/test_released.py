"""What a release wrote, named or offered keeps working. `write.py` recorded it, with the release's own code."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, Command, Run, evaluate, execute, job, predict
from hydra.utils import get_object
from released import cases

from samestep.commands.sweep import identify
from samestep.launch.command_line import for_a_checkpoint
from samestep.runs.identity import Identity

KEPT = Path(__file__).with_name("format-1")
FOLDERS = json.loads((KEPT / "folders.json").read_text())
TASKS = {"retrieval": "retrieval", "traffic": "traffic", "federated": "traffic"}

# Presets that were not the published recipes, and what docs/traffic.md says to add for a run that they began.
CORRECTED = {
    "experiment=ddgcrn_pems03": ["~model.weekdays", "trainer.max_epochs=300"],
    "experiment=ddgcrn_pems07": ["trainer.max_epochs=300", "best.patience=15"],
}

# What the release's docs, Makefile and pyproject.toml name, beyond the targets in its conf/.
NAMED = {
    "samestep": "ConcatLoader Data Task UserError fit gather mean rand_like randn_like",
    "samestep.data.samplers": "IdentitySampler RandomSampler SequentialSampler WeightedSampler",
    "samestep.federated": "",
    "samestep.resume.agreement": "Agreement agree",
    "samestep.resume.internals": "Position dump move_to restore take_over",
    "samestep.resume.store": "FORMAT KEY Store load locked plain read verify weights_in write",
    "samestep.run.cli": "evaluate predict train",
    "samestep.run.identity": "NEUTRAL Identity neutral short_digest",
    "samestep.run.launch": "device_count launch",
    "samestep.run.listing": "rows",
    "samestep.task": "Outputs Task",
    "samestep.tasks.traffic.forecaster": "Forecaster Network",
}


def need_packages_in(text):
    for package in re.findall(r"samestep\.(?:tasks\.\w+|federated)", text):
        if not (ROOT / "src" / package.replace(".", "/")).exists():
            pytest.skip(f"{package} has been deleted")


@pytest.fixture(params=cases.RUNS)
def name(request, tmp_path, monkeypatch):
    """A case of `cases.RUNS`, with its stopped run in outputs/ as the release left it."""
    need_packages_in(f"samestep.tasks.{TASKS[request.param]}" if request.param in TASKS else "")
    need_packages_in(f"samestep.{request.param}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_DATA", str(shutil.copytree(KEPT / "data", tmp_path / "data")))
    cases.write_flow(tmp_path / "flow.csv")
    shutil.copytree(KEPT / request.param / "stopped", tmp_path / "outputs")
    return request.param


def expected_of(name):
    return json.loads((KEPT / name / "expected.json").read_text())


def numbers(rows):
    return [pytest.approx({key: float(value) for key, value in row.items()}, abs=1e-8) for row in rows]


@pytest.mark.parametrize("conf", [ROOT / "conf", KEPT / "conf"], ids=["today's conf", "the release's conf"])
def test_a_stopped_run_is_found_and_continues_on_the_same_batches(name, conf, tmp_path, caplog):
    expected, (folder,) = expected_of(name), (tmp_path / "outputs").iterdir()
    result = execute(job(*cases.RUNS[name].split(), cases.EXACT, conf=conf))
    assert result["folder"] == str(folder)
    assert re.search(rf"Resuming from .* (step|round) {expected['stopped at']}\b", caplog.text)
    run = Run(folder)
    assert run.trace == [line | {"loss": pytest.approx(line["loss"], abs=1e-8)} for line in expected["trace"]]
    assert [{key: float(value) for key, value in row.items()} for row in run.rows] == numbers(
        expected["rows"]
    )
    torch.testing.assert_close(run.weights, torch.load(KEPT / name / "weights.pt"), rtol=0, atol=1e-8)
    assert result.keys() >= expected["result"].keys()
    for key in ("status", "step", "epoch", "total_steps", "metrics", "best"):
        assert result[key] == pytest.approx(expected["result"][key], abs=1e-8), key
    # The checkpoints that it has written since must describe the same model.
    best = "clients/1/best.ckpt" if name == "federated" else "checkpoints/best.ckpt"
    scores = evaluate(f"checkpoint={folder / best}", *cases.TRUSTED.get(name, ()))["metrics"]
    own = result["clients"][1]["metrics"] if name == "federated" else result["metrics"]
    assert scores == pytest.approx({key: own[key] for key in own if key.startswith("test/")})


def test_its_checkpoint_is_scored_and_answers(name, tmp_path, capsys):
    expected = expected_of(name)
    (path,) = [*(KEPT / name).glob("client.ckpt")] or tmp_path.glob("outputs/*/checkpoints/best.ckpt")
    here = ["dataset.path=flow.csv"] if TASKS.get(name) == "traffic" else []
    scores = evaluate(f"checkpoint={path}", *here, *cases.TRUSTED.get(name, ()))["metrics"]
    assert scores == pytest.approx(expected["scores"], abs=1e-8)
    if name in cases.QUESTIONS:
        capsys.readouterr()
        predict(f"checkpoint={path}", *here, *cases.QUESTIONS[name])
        ours, theirs = (
            re.sub(r"\S*data/", "", text) for text in (capsys.readouterr().out, expected["answer"])
        )
        assert ours == theirs


def test_a_stopped_plain_script_continues(tmp_path, caplog):
    model = cases.plain_script(shutil.copytree(KEPT / "fit/stopped", tmp_path / "run"))
    assert "at step 5" in caplog.text
    torch.testing.assert_close(model.state_dict(), torch.load(KEPT / "fit/weights.pt"), rtol=0, atol=1e-8)


def test_a_copy_of_its_conf_trains_and_sweeps(tmp_path):
    options = (f"--config-path={KEPT}/conf", "--multirun", "logger=wandb", "callbacks=throughput")
    command = Command("dataset=toy", *options)
    assert command.wait() == 0, command.output
    (result,) = tmp_path.glob("outputs/sweep-*/0-toy-toy-*/result.json")
    assert Run(result.parent).result["step"] == 10 and (result.parents[1] / "summary.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", FOLDERS["runs"])
def test_a_runs_folder_keeps_its_name(command):
    for conf in (KEPT / "conf", ROOT / "conf"):
        composed = job(
            *command.split(), *(CORRECTED.get(command, []) if conf == ROOT / "conf" else []), conf=conf
        )
        need_packages_in(str(composed.cfg))
        digest = Identity.of(composed.cfg, "fingerprint", None, "").digest
        assert f"{composed.name}-{digest}" == FOLDERS["runs"][command]


@pytest.mark.parametrize("command", FOLDERS["sweeps"])
def test_a_sweeps_folder_keeps_its_name(command):
    assert identify(command.split()) == FOLDERS["sweeps"][command]


@pytest.mark.parametrize(
    "target",
    sorted(
        {name for file in KEPT.rglob("*.yaml") for name in re.findall(r"_target_: (\S+)", file.read_text())}
    ),
)
def test_its_targets_import(target):
    need_packages_in(target)
    assert callable(get_object(target))


@pytest.mark.parametrize("module", NAMED)
def test_what_its_docs_name_imports(module):
    need_packages_in(module)
    imported = importlib.import_module(module)
    assert [name for name in NAMED[module].split() if not hasattr(imported, name)] == []


def test_its_command_lists_its_runs(tmp_path):
    line = [
        sys.executable,
        "-m",
        "samestep.run.listing",
        shutil.copytree(KEPT / "sources/stopped", tmp_path / "a"),
    ]
    assert "interrupted" in subprocess.run(line, capture_output=True, text=True, check=True).stdout


def test_a_sweep_of_evaluations_keeps_its_folder():
    arguments = ["-m", "checkpoint=a b.ckpt", "dataset.test=3,4"]
    assert identify(for_a_checkpoint(arguments)) == "212db13811"
