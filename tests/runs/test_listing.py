"""samestep-runs."""

import csv
import re
import sys
from datetime import date

import pytest

from samestep.runs import listing


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    """Returns the command's table, and what it has printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(
            sys, "argv", ["samestep-runs", *map(str, arguments), f"--csv={tmp_path}/runs.csv"]
        )
        monkeypatch.setattr(listing.terminal, "forgive", lambda: None)
        listing.main()
        with (tmp_path / "runs.csv").open() as file:
            return list(csv.DictReader(file)), capsys.readouterr().out

    return run


@pytest.mark.slow
def test_the_list_has_only_the_settings_that_differ_and_is_filtered_and_sorted(train, listed, tmp_path):
    outputs, today = tmp_path / "outputs", date.today()
    runs = {
        "a": train("dataset=toy", "optimizer.lr=1e-2", "loader.num_workers=1", dir=outputs / "a"),
        "b": train("dataset=toy", "optimizer.lr=2e-4", "seed=10", dir=outputs / "b"),
        "sweep/c": train("dataset=toy", "seed=9", dir=outputs / "sweep/c", stop_at="train after 3"),
    }
    rows, said = listed()
    assert [(row["run"], row["status"], row["steps"], row["optimizer.lr"], row["seed"]) for row in rows] == [
        ("a", "finished", "10/10", "0.01", "0"),
        ("b", "finished", "10/10", "0.0002", "10"),
        ("sweep/c", "interrupted", "3/10", "0.05", "9"),
    ]
    assert set(rows[0]) == {
        "run",
        "date",
        "status",
        "steps",
        "seed",
        "optimizer.lr",
        *runs["a"].result["metrics"],
    }
    assert float(rows[1]["test/loss"]) == runs["b"].result["metrics"]["test/loss"]
    assert rows[0]["date"][:10] in (str(today), str(date.today())) and "seed=10 optimizer.lr=0.0002" in said
    by_loss = sorted("ab", key=lambda name: runs[name].result["metrics"]["val/loss"])
    for arguments, expected in {
        "--where optimizer.lr=1e-2": ["a"],
        "--where optimizer.lr<0.05 --where seed!=0": ["b"],
        "--where run=sweep/*": ["sweep/c"],
        "--where model.width=8 --where steps>=10": ["a", "b"],
        "--sort seed --reverse --top 2": ["b", "sweep/c"],
        "--sort val/loss": [*by_loss, "sweep/c"],
        "--sort val/loss --reverse": [*by_loss[::-1], "sweep/c"],
    }.items():
        assert [row["run"] for row in listed(*arguments.split())[0]] == expected, arguments


@pytest.mark.slow
def test_another_models_own_keys_are_not_listed(train, listed):
    train("dataset=toy"), train("dataset=tunable")
    assert {"model._target_", "dataset._target_", "loader.batch_size"} <= set(
        columns := listed()[0][0]
    ) and "model.width" not in columns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ("resume=never", "They agree at all 10 steps, and end at the same weights"),
        ("trainer.max_steps=4", "They agree up to step 3, the last that both have taken"),
        ("seed=1", "They part at step 0, in data"),
        ("dataset.seed=1", "They part at step 0, in data: their data sets differ"),
        ("trainer.limit_train_batches=3", "They part at step 3, in data"),
        ("optimizer.lr=0.01", "They part at step 1, in loss: .* on the same samples"),
        ("resume.skip_steps=[6,7]", "They part at step 6, in loss: .* against none"),
        ("optimizer.lr=0.01 run.trace=false", "They part at step 1, in loss: .* without a trace"),
    ],
)
def test_where_two_runs_part(settings, finding, train, listed, tmp_path):
    _, said = listed(train("dataset=toy").dir, train("dataset=toy", *settings.split()).dir)
    page = (tmp_path / "outputs/comparison.html").read_text()
    assert re.search(finding, said) and re.search(finding, page) and "data:image/png;base64," in page


@pytest.mark.slow
def test_names_stay_text_and_no_other_file_is_replaced(train, listed, tmp_path, capsys):
    one, other = (train("dataset=toy", dir=tmp_path / name) for name in ("=<b>$x^$", "_b"))
    rows, _ = listed(one.dir, other.dir, f"--html={tmp_path}/page.html")
    assert rows[0]["run"] == "'=<b>$x^$" and "<b>" not in (tmp_path / "page.html").read_text()
    for arguments, message in [
        ([one.dir, other.dir, f"--html={one.dir}/result.json"], "name another --html"),
        ([one.dir, tmp_path / "gone"], "There is no run in"),
        ([tmp_path, "--sort=val/los"], "No run has 'val/los'. Try: val/loss"),
        ([tmp_path, "--where=seed"], "must be a key"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            listed(*arguments)
        assert message in capsys.readouterr().err
