"""A resume checks itself. Each start of a script is a process of its own, so its global variables are new."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toy
from buckets import Folder
from harness import ROOT, Python, Run, assert_identical, in_a_fresh_process, job
from pytorch_lightning.callbacks import RichProgressBar
from pytorch_lightning.demos.boring_classes import BoringModel
from toy.large import TASK

import samestep
from samestep.commands import main
from samestep.errors import Stopped, UserError
from samestep.reporting.console import why_inexact
from samestep.reporting.summary import summarize
from samestep.resume import machine, record
from samestep.state import code


class Script:
    """A copy of toy/forgetful.py that a test may edit."""

    def __init__(self, folder, model="Plain"):
        self.folder, self.model = folder, model
        self.file = Path(shutil.copy(ROOT / "tests/toy/forgetful.py", folder / "script.py"))

    def __call__(self, *arguments, into="out", code=0, env=None):
        process = Python(self.file, self.model, self.folder / into, *arguments, env=env)
        assert process.wait() == code, process.output
        return process.output

    def weights(self, *arguments, into="out"):
        return re.search(r"weights (\w{64})", self(*arguments, into=into))[1]

    def edit(self, old, new):
        assert old in self.file.read_text()
        self.file.write_text(self.file.read_text().replace(old, new, 1))

    @property
    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("out/run/[!.]*")}

    @property
    def resumes(self):
        return torch.load(self.folder / "out/run/last.ckpt")["samestep"]["resumes"]


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


# Each with what differs first, and with the state that the message names, if it can.
FAULTS = {
    "GlobalCounter": ("loss of step 3", "__main__.STEPS_TAKEN"),
    "GlobalGenerator": ("loss of step 3", "__main__.NOISE"),
    "GlobalDict": ("loss of step 3", "__main__.SETTINGS"),
    "ClassVariable": ("loss of step 3", "ClassVariable.calls"),
    "Cycle": ("loss of step 3", "model.weights"),
    "GeneratorFunction": ("loss of step 3", "model.decay"),
    "Closure": ("loss of step 3", "model.ramp"),
    "DefaultArgument": ("loss of step 3", "DefaultArgument.scale"),
    "Cached": ("loss of step 3", ""),
    "Environment": ("loss of step 3", ""),
    "SecondLoader": ("loss of step 3", "model.unlabelled"),
    "OpenFile": ("loss of step 3", "model.file"),
    "Clock": ("loss of step 3", ""),
    "HookWithMemory": ("update of step 3", "the new head.weight."),
    "TensorAttribute": ("update of step 3", "the new head.bias."),
    "StatefulSchedule": ("update of step 4", ""),
    "UnsavedMomentum": ("update of step 3", ""),
    "CountingData": ("batch of step 3", "train.dataset.loaded"),
}
QUICK = ("GlobalCounter", "StatefulSchedule", "CountingData", "TimedBatches")


def cases(names):
    return [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in names]


@pytest.mark.parametrize("fault", cases(FAULTS))
def test_lost_state_is_refused_by_name(fault, tmp_path):
    script = Script(tmp_path, fault)
    script("stop=3", code=143)
    before, (what, name) = script.files, FAULTS[fault]
    message = script("every_n_steps=1", code=2)
    assert f"it differs in the {what}." in message and name in message and "accept_changes=True" in message
    assert script.files == before


@pytest.mark.parametrize("model", cases(["LongList", "OwnGenerator", "LazyTable", "TimedBatches"]))
def test_what_is_kept_passes_the_check(model, tmp_path):
    script = Script(tmp_path, model)
    script("stop=3", code=143)
    assert script.weights() == script.weights(into="never stopped")
    assert [(each["checked"], each["differs"]) for each in script.resumes] == [(2, None)]


@pytest.mark.slow
def test_a_fault_that_shows_only_later_passes(tmp_path):
    """The limit that the manual names."""
    script = Script(tmp_path, "LateGlobal")
    script("stop=2", code=143)
    assert script.weights() != script.weights(into="never stopped")


def test_an_edit_that_changes_no_bit_goes_on_and_any_other_needs_the_key(script):
    reference = script.weights(into="never stopped")
    script("stop=3", code=143)
    script.edit("        return loss\n", "        print(batch_idx)\n        return loss\n")
    assert "The resume is checked: the first 2 steps gave" in script("stop=7", code=143)
    shutil.copytree(script.folder / "out", script.folder / "copy")
    assert script.weights(into="copy") == reference

    script.edit("SMOOTHING = 0.0", "SMOOTHING = 0.1")
    message = script(code=2)
    assert "the loss of step 7" in message and "since the checkpoint, in __main__.SMOOTHING." in message
    assert "is marked as inexact" in script("accept_changes=True", "stop=10", code=143)
    script()
    assert [
        (each["step"], each["changed"], each["differs"], each["accepted"]) for each in script.resumes
    ] == [
        (3, ["__main__.Plain"], None, False),
        (7, ["__main__.SMOOTHING"], "the loss of step 7", True),
        (10, [], None, False),
    ]


@pytest.mark.slow
def test_after_a_kill_the_steps_behind_the_checkpoint_are_on_record(tmp_path):
    script = Script(tmp_path, "GlobalCounter")
    script("stop=9", "how='SIGKILL'", code=-9)
    message = script(code=2)
    assert "the loss of step 6" in message and "lost at the stop: __main__.STEPS_TAKEN" in message


@pytest.mark.slow
def test_without_a_record_only_edited_code_needs_the_key(script):
    reference = script.weights(into="never stopped")
    script("stop=3", code=143)
    record = script.folder / "out/run/check.json"
    record.write_text(record.read_text().replace('"loss": "', '"loss": "1', 1))  # damaged, and still JSON
    script.edit('"""Cross-entropy."""', '"""Another docstring."""  # and a comment')
    script.edit("min(1, STEPS_TAKEN / 20)", "'a class that takes no part'")
    shutil.copytree(script.folder / "out", script.folder / "copy")
    assert script.weights(into="copy") == reference
    script.edit("label_smoothing=SMOOTHING", "label_smoothing=0.1")
    assert "in __main__.criterion, __main__.SMOOTHING. No later step is on record" in script(code=2)
    script("accept_changes=True")
    assert why_inexact({"resumes": script.resumes}).startswith(
        "it went on at step 3 with changes in __main__.criterion"
    )


@pytest.mark.slow
def test_a_script_that_is_mended_before_it_has_saved_a_step_starts_anew(script):
    script("stop=4", "how='SIGKILL'", code=-9)
    script.edit("nn.Linear(8, 3)", "nn.Linear(8, 4)")
    assert script.weights() == script.weights(into="never stopped")


@pytest.mark.slow
def test_a_finished_script_with_other_settings_is_refused(script):
    weights = script.weights()
    assert "lr of optimiser 0, group 0: 0.1 -> 0.5" in script("lr=0.5", code=2)
    assert "model.body.3.p: 0.1 -> 0.3" in script("dropout=0.3", code=2)
    assert "torch's seed: 0 -> 1" in script("seed=1", code=2)
    assert "Trainer(gradient_clip_val)" in script("gradient_clip_val=0.1", code=2)
    assert script.weights() == weights


@pytest.mark.slow
def test_a_finished_script_may_gain_a_test_and_its_acceptance_is_recorded(script):
    weights = script.weights()
    script.edit(
        "    def validation_step(",
        "    def test_step(self, batch):\n        pass\n\n    def validation_step(",
    )
    assert script.weights() == weights
    script.edit("SMOOTHING = 0.0", "SMOOTHING = 0.1")
    assert script.weights("accept_changes=True") == script.weights() == weights
    assert [(each["changed"], each["accepted"]) for each in script.resumes] == [
        (["__main__.SMOOTHING"], True)
    ]


@pytest.mark.slow
def test_an_unfinished_script_keeps_its_own_rate_and_seed(script):
    script("stop=3", code=143)
    script("lr=0.5", "accept_changes=True", "stop=7", code=143)
    assert "0.1 -> 0.5" in script("lr=0.5", code=2)
    assert script.weights("seed=1") == script.weights(into="never stopped")
    assert [each["accepted"] for each in script.resumes] == [True, False]


@pytest.mark.slow
def test_a_refused_resume_leaves_the_files_of_a_model_checkpoint(tmp_path):
    script, best = Script(tmp_path, "Keeping"), tmp_path / "out/kept/best.ckpt"
    script("stop=12", "max_epochs=3", code=143)  # before the second validation
    before = best.read_bytes()
    script.edit("SMOOTHING = 0.0", "SMOOTHING = 1e-3")
    script("max_epochs=3", code=2)
    assert best.read_bytes() == before
    script("max_epochs=3", "accept_changes=True", "stop=14", code=143)
    assert torch.load(best)["global_step"] == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "reason"), [("Taught", "they read a file"), ("Banked", "write to model.bank")]
)
def test_steps_that_would_not_be_the_runs_are_not_recorded(model, reason, tmp_path):
    script = Script(tmp_path, model)
    assert reason in script("stop=12", "max_epochs=3", code=143)
    assert script.weights("max_epochs=3") == script.weights("max_epochs=3", into="never stopped")


@pytest.mark.slow
def test_a_difference_under_kernels_that_are_not_deterministic_only_warns(tmp_path):
    script = Script(tmp_path, "Clock")
    script("stop=3", "deterministic=False", code=143)
    assert "kernels that are not deterministic. The run goes on" in script("deterministic=False")
    assert [(each["differs"], each["accepted"]) for each in script.resumes] == [("the loss of step 3", False)]


def test_a_rich_progress_bar_does_not_draw_after_the_stop(tmp_path):
    """Its thread would fail, as the bar is no longer among the callbacks."""
    bar, is_drawing = RichProgressBar(), []

    class Watching(toy.Events):
        def on_train_batch_start(self, *_):
            is_drawing.append(bar.progress.live.is_started)

    trainer = samestep.Trainer(
        accelerator="cpu",
        max_steps=9,
        logger=False,
        callbacks=[bar, Watching("train after 3")],
        folder=tmp_path,
    )
    with pytest.raises(SystemExit):
        trainer.fit(BoringModel())
    assert is_drawing == [True] * 3 + [False] * 2


def test_the_steps_after_a_stop_leave_only_the_record(tmp_path):
    script = Script(tmp_path, "Writing")
    script("stop=5", code=143)  # they cross a validation and an epoch's end
    out = tmp_path / "out"
    assert sorted(path.name for path in out.glob("step-*")) == [f"step-{step}.txt" for step in range(1, 6)]
    assert [path.name for path in out.glob("kept/*")] == ["epoch=0-step=5.ckpt"]
    rows = (out / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    column = rows[0].split(",").index("step")
    assert "val" not in rows[0] and max(int(row.split(",")[column]) for row in rows[1:]) == 5
    assert [each["step"] for each in json.loads(script.files["check.json"])["batches"]] == [0, 1, 5, 6]


@pytest.mark.slow
def test_a_step_that_hangs_after_the_stop_is_broken_off(tmp_path):
    script = Script(tmp_path, "Hanging")
    output = script("stop=3", "stop_timeout=6", code=143, env={"HANG": "1"})
    assert "Stopped at step 3" in output and "has not stopped" not in output
    assert script.weights() == script.weights(into="never stopped")
    assert script.resumes[0]["checked"] == 1


# Runs.


LAB = """
import toy

