"""Runs on streams: what they train on, and that they resume."""

import json
import os
from collections import Counter, defaultdict

import pytest
from harness import Run, assert_identical, evaluate, execute, job
from toy.streams import write

from samestep.data.combine import MODES
from samestep.errors import Crash, RunError, UserError

FOUR = "virtual_devices=4"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def by_epoch(lines):
    numbers = defaultdict(list)
    for epoch, _, *own in (map(int, line.split()) for line in lines):
        numbers[epoch] += own
    return [sorted(each) for each in numbers.values()]


KINDS = (
    "Whole",
    "Shuffling",
    "Splitting",
    "Sized",
    "Uneven",
    "OnlyLogging",
    "Stateful",
    "ForgettingItsBuffer",
)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, FOUR) for kind in KINDS),
        ("Whole", ""),
        ("Splitting", "virtual_devices=8"),
        ("Uneven", "virtual_devices=2 loader.lanes_per_device=3 loader.num_workers=4"),
        ("Shuffling", "virtual_devices=2 loader.lanes_per_device=2"),
        ("Uneven", "trainer.devices=3"),
        slow("ByRankAndWorker", f"{FOUR} trainer.devices=2"),
        slow("KeepingItsRank", "trainer.devices=2"),
    ],
)
def test_each_sample_is_trained_on_once_in_an_epoch_and_evaluated_once(kind, options, train, notes):
    run = train("dataset=stream", f"dataset.kind={kind}", *options.split())
    assert by_epoch(notes("trained")) == [list(range(23))] * 2
    assert [(row["val/count"], row["val/distinct"]) for row in run.rows if "val/count" in row] == [
        ("11.0",) * 2
    ] * 2


STEPS = "trainer.max_epochs=null trainer.max_steps=7 trainer.val_check_interval=3 trainer.check_val_every_n_epoch=null"
CASES = {
    "uneven, with accumulation": f"dataset.kind=Uneven dataset.size=8 {FOUR} trainer.accumulate_grad_batches=3",
    "in steps": f"dataset.kind=ForgettingItsBuffer {STEPS} scheduler=cosine_in_steps dataset.val=4",
    "stateful": f"dataset.kind=Stateful {FOUR} scheduler=cosine",
    "an object in its state": "dataset.kind=ObjectInItsState",
    "endless": f"dataset.kind=Endless {FOUR} {STEPS}",
    "limited": "dataset.kind=Shuffling trainer.limit_train_batches=2 trainer.limit_val_batches=1",
    "a limit beyond its end": "trainer.limit_train_batches=9 scheduler=plateau",
    "with a length": "dataset.kind=Sized scheduler=cosine_by_step trainer.val_check_interval=0.5",
    "several lanes for a device": "dataset.kind=Uneven dataset.size=9 virtual_devices=2 loader.lanes_per_device=2",
    "workers": f"{FOUR} loader.num_workers=3",
    "overfit": "dataset.kind=Shuffling trainer.overfit_batches=2",
    **{mode: f"dataset=streams combine={mode} virtual_devices=3" for mode in MODES},
}


@pytest.mark.parametrize("case", [case if case == "in steps" else slow(case) for case in CASES])
def test_resuming_from_any_moment_changes_nothing(case, train, notes, tmp_path):
    settings = CASES[case].split() + ([] if "dataset=" in CASES[case] else ["dataset=stream"])
    reference = train(*settings)
    moments = notes("events")
    assert len(moments) >= 5 and any("val/loss" in row for row in reference.rows)
    for number, moment in enumerate(moments):
        stopped = train(*settings, dir=tmp_path / str(number), stop_at=moment)
        assert_identical(train(*settings, dir=stopped.dir), reference)


@pytest.mark.slow
def test_a_crash_at_any_moment_changes_nothing(train, notes, tmp_path):
    settings = ("dataset=stream", FOUR, "trainer.accumulate_grad_batches=2", "dataset.val=4")
    reference = train(*settings)
    for moment in notes("events"):
        train(*settings, dir=tmp_path / "run", stop_at=moment, how="crash")
    assert_identical(train(*settings, dir=tmp_path / "run"), reference)


@pytest.mark.parametrize("mode", [mode if mode == "max_size_cycle" else slow(mode) for mode in MODES])
def test_uneven_sources_move_across_devices_and_workers(mode, train, tmp_path):
    settings = ("dataset=streams", f"combine={mode}", "virtual_devices=3")
    folder = tmp_path / "run"
    train(*settings, "trainer.devices=4", dir=folder, stop_at="train after 1")
    train(*settings, "trainer.devices=2", "loader.num_workers=2", dir=folder, stop_at="train after 3")
    assert_identical(train(*settings, dir=folder), train(*settings))


