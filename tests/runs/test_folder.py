"""Which run a command means, and what each resume policy does with it."""

import pickle
import shutil
import sys

import pytest
import torch
import toy
import yaml
from harness import Run, assert_identical, evaluate, job

from samestep.errors import UserError
from samestep.runs import finding, listing


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_folder_holds_what_the_docs_say(train):
    run = train("dataset=toy", "run.report=true", "run.name='<b>a/b</b>'")
    assert run.dir.parent.name == "outputs" and run.dir.name.startswith("_b_a_b_b_-")
    assert {key: run.result[key] for key in ("status", "step", "epoch", "world_size")} == {
        "status": "finished",
        "step": 10,
        "epoch": 2,
        "world_size": 1,
    }
    assert set(run.result["metrics"]) == {"val/loss", "val/accuracy", "test/loss", "test/accuracy"}
    assert run.result["best"]["score"] == min(float(row["val/loss"]) for row in run.rows if "val/loss" in row)
    assert [float(row["train/loss"]) for row in run.rows] == [line["loss"] for line in run.trace]
    assert sorted(index for line in run.trace[:5] for index in line["samples"]["train"]) == list(range(22))
    assert yaml.safe_load((run.dir / "config.yaml").read_text())["optimizer"]["lr"] == 0.05
    assert (
        f"torch=={torch.__version__.partition('+')[0]}"
        in next(run.dir.glob("provenance/packages*")).read_text()
    )
    page = (run.dir / "report.html").read_text()
    assert "&lt;b&gt;a/b" in page and "<b>" not in page and "data:image/png" in page and "://" not in page


@pytest.mark.slow
def test_the_test_scores_are_the_best_checkpoints(train):
    run = train("dataset=toy", "best.mode=max", "trainer.max_epochs=6")
    assert run.result["best"]["step"] < run.result["step"]
    model, test = toy.Net(5).eval(), toy.read().test
    model.load_state_dict(run.checkpoint("best")["state_dict"])
    loss = torch.nn.functional.cross_entropy(model.head(model.body(test.images)), torch.tensor(test.labels))
    assert run.result["metrics"]["test/loss"] == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.slow
def test_the_same_command_finds_its_finished_run(train, notes, capsys):
    run = train("dataset=toy")
    before = contents(run.dir)
    notes("events"), capsys.readouterr()
    neutral = [
        "loader.num_workers=3",
        "logger=csv",
        "resume.every_n_steps=7",
        "dataset.root=elsewhere",
        "tags=[a]",
    ]
    assert train("dataset=toy", *neutral) == train("dataset=toy", "resume=must", "trainer.devices=2") == run
    assert not notes("events") and contents(run.dir) == before
    assert f"{run.result['metrics']['test/loss']:.4f}" in capsys.readouterr().out


def test_whatever_changes_the_result_is_another_run(train):
    changes = [
        "seed=0",
        "seed=1",
        "optimizer.lr=0.1",
        "dataset.seed=1",
        "sampler=weighted",
        "trainer.precision=64",
    ]
    results = [train("dataset=toy", change).result for change in changes]
    assert (
        len({each["folder"] for each in results})
        == len({each["weights_sha256"] for each in results})
        == len(changes)
    )


@pytest.mark.slow
def test_data_without_a_fingerprint_is_known_by_its_place(train, monkeypatch):
    read = toy.read
    monkeypatch.setattr(
        toy, "read", lambda **_: type(data := read())(data.train, data.val, data.test, data.facts)
    )
    assert train("dataset=toy", "dataset.root=a") != train("dataset=toy", "dataset.root=b")


def test_other_settings_or_data_are_refused_and_listed(train, tmp_path):
    run = train("dataset=toy", dir=tmp_path / "run")
    before = contents(run.dir)
    with pytest.raises(UserError) as refusal:
        train("dataset=toy", "optimizer.lr=0.1", "dataset.seed=4", "trainer.max_epochs=1", dir=run.dir)
    for difference in ("optimizer.lr: 0.05 -> 0.1", "data: toy 0 -> toy 4", "trainer.max_epochs: 2 -> 1"):
        assert difference in str(refusal.value)
    assert contents(run.dir) == before


