"""A job finds its run wherever it was made, and --dry-run says what it would find."""

import re
import shutil
import sys
from dataclasses import replace

import pytest
import toy
from harness import Command, Run, assert_identical, execute, job

from samestep.commands.sweep import run_job
from samestep.errors import Stopped
from samestep.runs.entries import entries_in, gaps_in
from samestep.runs.sweep_files import begin, write_summary
from samestep.system import leases
from samestep.system.urls import local_path

MINE = """
import toy

class Net(toy.Net):
    def evaluate(self, batch):
        return super().evaluate(batch)
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_net.py").write_text(MINE)
    yield tmp_path / "my_net.py"
    sys.modules.pop("my_net", None)


def in_a_sweep(name, *overrides, stop_at=None, **about):
    """One of its jobs, in this process."""
    alone = job("dataset=toy", *overrides)
    folder = alone.settings.paths.outputs / name
    own = replace(alone, sweep_folder=folder, probes=[toy.Events(stop_at, "SIGTERM")], **about)
    return Run(local_path(own.work(own)["folder"]))


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["{}", "file://{}"])
def test_alone_in_this_sweep_or_in_another(outputs, train, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_OUTPUTS", outputs.format(tmp_path / "runs"))
    alone, swept = train("dataset=toy"), in_a_sweep("sweep-0123456789", "seed=1", number=3)
    shutil.rmtree(tmp_path / "disk", ignore_errors=True)  # as on another machine
    assert alone != swept and in_a_sweep("other") == alone
    assert in_a_sweep("other", "seed=1") == swept
    assert in_a_sweep("sweep-0123456789", "seed=1", number=4) == swept
    assert train("dataset=toy", "seed=1") == swept


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["{}", "file://{}"])
def test_a_sweeps_records_name_its_runs_and_their_variants(outputs, train, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_OUTPUTS", url := outputs.format(tmp_path / "runs"))
    alone, sweep = train("dataset=toy"), local_path(url) / "sweep"
    sweep.mkdir()
    begin(sweep)
    for number, more in enumerate(
        (["variant=full"], ["variant=other", "seed=1"], ["variant=twin", "seed=1"])
    ):
        own = replace(job("dataset=toy", *more), sweep_folder=sweep, number=number)
        run_job(own, own.work, remote=False)
    write_summary(sweep)
    shutil.rmtree(tmp_path / "disk", ignore_errors=True)  # as on another machine
    for folder in (sweep, sweep.parent):
        full, other = sorted(entries_in(folder), key=lambda entry: entry.settings["seed"])
        assert (full.result["variant"], full.folder) == ("full", alone.dir)
        assert [other.result["variant"], *other.other_variants] == ["other", "twin"]
    assert gaps_in(sweep) == ["In sweep, it has not reached its end, and may have further jobs"]
    write_summary(sweep, is_complete=True)
    assert not gaps_in(sweep)


@pytest.mark.slow
def test_an_unfinished_run_is_continued_where_it_is(train, tmp_path):
    begun = train("dataset=toy", dir=tmp_path / "outputs/paper/first/try", stop_at="train after 3")
    assert in_a_sweep("later") == begun and begun.result["resumes"]
    assert_identical(begun, train("dataset=toy", dir=tmp_path / "reference"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "about"),
    [
        (["resume=never"], {}),
        (["run.name=again"], {}),
        (["trainer.use_distributed_sampler=false"], {}),
        (["loader.num_workers=1"], {"swept": ["loader.num_workers"]}),
        (["trainer=cpu"], {"swept": ["trainer"]}),
        (["loader.on_bad_sample=replace"], {}),
        ([], {"tests_on_its_fold": True}),
        ([], {"most_devices": 2}),
    ],
)
def test_a_job_that_is_there_to_differ_has_its_own_run(overrides, about, train):
    alone = train("dataset=toy", "trainer.max_steps=1")
    assert in_a_sweep("first", "trainer.max_steps=1", "tags=[a]", swept=["seed", "model"]) == alone
    if about.get("most_devices"):  # and the other way round
        assert in_a_sweep("more", "seed=1", **about) != train("dataset=toy", "seed=1")
    own = in_a_sweep("second", "trainer.max_steps=1", *overrides, **about)
    assert own != alone
    if "resume=never" not in overrides:
        assert in_a_sweep("third", "trainer.max_steps=1", *overrides, **about) == own


@pytest.mark.slow
def test_not_a_pruned_trial_nor_a_run_that_was_made_longer_or_replaced(train, tmp_path):
    trial = in_a_sweep("search", "trainer.max_epochs=1")
    about = trial.dir / "run.json"
    about.write_text(about.read_text().replace('"prunes": false', '"prunes": true'))
    train("dataset=toy", "trainer.max_epochs=1", dir=tmp_path / "outputs/longer")
    train("dataset=toy", "trainer.max_epochs=2", dir=tmp_path / "outputs/longer")
    train("dataset=toy", "trainer.max_epochs=1", dir=tmp_path / "outputs/replaced")
    train("dataset=toy", "trainer.max_epochs=3", "resume=never", dir=tmp_path / "outputs/replaced")
    for epochs in (1, 2):
        assert train("dataset=toy", f"trainer.max_epochs={epochs}").dir.name.startswith("toy-toy-")


@pytest.mark.slow
def test_a_job_whose_number_another_had_does_not_get_its_run():
    settings = ("trainer.max_steps=1", "virtual_devices=2")
    base, key = in_a_sweep("sweep", *settings), "trainer.use_distributed_sampler"
    other = in_a_sweep("sweep", *settings, f"{key}=false", swept=[key])
    assert base != other == in_a_sweep("sweep", *settings, f"{key}=false", swept=[key])
    assert in_a_sweep("sweep", *settings, number=1) == base


def test_a_copy_comes_after_its_run(train, tmp_path):
    run = in_a_sweep("sweep", "trainer.max_steps=1")
    shutil.copytree(run.dir.parent, tmp_path / "outputs/backup", copy_function=shutil.copy)
    assert train("dataset=toy", "trainer.max_steps=1") == run


@pytest.mark.slow
def test_what_another_command_began_with_other_code_is_left_alone(train, mine, tmp_path):
    settings = ("dataset=toy", "model._target_=my_net.Net")
    begun = train(*settings, dir=tmp_path / "outputs/old", stop_at="train after 3")
    mine.write_text(f"{MINE}\nA = 1")
    assert train(*settings) != begun and begun.result["status"] == "interrupted"


@pytest.mark.slow
def test_and_so_is_a_fork_of_a_checkpoint_that_has_changed(train, tmp_path):
    parent = train("dataset=toy", dir=tmp_path / "parent", stop_at="train after 1")
    settings = ("dataset=toy", f"resume.fork={parent.path('last')}", "optimizer.lr=0.01")
    begun = train(*settings, dir=tmp_path / "outputs/old", stop_at="train after 3")
    train("dataset=toy", dir=parent.dir, stop_at="train after 5")
    assert (fork := train(*settings)) != begun
    assert in_a_sweep("sweep", *settings[1:]) == fork


@pytest.mark.slow
def test_a_batch_size_per_device_is_continued_on_another_number(train, tmp_path):
    settings = ("dataset=toy", "loader.per_device=true")
    with pytest.raises(Stopped):
        execute(
            replace(
                job(*settings, "trainer.devices=2"),
                sweep_folder=tmp_path / "outputs/sweep",
                probes=[toy.Events("train after 1", "SIGTERM")],
            )
        )
    run = train(*settings)
    assert run.dir.parent.name == "sweep" and run.result["virtual_devices"] == 2


@pytest.mark.slow
def test_edits(train, mine, caplog, tmp_path):
    settings = ("dataset=toy", "model._target_=my_net.Net", "trainer.max_steps=1")
    first = train(*settings)
    mine.write_text(f"# A comment\n{MINE}")
    assert train(*settings) == first

    mine.write_text(f"{MINE}\nA = 1")
    second = in_a_sweep("sweep", *settings[1:], "resume.accept_edits=[my]")
    assert (
        second != first and "source code (my_net)" in caplog.text and "accept_edits=[my_net]" in caplog.text
    )
    assert train(*settings) == second  # and not anew beside the first

    mine.write_text(f"{MINE}\nA = 2")
    assert train(*settings, "resume.accept_edits=[my_net]") == first
    assert first.result["accepted_edits"][0]["edited"] == ["my_net"]
    assert train(*settings) == first
    assert [entry.is_out_of_date for entry in entries_in(first.dir)] == [False]


@pytest.mark.slow
def test_a_dry_run_says_how_each_job_stands_and_changes_nothing(train, mine, tmp_path):
    settings, outputs = ("dataset=toy", "model._target_=my_net.Net"), tmp_path / "outputs"
    train(*settings, "seed=0")
    mine.write_text(f"{MINE}\nA = 1")
    done = train(*settings, "seed=1")
    train(*settings, "seed=2", dir=outputs / "stopped", stop_at="train after 3")
    train(*settings, "seed=3", dir=outputs / "live", stop_at="train after 3")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in outputs.rglob("*")}

    with leases.holding(outputs / "live"):
        before = files()
        elsewhere = ("trainer.accelerator=gpu", "trainer.devices=8", "hydra/launcher=local")
        command = Command("--multirun", "--dry-run", *settings, *elsewhere, "seed=0,1,2,3,4,-1")
        assert command.wait() == 2, command.output
        assert Command("--dry-run", *settings, "seed=5", "resume=must").wait() == 2
        alone = Command("--dry-run", *settings, "seed=5")
        assert alone.wait() == 0 and "1 missing" in alone.output and files() == before
    said = dict(re.findall(r"(?m)^ +\d +(-?\d) +(.*)", command.output))
    statuses = ["out of date", "done", "interrupted", "running", "missing", "refused"]
    assert [line.split("  ")[0] for line in said.values()] == statuses, command.output
    assert "source code (my_net)" in said["0"] and str(done.dir) in said["1"] and "seed=-1" in said["-1"]
