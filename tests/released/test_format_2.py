"""Runs of formats 2 and 3 open, and go on to where their release led them."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import TOY_CONF, Command, Run, assert_identical, evaluate, execute, job, on_ranks
from released import cases
from released.checks import OTHER_NOISE, assert_same_course, continued, need_packages_in

import samestep
from samestep.errors import UserError
from samestep.remote.__main__ import copy_run
from samestep.runs import listing
from samestep.system.checksums import short_digest

KEPT = Path(__file__).with_name("format-2")


@pytest.fixture(autouse=True)
def _with_their_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.write_inputs(tmp_path)
    shutil.copy(KEPT / "parent.ckpt", tmp_path)


@pytest.fixture(params=cases.FORMAT_2)
def name(request):
    need_packages_in("samestep.federated samestep.tasks.traffic" if "study" in request.param else "")
    return request.param


def command(name):
    return [*cases.FORMAT_2[name].split(), cases.EXACT]


def has_other_noise(name):
    """Only a named count had torch's own dropout."""
    return name not in ("fixed", "stream", "fsdp", "fit-fixed")


def run_in(outputs):
    """The only one. Of one in a bucket, this is a copy."""
    (folder,) = (outputs / "runs" if (outputs / "runs").exists() else outputs).iterdir()
    if (folder / "store").exists():
        copy_run(f"file://{folder}", copy := Path(f"copy-{len([*Path().glob('copy-*')])}"))
        return Run(copy.absolute())
    return Run(folder)


def assert_same_end(run, expected):
    assert_same_course(run, expected.trace, expected.rows)
    for name in ("last", "best"):
        ours, theirs = (each.checkpoint(name) for each in (run, expected))
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=1e-8)
    for key in ("status", "step", "epoch", "total_steps", "metrics", "best"):
        assert run.result[key] == pytest.approx(expected.result[key], abs=1e-8), key


def test_a_stopped_run_is_found_and_continues(name, tmp_path, caplog, capsys, notes):
    stopped = run_in(shutil.copytree(KEPT / name / "stopped", tmp_path / "outputs"))
    expected, step = run_in(KEPT / name / "finished"), stopped.result["step"]
    result = continued(command(name), stopped.path("last"), notes)
    run, said = run_in(tmp_path / "outputs"), caplog.text + capsys.readouterr().out
    assert re.search(rf"Resuming from .* (step|round) {step}\b", said)
    assert result.keys() >= expected.result.keys() and result["status"] == "finished"
    assert said.count(OTHER_NOISE) == has_other_noise(name)
    if has_other_noise(name):
        assert_same_course(run, expected.trace, expected.rows, steps=step)
    else:
        assert_same_end(run, expected)


def test_a_finished_run_is_found_and_left_alone(name, tmp_path, caplog, capsys):
    outputs = shutil.copytree(KEPT / name / "finished", tmp_path / "outputs")
    folder = Path(run_in(outputs).result["folder"]).name
    # Only an unfinished run gets the defaults that it began with by itself.
    earlier = ["earlier_defaults=true", "dataset.mask_zeros=true"] if "study" in name else []
    with pytest.raises(UserError, match="resume=must"):  # or it would train anew, under today's code
        execute(job(*command(name), *earlier, "resume=must"))
    assert f"{folder} is finished, but its source code" in caplog.text + capsys.readouterr().out
    assert run_in(outputs).result == run_in(KEPT / name / "finished").result


def test_its_best_checkpoint_has_the_same_scores(name, tmp_path):
    run = run_in(shutil.copytree(KEPT / name / "finished", tmp_path / "copy"))  # which gets a note of them
    path, expected, split = run.path("best"), run.result["metrics"], "val"
    if "study" in name:
        path, expected = run.dir / "clients/1/best.ckpt", run.result["clients"][1]["metrics"]
    own = [each for each in command(name) if each.startswith(("model._target_", "dataset.path"))]
    scores = (result := evaluate(f"checkpoint={path}", f"split={split}", *own))["metrics"]
    assert "study" in name or set(result["in_tables_as"]) >= set(scores)  # as its own
    expected = {key: expected[key] for key in expected if key.startswith(split)}
    assert expected and {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-8)


def test_a_false_count_may_be_left_out_and_the_run_says_once_that_its_noise_differs(tmp_path, train, caplog):
    shutil.copytree(KEPT / "false/stopped", tmp_path / "outputs")
    settings = [each for each in command("false") if each not in ("virtual_devices=false", cases.TWO)]
    train(*settings, dir="", stop_at="train after 9")
    run = train(*settings, "virtual_devices=false")
    assert run == run_in(tmp_path / "outputs") and caplog.text.count(OTHER_NOISE) == 1
    (change,) = run.result["device_changes"]
    assert (change["step"], change["virtual_devices"]) == (7, [2, 2]) and OTHER_NOISE in change["causes"][0]


