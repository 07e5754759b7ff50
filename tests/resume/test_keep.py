"""`resume.keep_every_n_steps` and `best.keep`."""

import pytest
import torch
from harness import assert_identical

from samestep.errors import UserError
from samestep.resume import store

KEEPING = ("dataset=toy", "trainer.max_epochs=3", "trainer.val_check_interval=2", "optimizer.lr=0.3")
KEEPING += ("resume.keep_every_n_steps=5", "best.keep=3")


def kept(run, kind):
    return {int(path.stem[5:]): path for path in sorted(run.dir.glob(f"checkpoints/{kind}-*.ckpt"))}


def hashes(run):
    files = [*kept(run, "step").values(), *kept(run, "best").values()]
    return {path.name: store.weights_sha256(store.read(path)["state_dict"]) for path in files}


@pytest.mark.slow
def test_a_kept_checkpoint_is_that_of_a_run_which_ends_there(train):
    run = train("dataset=toy", "resume.keep_every_n_steps=3")
    assert [path.name for path in kept(run, "step").values()] == [f"step-00000{n}.ckpt" for n in (3, 6, 9)]
    for step, path in kept(run, "step").items():
        short = train("dataset=toy", f"trainer.max_steps={step}")
        torch.testing.assert_close(store.read(path)["state_dict"], short.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("metric", "mode"), [("loss", "min"), ("accuracy", "max")])
def test_the_best_are_those_of_metrics_csv(metric, mode, train):
    run = train(*KEEPING, f"best.metric={metric}", f"best.mode={mode}")
    scores = {int(row["step"]) + 1: float(row[f"val/{metric}"]) for row in run.rows if f"val/{metric}" in row}
    expected = sorted(scores, key=scores.get, reverse=mode == "max")[:3]
    assert len(scores) > 3 and set(kept(run, "best")) == set(expected)
    assert run.result["kept_best"] == [{"step": step, "score": scores[step]} for step in expected]
    assert kept(run, "best")[expected[0]].read_bytes() == run.path("best").read_bytes()


@pytest.mark.slow
def test_each_continues_to_the_same_end(train, tmp_path):
    run = train(*KEEPING)
    assert list(kept(run, "step")) == [5, 10, 15]
    for path in [*kept(run, "step").values(), *kept(run, "best").values()]:
        again = train(*KEEPING, f"resume.path={path}", dir=tmp_path / path.stem)
        assert again.result["weights_sha256"] == run.result["weights_sha256"] and again.rows == run.rows


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["auto", "epoch"])
def test_stops_change_nothing_that_is_kept(policy, train, tmp_path):
    reference = train(*KEEPING)
    for moment in (
        "train after 5",
        "validating after 7",
        "validated after 9",
        "train after 10",
        "train after 15",
    ):
        train(*KEEPING, f"resume={policy}", dir=tmp_path / "run", stop_at=moment)
    run = train(*KEEPING, dir=tmp_path / "run")
    assert_identical(run, reference)
    assert hashes(run) == hashes(reference) and len(hashes(run)) == 6


@pytest.mark.slow
def test_keeping_is_no_part_of_the_identity_and_spares_other_files(train, tmp_path):
    run = train(*KEEPING[:4], dir=tmp_path / "run", stop_at="train after 2")
    (mine := run.path("best-of-all")).write_text("mine")
    assert_identical(train(*KEEPING, dir=run.dir), train(*KEEPING[:4]))
    assert mine.read_text() == "mine"


@pytest.mark.slow
def test_a_new_machine_leaves_them_in_the_bucket(train, tmp_path, monkeypatch):
    url = f"file://{tmp_path}/bucket/run"
    train(*KEEPING, dir=url, stop_at="train after 7")
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "second disk"))
    run = train(*KEEPING, dir=url)
    assert list(kept(run, "step")) == [10, 15]
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "third disk"))
    fork = train(*KEEPING, f"resume.fork={url}/checkpoints/step-000005.ckpt")
    assert fork.result["weights_sha256"] == run.result["weights_sha256"] and fork.rows == run.rows


@pytest.mark.slow
def test_their_shards_stay_and_those_of_the_displaced_go(train):
    plain = (*KEEPING, "virtual_devices=2", "optimizer.fused=false")
    run = train(*plain, "trainer.devices=2", "trainer.fsdp=true")
    assert hashes(run) == hashes(train(*plain, "resume=never"))
    indexes = [torch.load(path, weights_only=True) for path in run.dir.glob("checkpoints/*.ckpt")]
    named = {index["samestep"]["shards"]["folder"] for index in indexes}
    assert named == {path.name for path in run.dir.glob("checkpoints/shards-*")}


def test_the_best_need_validations(train):
    with pytest.raises(UserError, match=r"best\.keep=2 needs validations"):
        train("dataset=toy", "best.keep=2", "best.split=null")