def test_a_strangers_folder_is_not_overwritten(train, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml would be overwritten"):
        train("dataset=toy", dir=tmp_path)


@pytest.mark.slow
def test_never_starts_beside_the_old_run_and_auto_takes_the_newest(train, tmp_path):
    old = train("dataset=toy", dir=tmp_path / "run")
    before = contents(old.dir)
    train("dataset=toy", "resume=never", dir=old.dir, stop_at="train after 2")
    assert Run(tmp_path / "run~2").result["step"] == 2
    new = train("dataset=toy", dir=old.dir)
    assert new.dir.name == "run~2" and contents(old.dir) == before
    assert_identical(new, old)


def test_must_needs_something_to_continue(train, tmp_path, caplog, capsys):
    with pytest.raises(UserError, match="resume=must"):
        train("dataset=toy", "resume=must", dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    train("dataset=toy", dir=tmp_path / "run", stop_at="train after 7")
    capsys.readouterr()
    assert train("dataset=toy", "resume=must", dir=tmp_path / "run").result["status"] == "finished"
    assert "last.ckpt at step 7 (epoch 1, batch 2)" in caplog.text
    assert " 7/10 " in next(
        line for line in capsys.readouterr().err.splitlines() if line.startswith("train:")
    )


def test_epoch_saves_at_epoch_boundaries_only(train, tmp_path):
    run = train(
        "dataset=toy", "resume=epoch", "resume.every_n_steps=1", dir=tmp_path / "run", stop_at="train after 8"
    )
    assert (run.checkpoint("last")["global_step"], run.checkpoint("previous")["global_step"]) == (5, 0)


@pytest.mark.slow
def test_changed_code(train, tmp_path, monkeypatch, caplog):
    source = tmp_path / "code/my_model.py"
    source.parent.mkdir()
    source.write_text("from toy import Net\n")
    monkeypatch.syspath_prepend(source.parent)
    monkeypatch.delitem(sys.modules, "my_model", raising=False)
    settings = ("dataset=toy", "model._target_=my_model.Net")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 2")
    source.write_text("from toy import Net\nEDITS = 1\n")
    assert train(*settings, dir=run.dir) == train(*settings, dir=run.dir) == run
    assert [(each["checked"], each["changed"]) for each in run.result["resumes"]] == [(2, [])]
    source.write_text("from toy import Net\nEDITS = 2\n")
    assert train(*settings, dir=run.dir).dir.name == "run~2" and "Training anew" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["last", "previous", "best"])
def test_a_named_checkpoint_continues_with_its_history(name, train, tmp_path):
    old = train("dataset=toy", dir=tmp_path / "old", stop_at="train after 7")
    before, named = contents(old.dir), ("dataset=toy", f"resume.path={old.path(name)}")
    train(*named, dir=tmp_path / "new", stop_at="train after 9")
    assert_identical(train(*named, dir=tmp_path / "new"), train("dataset=toy"))
    assert contents(old.dir) == before and not (tmp_path / "new~2").exists()
    with pytest.raises(UserError, match="seed: 0 -> 1"):
        train(*named, "seed=1")


@pytest.mark.slow
def test_going_back_within_a_run_keeps_its_later_checkpoints(train, tmp_path):
    run = train("dataset=toy", dir=tmp_path / "run")
    assert train("dataset=toy", f"resume.path={run.path('previous')}", dir=run.dir).dir.name == "run~2"


@pytest.mark.slow
def test_a_checkpoint_that_has_left_its_folder_continues_too(train, tmp_path):
    old = train("dataset=toy", dir=tmp_path / "old", stop_at="train after 7")
    run = train("dataset=toy", f"resume.path={shutil.copy(old.path('last'), tmp_path)}")
    assert run.result["weights_sha256"] == train("dataset=toy", dir=old.dir).result["weights_sha256"]
    assert [row["step"] for row in run.rows] == list("6789")


@pytest.mark.slow
def test_init_from_takes_weights_only_and_yields_to_the_runs_own_checkpoint(train, tmp_path):
    teacher = train("dataset=toy", "seed=5")
    settings = ("dataset=toy", f"init_from={teacher.path('last')}")
    stopped = train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    first = stopped.checkpoint("previous")
    torch.testing.assert_close(first["state_dict"], teacher.weights, rtol=0, atol=0)
    assert first["global_step"] == 0 and not first["optimizer_states"][0]["state"]
    reference = train(*settings)
    shutil.rmtree(teacher.dir)
    assert_identical(train(*settings, dir=stopped.dir), reference)


@pytest.mark.slow
def test_runs_are_listed(train, tmp_path):
    finished = train("dataset=toy", dir=tmp_path / "all/a")
    train("dataset=toy", dir=tmp_path / "all/sweep/b", stop_at="train after 3")
    assert [[str(row[0]), *row[1:]] for row in listing.rows(tmp_path / "all")] == [
        ["a", "finished", "10/10", "val/loss", finished.result["best"]["score"]],
        ["sweep/b", "interrupted", "3/10", None, None],
    ]


def test_the_data_folder_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("SAMESTEP_DATA", "/somewhere")
    assert job("dataset=toy").cfg["paths"]["data"] == "/somewhere"


@pytest.mark.slow
def test_code_that_a_target_imports_counts_too(train, tmp_path, monkeypatch):
    (tmp_path / "my_nets").mkdir()
    (tmp_path / "my_hook.py").write_text("from toy import Events\n\ndef later():\n    import my_nets.body\n")
    monkeypatch.syspath_prepend(tmp_path)
    runs = []
    for text in ("a = 1", "a = 1", "a = 2"):
        (tmp_path / "my_nets/body.py").write_text(text)
        runs.append(train("dataset=toy", "+callbacks.mine._target_=my_hook.Events"))
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [
        ("trainer.limit_train_batches=1", "trainer.limit_train_batches=1.0"),
        ("seed=0", "+optimizer.foreach=null"),
    ],
)
def test_values_that_python_would_call_equal_are_not(pair, train, tmp_path):
    train("dataset=toy", pair[0], dir=tmp_path / "run")
    with pytest.raises(UserError, match="other settings"):
        train("dataset=toy", pair[1], dir=tmp_path / "run")