class Net(toy.Net):
    def loss(self, batch):
        return super().loss(batch)["loss"] * 1

    def evaluate(self, batch):
        return {"loss": super().evaluate(batch)["loss"] + 0}
"""


class Lab:
    """A run of a user's own task, which a test may edit."""

    def __init__(self, folder):
        self.file, self.run = folder / "lab.py", Run(folder / "outputs/run")
        self.file.write_text(LAB)
        self.settings = ["dataset=toy", "model._target_=lab.Net", f"run.dir={self.run.dir}"]

    def __call__(self, *overrides, stop_at=None):
        training = replace(job(*self.settings, *overrides), probes=[toy.Events(stop_at)])
        return in_a_fresh_process(_start_within, self.file.parent, training)

    def stop(self, moment, *overrides):
        with pytest.raises(Stopped):
            self(*overrides, stop_at=moment)

    def edit(self, old, new):
        self.file.write_text(self.file.read_text().replace(old, new))

    @property
    def files(self):
        return {path: path.read_bytes() for path in self.run.dir.glob("checkpoints/**/*.*")}


def _start_within(folder, training):
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # Python would miss an edit of the same size in the same second
    return main.start(training)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.mark.slow
def test_a_loss_that_is_mended_at_a_stop_is_refused_and_then_recorded(lab, capsys):
    lab("trainer.max_epochs=1")  # so there is a best.ckpt, which the resume's validation would replace
    lab.stop("validating after 10", "trainer.max_epochs=3")
    before = lab.files
    lab.edit("* 1", "* 2")
    lab.edit("+ 0", "- 9")
    with pytest.raises(
        UserError, match=r"(?s)the loss of step 10.*in lab\.Net\..*resume\.accept_changes=true"
    ):
        lab("trainer.max_epochs=3", "resume.every_n_steps=1", "resume.keep_every_n_steps=1")
    lab.stop("validated after 10", "trainer.max_epochs=3")  # within the check
    assert lab.files == before

    result = lab("trainer.max_epochs=3", "resume.accept_changes=true")
    assert [(each["step"], each["changed"], each["accepted"]) for each in result["resumes"]] == [
        (5, ["max_epochs 1 -> 3"], False),
        (10, ["lab.Net"], True),
    ]
    assert (
        "This run is inexact: its resume at step 10 differed in the loss of step 10."
        in capsys.readouterr().out
    )
    listed = Python("-m", "samestep.runs.listing")
    assert listed.wait() == 0 and "finished, inexact" in listed.output


