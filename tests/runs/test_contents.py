"""A score belongs to the data and the inputs that are there now."""

import os
import shutil

import pytest
from harness import assert_identical, evaluate, export
from toy import readers
from toy.readers import TASK, write_table

import samestep
from samestep.errors import UserError
from samestep.streams import digests, files

OPAQUE = "dataset._target_=toy.readers.opaque"


def numbers(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "train.jsonl").write_text("".join(f'{{"text": "{text(number)}"}}\n' for number in range(20)))
    return "dataset=stream", f"dataset.path={folder}/train.jsonl", "trainer.max_epochs=2"


@pytest.mark.slow
def test_streams_of_one_name_and_size_are_told_apart_and_found_again(train, tmp_path):
    a, b = numbers(tmp_path / "a", lambda n: 10 + n), numbers(tmp_path / "b", lambda n: 99 - n)
    train(*a, dir="", stop_at="train after 1")
    (stopped,) = (tmp_path / "outputs").iterdir()
    second, first = train(*b), train(*a)
    assert first.dir == stopped != second.dir and "~" not in second.dir.name
    for run, settings in ((first, a), (second, b)):
        assert_identical(run, train(*settings, dir=tmp_path / f"alone-{run.dir.name}"))
    shutil.move(tmp_path / "b", tmp_path / "c")
    assert train(*b, f"dataset.path={tmp_path}/c/train.jsonl").dir == second.dir


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reader", "is_named", "flipped"),
    [((), True, [7]), ((), False, [7]), ((OPAQUE,), True, [7]), ((OPAQUE,), False, range(40))],
    ids=["columns and files", "columns", "files", "loaded samples"],
)
def test_other_labels_give_other_scores(reader, is_named, flipped, train, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(readers.ELSEWHERE, "root", root := write_table(tmp_path / "data"))
    settings = (*TASK, *reader, *([f"dataset.root={root}"] if is_named else []))
    first = train(*settings)
    assert train(*settings).dir == first.dir
    write_table(root, flipped=flipped)
    second = train(*settings)
    assert second.dir.name == f"{first.dir.name}~2" and "its input files" in caplog.text
    assert_identical(second, train(*settings, dir=tmp_path / "fresh"))


@pytest.mark.slow
def test_the_same_data_elsewhere_is_the_same_run_and_nearly_the_same_is_not(train, tmp_path):
    train(*TASK, f"dataset.root={write_table(tmp_path / 'a')}", dir="", stop_at="train after 3")
    (stopped,) = (tmp_path / "outputs").iterdir()
    noisy = train(*TASK, f"dataset.root={write_table(tmp_path / 'noisy', flipped=[7])}")
    moved = train(*TASK, f"dataset.root={shutil.move(tmp_path / 'a', tmp_path / 'b')}")
    assert noisy.dir != moved.dir == stopped
    assert_identical(moved, train(*TASK, f"dataset.root={tmp_path}/b", dir=tmp_path / "whole"))
    assert train(*TASK, f"dataset.root={shutil.copytree(tmp_path / 'b', tmp_path / 'c')}").dir == stopped


@pytest.mark.slow
def test_a_generator_of_the_data_sets_own_is_no_change(train, tmp_path, caplog):
    settings = (*TASK, OPAQUE, "+dataset.unseeded=true", f"dataset.root={write_table(tmp_path / 'data')}")
    assert train(*settings).dir == train(*settings).dir and "changed" not in caplog.text


@pytest.mark.slow
def test_an_unfinished_run_goes_on_with_other_data_only_when_told_to(train, tmp_path):
    settings, folder = (*TASK, f"dataset.root={write_table(tmp_path / 'data')}"), tmp_path / "run"
    stopped = train(*settings, dir=folder, stop_at="train after 3")
    write_table(tmp_path / "data", flipped=[7])
    for more in ((), (f"resume.path={stopped.path('last')}",), (f"resume.fork={stopped.path('last')}",)):
        with pytest.raises(UserError, match=r"other input files .* dataset\.root.*accept_changes=true"):
            train(*settings, *more, dir=tmp_path / "other" if more else folder)
    assert stopped.result["status"] == "interrupted"
    (accepted,) = train(*settings, "resume.accept_changes=true", dir=folder).result["accepted_changes"]
    assert accepted["step"] == 3 and "dataset.root" in accepted["changed"]


@pytest.mark.slow
def test_a_run_that_a_setting_names_is_an_input(train, tmp_path):
    parent = train("dataset=toy", dir=tmp_path / "moco", stop_at="train after 3")
    (logs := tmp_path / "logs").mkdir()
    (logs / "log").write_text("one line")
    probe = (*TASK, f"dataset.root={write_table(tmp_path / 'data')}", f"+model.pretrained={parent.dir}")
    probe += (f"+model.log_dir={logs}",)
    finished = train(*probe)
    train(*probe, dir=tmp_path / "stopped", stop_at="train after 3")
    (logs / "log").write_text("two lines")
    assert train(*probe).dir == finished.dir
    train("dataset=toy", dir=parent.dir)
    assert train(*probe).dir.name == f"{finished.dir.name}~2"
    with pytest.raises(UserError, match=r"other input files .*: model\.pretrained\."):
        train(*probe, dir=tmp_path / "stopped")


@pytest.mark.slow
def test_the_data_folder_itself_is_read_under_either_name(train, tmp_path):
    settings = (*TASK, OPAQUE, "dataset.root=${paths.data}")
    clean = train(*settings, f"paths.data={write_table(tmp_path / 'clean')}")
    assert train(*settings, f"paths.data={write_table(tmp_path / 'noisy', flipped=[7])}").dir != clean.dir
    assert train(*settings, f"dataset.root={tmp_path}/clean").dir == clean.dir


@pytest.mark.slow
def test_files_that_are_no_input_do_not_stop_a_resume(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = (*TASK, f"dataset.root={write_table(tmp_path / 'data')}")
    write_table(tmp_path / "val")  # which is also the value of best.split
    train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    write_table(tmp_path / "val", rows=41)
    write_table(tmp_path / "data/features")  # as a data set keeps what it has computed
    assert_identical(train(*settings, dir=tmp_path / "run"), train(*settings, dir=tmp_path / "whole"))


@pytest.mark.slow
def test_a_failure_in_the_code_does_not_let_other_data_in(train, tmp_path, monkeypatch):
    settings = (*TASK, f"dataset.root={write_table(tmp_path / 'data')}")
    train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(readers.Linear, "loss", lambda *_: 1 / 0)
        train(*settings, dir=tmp_path / "run")
    write_table(tmp_path / "data", flipped=[7])
    with pytest.raises(UserError, match="other input files"):
        train(*settings, dir=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("command", [evaluate, export])
def test_a_model_is_not_built_again_from_another_file(command, train, tmp_path):
    (words := tmp_path / "words.txt").write_text("cat dog")
    run = train(*TASK, f"dataset.root={write_table(tmp_path / 'data')}", f"+model.filename={words}")
    asked = (f"checkpoint={run.dir}", "model._target_=toy.readers.Linear", TASK[1])
    first = command(*asked)
    words.write_text("dog cat")
    with pytest.raises(UserError, match=f"model.filename names has changed.*with model.filename={words}"):
        command(*asked)
    again = command(*asked, f"model.filename={words}")
    if command is evaluate:  # whose scores are then not the run's own
        assert not set(again.pop("in_tables_as")) & set(first.pop("in_tables_as"))
    assert again == first


@pytest.mark.slow
def test_an_evaluation_refuses_training_samples(train, tmp_path):
    root = write_table(tmp_path / "data")
    run = train(*TASK, f"dataset.root={root}")
    trusted = (f"checkpoint={run.dir}", "model._target_=toy.readers.Linear")
    trusted += ("dataset._target_=toy.readers.table",)
    write_table(root, flipped=range(40))  # mended labels are scored again
    assert evaluate(*trusted)["metrics"]["test/accuracy"] == 100 - run.result["metrics"]["test/accuracy"]
    write_table(root, rows=41)
    with pytest.raises(
        UserError, match=r"test holds samples that the checkpoint was trained on.*allow_overlap"
    ):
        evaluate(*trusted)
    assert "trained on" in evaluate(*trusted, "allow_overlap=true")["notes"]["warning"]


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["{}", "file://{}"])
def test_a_runs_folder_stands_for_the_run_that_was_trained_anew(outputs, train, tmp_path, monkeypatch):
    place = outputs.format(tmp_path / "runs/mine")
    old = train("dataset=toy", f"run.dir={place}")
    weights = old.checkpoint("best")["state_dict"]["head.bias"]
    monkeypatch.setattr("samestep.runs.identity.source_digests", lambda *_, **__: {"fix": "1"})
    monkeypatch.setattr("toy.Net.initialize", lambda model, _: model.head.bias.data.add_(1), raising=False)
    new = train("dataset=toy", f"run.dir={place}").checkpoint("best")["state_dict"]["head.bias"]
    assert samestep.load(export(f"checkpoint={place}")).head.bias.equal(new) and not new.equal(weights)
    assert samestep.load(f"{place}/checkpoints/best.ckpt").head.bias.equal(weights)


def test_large_files_are_read_in_part_and_only_once(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.bin" for number in range(4)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(2**38)  # a terabyte in all, of holes
    monkeypatch.setattr(digests, "MOST_BYTES", 2**20)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))

    def digest():
        return digests.of_files("data", files.on_disk(list(map(str, paths))), tmp_path / "cache")

    first = digest()
    assert digest() == first and sum(sizes) == 2**20
    with paths[2].open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    assert digest() != first