def test_a_stored_sweep_under_false_starts_its_later_jobs(tmp_path):
    (sweep,) = shutil.copytree(KEPT / "false/stopped", tmp_path / "sweep").iterdir()
    sweep.rename(sweep.with_name(f"0-{sweep.name}"))
    again = Command("--multirun", *command("false"), "seed=0,1", "hydra.sweep.dir=sweep")
    assert again.wait() == 0 and "at step 7" in again.output and "Starting" in again.output, again.output


def test_a_stopped_sweep_continues(tmp_path):
    (sweep,) = shutil.copytree(KEPT / "sweep/stopped", tmp_path / "outputs").iterdir()
    again = cases.sweep()
    assert again.wait() == 0 and "at step 7" in again.output, again.output
    assert re.search(r"0-toy-toy-\w+ is finished", again.output)
    with (sweep / "summary.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 2
    (stopped,) = sweep.glob("1-*")
    expected = Run(KEPT / "sweep/finished" / sweep.name / stopped.name)
    assert_same_course(Run(stopped), expected.trace, expected.rows, steps=7)
    assert [row[1] for row in listing.rows(KEPT / "sweep/finished")] == ["finished"] * 2


@pytest.mark.parametrize("name", cases.SCRIPTS)
def test_a_script_continues_on_the_same_batches(name, tmp_path, capsys):
    expected = json.loads((KEPT / name / "expected.json").read_text())
    folder = shutil.copytree(KEPT / name / "stopped", tmp_path / "run")
    # In two starts, since the second reads a checkpoint of today's.
    first = on_ranks(2, cases.script_on_ranks, folder, *cases.SCRIPTS[name], "train after 8")
    second = on_ranks(2, cases.script_on_ranks, folder, *cases.SCRIPTS[name])
    assert first["labels"] | second["labels"] == expected["labels"]
    assert capsys.readouterr().out.count(OTHER_NOISE) == has_other_noise(name)
    if not has_other_noise(name):
        for key, value in expected["weights"].items():
            np.testing.assert_allclose(second["weights"][key], value, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", cases.SCRIPTS)
def test_a_finished_script_gets_its_weights_back(name, tmp_path, capsys):
    expected = json.loads((KEPT / name / "expected.json").read_text())
    folder = shutil.copytree(KEPT / name / "finished", tmp_path / "run")
    assert on_ranks(2, cases.script_on_ranks, folder, *cases.SCRIPTS[name]) == expected | {"labels": {}}
    assert OTHER_NOISE not in capsys.readouterr().out


def test_an_export_opens():
    weights = run_in(KEPT / "default/finished").checkpoint("best")["state_dict"]
    torch.testing.assert_close(samestep.load(KEPT / "export", TOY_CONF).state_dict(), weights, rtol=0, atol=0)


def test_a_stored_run_keeps_its_split_of_plain_text_and_its_mode(tmp_path, train):
    need_packages_in("samestep.tasks.language")
    (tmp_path / "text.txt").write_text("".join(f"line {number} of the text\n" for number in range(900)))
    settings = ("dataset=text_files", "dataset.path=text.txt", "dataset.context=8", "dataset.val.share=0.2")
    settings += ("model.layers=1", "model.width=8", "model.heads=1", "trainer.max_steps=4", "scheduler=none")
    settings += ("trainer.val_check_interval=2", "trainer.limit_val_batches=1")
    then = (*settings, "earlier_defaults=true", "best.mode=max")
    train(*then, dir="", stop_at="train after 2")
    (stored,) = (tmp_path / "outputs").iterdir()
    assert train(*settings).dir == stored
    assert_identical(Run(stored), train(*then, dir=tmp_path / "whole"))
    assert (
        train(*settings).trace != Run(stored).trace
    )  # once that is finished, the command has today's defaults


def test_a_stored_run_with_a_secret_in_its_hash_is_found(tmp_path, train):
    (stored,) = shutil.copytree(KEPT / "default/stopped", tmp_path / "outputs").iterdir()
    about = json.loads((stored / "run.json").read_text())
    about["settings"]["hf_token"] = "hf_the_old_one"
    (stored / "run.json").write_text(json.dumps(about))
    stored = stored.rename(stored.with_name(f"toy-toy-{short_digest(about['settings'])}"))
    run = train("dataset=toy", cases.EXACT, "+hf_token=hf_a_new_one")
    assert run.dir == stored and "hf_the" not in (stored / "run.json").read_text()