@pytest.mark.slow
def test_a_command_prefers_its_own_run_to_one_that_it_could_extend(train, tmp_path):
    own = train("dataset=toy", "trainer.max_epochs=3", dir=tmp_path / "run", stop_at="train after 2")
    train("dataset=toy", "trainer.max_epochs=1", "resume=never", dir=own.dir)
    assert train("dataset=toy", "trainer.max_epochs=3", dir=own.dir) == own


@pytest.mark.slow
def test_a_command_whose_run_was_extended_trains_beside_it(train):
    run = train("dataset=toy")
    train("dataset=toy", "trainer.max_epochs=3", dir=run.dir)
    assert train("dataset=toy").result["step"] == 10 and run.result["step"] == 15


@pytest.mark.slow
def test_a_named_checkpoint_does_not_inherit_a_later_best(train, monkeypatch):
    monkeypatch.setattr(toy.Net, "score", lambda self, *_: {"loss": float(self.global_step)})
    old = train("dataset=toy", "trainer.max_epochs=3", "best.mode=max")
    monkeypatch.setattr(toy.Net, "score", lambda *_: {"loss": -1.0})
    new = train("dataset=toy", "trainer.max_epochs=3", "best.mode=max", f"resume.path={old.path('previous')}")
    assert (old.result["best"]["score"], new.result["best"]["score"]) == (15, -1)


@pytest.mark.slow
def test_a_finished_checkpoint_gives_a_whole_result(train, tmp_path):
    old = train("dataset=toy")
    assert_identical(train("dataset=toy", f"resume.path={old.path('last')}", dir=tmp_path / "new"), old)


@pytest.mark.slow
def test_a_finished_run_outlives_its_init_from_file_but_not_a_change_of_it(train, tmp_path):
    weights = train("dataset=toy").weights
    torch.save(weights, tmp_path / "old.pth")
    settings = ("dataset=toy", f"init_from={tmp_path}/old.pth")
    run = train(*settings)
    (tmp_path / "old.pth").unlink()
    assert train(*settings) == run
    torch.save({name: -value for name, value in weights.items()}, tmp_path / "old.pth")
    assert train(*settings) != run


@pytest.mark.slow
def test_weights_from_before_the_zip_format_load_where_torch_can_do_that_safely(train, tmp_path):
    weights, path = train("dataset=toy").weights, tmp_path / "old.pth"
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(UserError, match=r"old\.pth is not in the zip format.*save its tensors"):
            train("dataset=toy", f"init_from={path}")
    else:
        started = train("dataset=toy", f"init_from={path}", dir=tmp_path / "run", stop_at="train after 1")
        torch.testing.assert_close(started.checkpoint("previous")["state_dict"], weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["probe", "learning_rate", "model_summary", "throughput"])
def test_a_users_callback_counts_whatever_its_name(name, train):
    plain, noisy = train("dataset=toy"), train("dataset=toy", f"+callbacks.{name}._target_=toy.Noise")
    assert plain != noisy and plain.result["weights_sha256"] != noisy.result["weights_sha256"]
    assert train("dataset=toy", "callbacks=[learning_rate,model_summary,throughput]") == plain


@pytest.mark.slow
def test_a_batch_size_per_device_is_found_though_the_result_has_no_count(train):
    settings = ("dataset=toy", "loader.per_device=true", "loader.batch_size=2")
    train(*settings, "trainer.devices=2", dir="", stop_at="train after 2")
    (path,) = job("dataset=toy").settings.paths.outputs.glob("*/result.json")
    path.write_text(path.read_text().replace('"virtual_devices": 2,', ""))  # as in format 1
    assert train(*settings).dir == path.parent


@pytest.mark.parametrize("moment", ["mention_unfinished", "unused"])
def test_two_commands_that_start_together_make_one_run(moment, train, tmp_path, monkeypatch):
    """The other one trains after this one has found no run, and before or after it has chosen its folder."""
    original = getattr(finding, moment)

    def overtaken(*arguments):
        result = original(*arguments)
        monkeypatch.setattr(finding, moment, original)
        train("dataset=toy", dir=tmp_path / "run")
        return result

    monkeypatch.setattr(finding, moment, overtaken)
    run = train("dataset=toy", dir=tmp_path / "run")
    assert [path.name for path in tmp_path.glob("run*")] == ["run"]
    assert (run.dir / "provenance/commands.txt").read_text().count(" UTC, ") == 1


@pytest.mark.slow
def test_a_run_that_ends_before_its_first_validation_is_validated(train):
    run = train("dataset=toy", "trainer.max_steps=2")
    scores = evaluate(f"checkpoint={run.dir}", "split=val")["metrics"]
    assert "val/loss" in scores and scores.items() <= run.result["metrics"].items()
    assert "val/loss" not in train("dataset=toy", "trainer.max_steps=2", "best.split=null").result["metrics"]
