"""samestep deletes or replaces only what it has written."""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import Command, Run, evaluate, execute, export, job, replay, train
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import samestep
from samestep.errors import UserError
from samestep.runs import listing

KEEPING = (
    "dataset=toy",
    "best.keep=2",
    "resume.keep_every_n_steps=5",
    "run.report=true",
    "trainer.max_epochs=3",
)
STUDY = ("dataset=roads", "dataset.sensors=2", "dataset.days=1", "model=last_value", "federation=fedavg")


def sweep(place, _):
    command = Command(
        "--multirun", "dataset=toy", "trainer.max_steps=1", "seed=0,1", f"hydra.sweep.dir={place}"
    )
    assert command.wait() in (0, 2), command.output


def listed(place, run):
    line = ["samestep-runs", str(run.dir), "--csv", f"{place}/runs.csv", "--html", f"{place}/runs.html"]
    with patch.object(sys, "argv", line), patch("samestep.system.terminal.forgive"), suppress(SystemExit):
        listing.main()


def study(place, _):
    pytest.importorskip("samestep.federated"), pytest.importorskip("samestep.tasks.traffic")
    execute(job(*STUDY, "federation.clients=2", "federation.rounds=1", f"run.dir={place}"))


COMMANDS = {
    "train": lambda place, _: train(*KEEPING, f"run.dir={place}"),
    "eval": lambda place, run: evaluate(f"checkpoint={run.dir}", f"run.dir={place}", "run.report=true"),
    "export": lambda place, run: export(f"checkpoint={run.dir}", f"output={place}"),
    "replay": lambda place, run: replay(f"checkpoint={run.dir}", "step=1", f"output={place}"),
    "list": listed,
    "study": study,
    "sweep": sweep,
}
CASES = [
    (name, form) for name in COMMANDS for form in ("{}", "file://{}") if (name, form) != ("list", "file://{}")
]


def files_in(folder):
    """Those that a person would see, and not a sweep's jobs or a bucket's store."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in found if not path.parts[0].startswith((".", "store", "0-", "1-")))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        case if case[0] in ("export", "replay") else pytest.param(*case, marks=pytest.mark.slow)
        for case in CASES
    ],
)
def test_foreign_files_of_our_names_stay_as_they_are(name, form, uninterrupted, tmp_path):
    command, run = COMMANDS[name], uninterrupted("dataset=toy")
    command(form.format(tmp_path / "ours"), run)
    names = files_in(tmp_path / "ours")
    assert len(names) >= 2

    def check(chosen):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for each in chosen:
            (folder / each).parent.mkdir(parents=True, exist_ok=True)
            (folder / each).write_text(f"my own {each}")
        with suppress(UserError):
            command(form.format(folder), run)
        assert [(folder / each).read_text() for each in chosen] == [f"my own {each}" for each in chosen]

    check = given(st.sets(st.sampled_from([*names, "README.md", ".git/HEAD"]), min_size=2))(check)
    for each in names:
        check = example({each})(check)
    settings(max_examples=3, suppress_health_check=list(HealthCheck))(check)()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{}", "file://{}"])
def test_an_export_replaces_its_own_files_and_no_other_runs(form, train, tmp_path):
    pytest.importorskip("transformers")
    run, folder = train("dataset=bert"), tmp_path / "model"
    output = f"output={form.format(folder)}"
    export(f"checkpoint={run.dir}", output)
    for name in ("README.md", ".git/HEAD"):
        (folder / "huggingface" / name).parent.mkdir(exist_ok=True)
        (folder / "huggingface" / name).write_text("mine")
    export(f"checkpoint={run.path('previous')}", output)
    assert [(folder / "huggingface" / name).read_text() for name in ("README.md", ".git/HEAD")] == [
        "mine"
    ] * 2
    weights = (folder / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="holds the export of another run"):
        export(f"checkpoint={train('dataset=bert', 'seed=1').dir}", output)
    (folder / "huggingface/config.json").write_text("edited")
    with pytest.raises(UserError, match=r"config\.json exists, and is not an unchanged output"):
        export(f"checkpoint={run.path('last')}", output)
    assert (folder / "model.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_what_is_put_into_a_stopped_runs_folder_is_kept(train, tmp_path):
    run = train(*KEEPING, dir=tmp_path / "run", stop_at="train after 7")
    shutil.copy(run.path("best"), run.path("best-20261231"))
    names = ("report.html", "checkpoints/step-000010.ckpt", "checkpoints/.download.partial")
    for name in names:
        (run.dir / name).write_text(f"my own {name}")
    train(*KEEPING, dir=run.dir)
    assert run.path("best-20261231").exists() and run.checkpoint("step-000010")["global_step"] == 10
    assert {f"my own {name}".encode() for name in names} <= {
        path.read_bytes() for path in run.dir.rglob("*.*") if path.is_file()
    }


@pytest.mark.slow
def test_a_copy_of_an_index_keeps_its_shards_and_a_macs_file_stops_no_cleaning(train, tmp_path):
    settings = ("dataset=toy", "model._target_=toy.large.Deep", "trainer=fsdp", "trainer.devices=2")
    settings += ("resume.every_n_steps=1", "best.split=null")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    copy = shutil.copy(run.path("last"), run.dir / "checkpoints/last.ckpt.bak")
    for name in ("._last.ckpt", "notes.ckpt"):
        (run.dir / "checkpoints" / name).write_bytes(b"\0\5\26\7")
    train(*settings, dir=run.dir)
    assert samestep.resume.store.read(copy)["global_step"] == 3
    assert (
        len(list(Run(run.dir).dir.glob("checkpoints/shards-*"))) == 4
    )  # with those of last, previous and best


@pytest.mark.slow
def test_a_pattern_finds_no_file_of_a_run(train, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text('{"text": "1"}\n')
    (tmp_path / "data/notes.txt").write_text("1\n")
    train("dataset=toy", dir=tmp_path / "data/outputs/run")
    for ending in ("jsonl", "txt"):
        assert len(samestep.Stream(f"{tmp_path}/data/**/*.{ending}").paths) == 1