A, B, C = list(range(9)), list(range(100, 107)), list(range(200, 217))


@pytest.mark.parametrize(
    ("mode", "steps", "counts"),
    [
        ("concat", 7, [9, 7, 17]),
        ("max_size", 3, [9, 7, 17]),
        ("min_size", 2, [9, 7, 12]),
        ("max_size_cycle", 3, [9 + 6, 7 + 4, 17]),
    ],
)
def test_the_modes_mean_what_they_do_for_indexed_sources(mode, steps, counts, train, notes):
    run = train("dataset=streams", f"combine={mode}", "trainer.max_epochs=1")
    (numbers,) = by_epoch(notes("trained"))
    assert run.result["step"] == steps
    assert [sum(number in source for number in numbers) for source in (A, B, C)] == counts
    assert len(set(numbers)) == sum(map(min, counts, (9, 7, 17)))


@pytest.mark.slow
def test_mix_follows_the_weights_and_ends_an_epoch_once_every_source_is_through(train, notes):
    run = train("dataset=streams", "combine=mix", "trainer.max_epochs=25", "best.split=null")
    assert all(set(numbers) == {*A, *B, *C} for numbers in by_epoch(notes("trained")))
    drawn = Counter(name for line in run.trace for name in line["samples"])
    assert [drawn[name] / len(run.trace) for name in "abc"] == pytest.approx([0.25, 0.25, 0.5], abs=0.07)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("Stateful", ""),
        ("Splitting", "has no state_dict"),
        ("ObjectInItsState", "has objects in its state_dict"),
        ("ForgettingItsBuffer", "does not lead to the same"),
    ],
)
def test_a_resume_uses_a_state_dict_or_says_that_it_reads_again(kind, said, train, notes, tmp_path, caplog):
    settings = ("dataset=stream", f"dataset.kind={kind}", "dataset.size=400", "loader.batch_size=40")
    settings += ("best.split=null", "dataset.val=0", "trainer.max_epochs=1")
    train(*settings, dir=tmp_path / "run", stop_at="train after 7")
    notes("reads")
    run = train(*settings, dir=tmp_path / "run")
    assert said in caplog.text and ("first 7 batches again" in caplog.text) == bool(said)
    if not said:
        assert notes("reads") == list(map(str, range(280, 400)))
    assert_identical(run, train(*settings))


@pytest.mark.slow
def test_a_stream_that_does_not_repeat_is_refused_unless_it_is_live(train, tmp_path):
    with pytest.raises(UserError, match=r"other samples each time.*is_live"):
        train("dataset=stream", "dataset.kind=Unseeded")
    train("dataset=stream", "dataset.kind=Live", dir=tmp_path / "Live", stop_at="train after 2")
    assert train("dataset=stream", "dataset.kind=Live", dir=tmp_path / "Live").result["status"] == "finished"


@pytest.mark.slow
def test_ranks_with_streams_of_their_own_are_refused(train):
    with pytest.raises(UserError, match="Give all ranks the whole stream"):
        train("dataset=stream", "dataset.kind=CutByRank", "trainer.devices=2")


@pytest.mark.parametrize("options", ["", "loader.num_workers=1", slow("trainer.devices=2")])
def test_a_stream_that_fails_loses_no_step(options, train, tmp_path, monkeypatch):
    settings = ("dataset=stream", "dataset.kind=Failing", "virtual_devices=2")
    monkeypatch.setenv("TOY_FAIL_AT", "19")
    with pytest.raises((OSError, Crash), match="the connection broke"):
        train(*settings, *options.split(), dir=tmp_path / "run")
    assert Run(tmp_path / "run").checkpoint("last")["global_step"] == 2
    monkeypatch.delenv("TOY_FAIL_AT")
    assert_identical(train(*settings, dir=tmp_path / "run"), train(*settings))


@pytest.mark.slow
def test_a_worker_that_dies_between_two_rounds_hangs_no_rank(train, tmp_path, monkeypatch):
    settings = ("dataset=stream", "trainer.devices=2", "+callbacks.own._target_=toy.streams.Interrupted")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="A loader worker was killed"):
        patch.setenv("TOY_INTERRUPT", "2")
        train(*settings, "run.stall_timeout=30", dir=tmp_path / "run")
    assert_identical(train(*settings, dir=tmp_path / "run"), train(*settings))