@pytest.mark.slow
def test_a_run_that_has_saved_no_step_starts_anew_with_edited_code(lab, tmp_path):
    lab.edit("* 1", "* undefined")
    with pytest.raises(NameError):
        lab()
    lab.edit("* undefined", "* 1")
    lab.edit(
        "class Net(toy.Net):",
        "class Net(toy.Net):\n    def initialize(self, data):\n        self.head.bias.data += 1\n",
    )
    assert lab()["weights_sha256"] == lab(f"run.dir={tmp_path / 'fresh'}")["weights_sha256"]


@pytest.mark.slow
def test_an_upgrade_is_no_edit(train, tmp_path, monkeypatch):
    settings = (
        "dataset=roads",
        "trainer.max_steps=4",
        "trainer.limit_val_batches=1",
        "trainer.limit_test_batches=1",
    )
    stopped = train(*settings, dir=tmp_path / "run", stop_at="train after 2")
    (stopped.dir / "checkpoints/check.json").unlink()
    checkpoint = stopped.checkpoint("last")
    own = checkpoint["samestep"]["code"]
    tasks = [name for name in own if name.startswith("samestep.tasks.traffic")]
    own |= dict.fromkeys(tasks, "edited")
    torch.save(checkpoint, stopped.path("last"))
    with pytest.raises(UserError, match=r"The code has changed since the checkpoint, in samestep\.tasks"):
        train(*settings, dir=stopped.dir)
    monkeypatch.setattr(code, "_checksum_of_the_core", lambda: "later")
    assert not why_inexact(train(*settings, dir=stopped.dir).result)