@pytest.mark.slow
def test_the_lanes_are_those_of_the_first_start(train, tmp_path):
    train("dataset=stream", dir=tmp_path / "run", stop_at="train after 2")
    run = train("dataset=stream", "trainer.devices=2", dir=tmp_path / "run")
    assert run.result["virtual_devices"] == 1
    assert [line["samples"] for line in run.trace] == [
        line["samples"] for line in train("dataset=stream").trace
    ]


@pytest.mark.slow
def test_a_run_that_is_made_longer_goes_on_in_its_stream(train, tmp_path):
    settings = ("dataset=stream", "trainer.max_epochs=null", "best.split=null")
    for steps in (3, 4, 7):
        run = train(*settings, f"trainer.max_steps={steps}", dir=tmp_path / "run")
    assert run.trace == train(*settings, "trainer.max_steps=7").trace


def test_drop_last_drops_each_lanes_short_batch(train, notes):
    train("dataset=stream", "virtual_devices=2", "+sampler.drop_last=true")
    assert by_epoch(notes("trained"))[0] == sorted([*range(0, 23, 2), *range(1, 19, 2)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("sampler=weighted", "is a stream, which has its own order"),
        ("scheduler=cosine_by_step", "needs an epoch's length.*cosine_in_steps"),
        ("trainer.limit_train_batches=0.5", "limit_train_batches=0.5 is a share"),
        ("trainer.limit_val_batches=0.5", "limit_val_batches=0.5 is a share"),
        ("trainer.val_check_interval=0.5", "val_check_interval=0.5 is a share"),
        ("dataset.size=0", "'train' has no batch"),
    ],
)
def test_mistakes(options, message, train):
    with pytest.raises(UserError, match=message):
        train("dataset=stream", *options.split())


# Files.


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data").mkdir()
    for name, numbers in (("a", range(30)), ("b", range(30, 41))):
        write(tmp_path / f"data/{name}.jsonl", list(map(str, numbers)))
    return ("dataset=stream", f"dataset.path={tmp_path}/data", "virtual_devices=2")


@pytest.mark.slow
def test_the_trace_names_the_records_of_each_step(files, train, notes, tmp_path):
    run, trained = train(*files), defaultdict(list)
    for _, step, *numbers in (map(int, line.split()) for line in notes("trained")):
        trained[step] += numbers
    for line in run.trace:
        named = [
            int(json.loads((tmp_path / "data" / name).read_bytes()[offset:].splitlines()[0])["text"])
            for name, offsets in line["samples"]["train"]["records"].items()
            for offset in offsets
        ]
        assert sorted(named) == sorted(trained[line["step"]])
    scored = evaluate(f"checkpoint={run.path()}", "split=val")["metrics"]
    assert scored["val/count"] == scored["val/distinct"] == 41


@pytest.mark.slow
def test_a_bad_record_stops_the_run_or_is_skipped(files, train, notes, tmp_path):
    write(tmp_path / "data/c.jsonl", ["41", "no number"])
    settings = (*files, "dataset.val=0", "best.split=null")
    with pytest.raises(
        UserError, match=r"Cannot load .*c\.jsonl, line 2: ValueError(.|\n)*on_bad_sample=replace"
    ):
        train(*settings, dir=tmp_path / "run")
    run = train(*settings, "loader.on_bad_sample=replace", dir=tmp_path / "run")
    assert by_epoch(notes("trained")) == [list(range(42))] * 2
    assert [each["index"] for each in run.result["replaced"]] == [f"{tmp_path}/data/c.jsonl, line 2"]
    assert_identical(run, train(*settings, "loader.on_bad_sample=replace"))
    validated = train(*files, "loader.on_bad_sample=replace").result
    assert validated["metrics"]["val/count"] == 42
    assert [each["source"] for each in validated["replaced"]] == ["train", "val"]


def test_files_that_change_between_two_starts_are_noticed(files, train, tmp_path, caplog):
    train(*files, dir=tmp_path / "run", stop_at="train after 2")
    os.utime(tmp_path / "data/b.jsonl", (0, 0))
    train(*files, dir=tmp_path / "run", stop_at="train after 3")
    assert "written anew since the checkpoint, such as b.jsonl" in caplog.text
    write(tmp_path / "data/b.jsonl", ["1"])
    with pytest.raises(UserError, match="2 files of"):
        train(*files, dir=tmp_path / "run")


@pytest.mark.slow
def test_verify_passes_on_streams(files):
    for settings in (files, ("dataset=streams", "combine=mix", "virtual_devices=2")):
        assert execute(job(*settings, "debug=verify"))["status"] == "finished"