def test_other_hardware_excuses_a_difference(train, tmp_path, monkeypatch, caplog):
    train("dataset=toy", dir=tmp_path / "run", stop_at="train after 3")
    monkeypatch.setattr(torch, "tanh", lambda x: 2 * torch.sigmoid(2.001 * x) - 1)
    with pytest.raises(UserError, match="the loss of step 3"):
        train("dataset=toy", dir=tmp_path / "run")
    monkeypatch.setattr(machine, "processor_model", lambda: "another")
    result = train("dataset=toy", dir=tmp_path / "run").result
    assert "-> another. The run goes on" in caplog.text
    assert [(each["differs"], each["accepted"]) for each in result["resumes"]] == [
        ("the loss of step 3", False)
    ]


@pytest.mark.slow
def test_a_stop_within_the_check_leaves_the_rest_to_the_next_resume(train, uninterrupted, tmp_path):
    for step in (2, 3):
        train("dataset=toy", dir=tmp_path / "run", stop_at=f"train after {step}")
    run = train("dataset=toy", dir=tmp_path / "run")
    assert [(each["step"], each["checked"]) for each in run.result["resumes"]] == [(2, 1), (3, 1)]
    assert_identical(run, uninterrupted("dataset=toy"))


@pytest.mark.slow
def test_a_copy_of_a_checkpoint_is_checked_too(train, tmp_path):
    stopped = train("dataset=toy", dir=tmp_path / "run", stop_at="train after 3")
    copy = train("dataset=toy", f"resume.path={stopped.path('last')}", dir=tmp_path / "copy")
    assert [each["checked"] for each in copy.result["resumes"]] == [2]


@pytest.mark.slow
def test_shards_are_checked_on_any_devices(train, tmp_path):
    settings = (*TASK, "virtual_devices=2", "trainer.fsdp=true", "++optimizer.fused=false")
    train(*settings, "trainer.devices=2", dir=tmp_path / "run", stop_at="validating after 5")
    shutil.copytree(tmp_path / "run", tmp_path / "harmed")
    moved = train(*settings, "trainer.fsdp=false", dir=tmp_path / "run")
    assert [(each["checked"], each["differs"]) for each in moved.result["resumes"]] == [(2, None)]

    batches = record.read(folder := tmp_path / "harmed/checkpoints")
    name = next(iter(batches[-1].weights))
    batches[-1].weights[name] += 1
    record.write(folder, batches)
    with pytest.raises(UserError, match=rf"(?s)the update of step 6.*the new {name}\."):
        train(*settings, "trainer.devices=2", dir=tmp_path / "harmed")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGTERM", "crash"])
def test_the_record_reaches_another_machine_through_the_bucket(how, train, tmp_path, monkeypatch):
    url = Folder(tmp_path / "bucket").url + "/run"
    train("dataset=toy", dir=url, stop_at="train after 8", how=how)
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "another disk"))
    assert [each["checked"] for each in train("dataset=toy", dir=url).result["resumes"]] == [2]


def test_a_sweeps_table_marks_an_inexact_run(tmp_path, capsys):
    resume = {"step": 3, "changed": [], "differs": "the loss of step 3", "accepted": True}
    (tmp_path / ".jobs").mkdir()
    for number, resumes in enumerate([[], [resume]]):
        result = {"job": number, "status": "finished", "overrides": [], "metric": "loss", "resumes": resumes}
        (tmp_path / f".jobs/{number}.json").write_text(json.dumps(result))
    rows = summarize(tmp_path, tmp_path)
    assert [bool(row["inexact"]) for row in rows] == [False, True]
    assert capsys.readouterr().out.count("finished, inexact") == 1
