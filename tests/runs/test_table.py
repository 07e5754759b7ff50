"""samestep-runs' table, against pandas and scipy."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from samestep.runs import listing
from samestep.runs.code import code_digest

MODELS, RATES = ("lab.Small", "lab.Large"), (0.001, 0.01)
GRID = ("--rows=model", "--columns=optimizer.lr")


@pytest.fixture
def tabulate(tmp_path, monkeypatch, capsys):
    """Returns the command's CSV table, and what it has printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(listing.terminal, "forgive", lambda: None)

    def run(*arguments, file="table.csv", folder="outputs"):
        monkeypatch.setattr(sys, "argv", ["samestep-runs", folder, *arguments, f"--table={file}"])
        try:
            listing.main()
        except SystemExit:
            return None, capsys.readouterr().err
        return pd.read_csv(file, dtype={"flaws": str}).fillna({"flaws": ""}) if file.endswith(
            "csv"
        ) else Path(file).read_text(), capsys.readouterr().out

    return run


def store(name, score, settings, /, code=None, **result):
    (folder := Path("outputs", name)).mkdir(parents=True, exist_ok=True)
    about = {"format": 2, "id": name, "settings": settings, "revision": ""}
    (folder / "run.json").write_text(json.dumps(about | {"code": code or code_digest(set(), False)}))
    best = {"metric": "val/cost", "mode": "min"}
    result = {"status": "finished", "step": 1, "metrics": {"test/cost": score}, "best": best} | result
    (folder / "result.json").write_text(json.dumps(result))


def grid(seeds=3, folds=(None,)):
    rows, generator = [], np.random.default_rng(1)
    for number, values in enumerate(itertools.product(MODELS, RATES, folds, range(seeds))):
        settings = dict(zip(("model._target_", "optimizer.lr", "dataset.fold", "seed"), values, strict=True))
        store(str(number), score := generator.normal(), settings)
        rows.append([values[0].removeprefix("lab."), *values[1:], score])
    return pd.DataFrame(rows, columns=["model", "optimizer.lr", "fold", "seed", "cost"])


@pytest.mark.parametrize(("seeds", "folds"), [(6, (None,)), (2, range(5))])
def test_the_numbers_are_those_of_pandas_and_scipy(seeds, folds, tabulate):
    runs, unit = grid(seeds, folds), "seed" if folds == (None,) else "fold"
    table = tabulate(*GRID, "--baseline=Small")[0].set_index(["model", "optimizer.lr"])
    units = runs.groupby(["model", "optimizer.lr", unit]).cost.mean()
    expected = units.groupby(["model", "optimizer.lr"]).agg(mean="mean", std="std", n="count")
    pd.testing.assert_frame_equal(table[["mean", "std", "n"]], expected, rtol=1e-12)
    assert set(table.index[table.best]) == set(expected["mean"].groupby("optimizer.lr").idxmin())
    assert table.difference["Small"].isna().all() and not table.flaws.any()
    for rate in RATES:
        differences = (units["Large", rate] - units["Small", rate]).to_numpy()
        theirs = stats.bootstrap([differences], np.mean, n_resamples=10_000, method="percentile", rng=0)
        ours = table.loc[("Large", rate), ["difference", "low", "high"]].tolist()
        assert ours == pytest.approx([differences.mean(), *theirs.confidence_interval], rel=1e-12)


@pytest.mark.parametrize(
    ("change", "flaw", "count"),
    [
        (None, "missing: seed=0", 2),
        ({"status": "failed"}, "failed: seed=0", 2),
        ({"pruned": True}, "pruned: seed=0", 2),
        ({"metrics": {"test/cost": float("nan")}}, "without a finite test/cost: seed=0", 2),
        ({"accepted_changes": [{"step": 1, "changed": ["a file"]}]}, "inexact: seed=0", 3),
        ({"code": "earlier"}, "trained with other code than there is now: seed=0", 3),
    ],
)
def test_a_cell_says_what_is_wrong_with_it_and_is_never_the_best(change, flaw, count, tabulate):
    grid()
    settings = json.loads(Path("outputs/0/run.json").read_text())["settings"]
    store("0", -100, settings, **change) if change else shutil.rmtree("outputs/0")
    table, said = tabulate(*GRID, "--baseline=Large")
    (cell,) = table[table.flaws != ""].to_dict("records")
    assert (cell["model"], cell["optimizer.lr"], cell["flaws"], cell["n"]) == ("Small", 0.001, flaw, count)
    assert not cell["best"] and np.isnan(cell["difference"]) == (count == 2)
    (row,) = (line for line in said.splitlines() if line.startswith("| Small"))
    marked, after, *_, last = row.strip("| ").split(" | ")[1:]
    assert marked.endswith(" (1)") and (after if count == 2 else last) == str(
        count
    )  # one n serves equal cells
    assert f"\n(1) {flaw}." in said


def test_a_run_that_was_trained_anew_counts_once(tabulate):
    for name, score, day in (("b", 1.0, 1), ("a", 2.0, 2)):
        store(name, score, {"seed": 0})
        Path("outputs", name, "provenance").mkdir()
        Path("outputs", name, "provenance/commands.txt").write_text(f"# 2020-01-0{day} 00:00:00 UTC")
    assert tabulate("--sort=run")[0][["mean", "n"]].to_numpy().tolist() == [[2, 1]]


def test_runs_on_other_data_are_neither_dropped_nor_compared_in_silence(tabulate):
    for name, model, data in (("a", "Small", "x"), ("b", "Large", "y")):
        store(name, 1.0, {"model._target_": model, "seed": 0, "data": data})
    table, said = tabulate("--rows=model")
    assert not table.best.any() and "\nEvery cell: the data differs between runs" in said
    store("c", 2.0, {"model._target_": "Small", "seed": 0, "data": "y"})
    assert "would mix runs with data=x and y" in tabulate("--rows=model")[1]
    assert tabulate("--rows=model", "--where=data=y")[0][["mean", "flaws"]].to_numpy().tolist() == [
        [1, ""],
        [2, ""],
    ]


def test_folds_may_be_columns(tabulate):
    runs, table = grid(2, range(2)), tabulate(*GRID, "--columns=dataset.fold")[0]
    assert table["mean"].tolist() == pytest.approx(
        runs.groupby(["model", "optimizer.lr", "fold"]).cost.mean().tolist()
    )
    assert not table.flaws.any() and set(table.n) == {2}


def test_a_sweep_has_the_runs_that_its_records_name_under_its_own_names_for_them(tabulate):
    folders = ["outputs/sweep/own", "outputs/alone", "outputs/other/1", "outputs/gone"]
    for number, folder in enumerate([*folders[:3], "outputs/other/2"]):
        store(folder.removeprefix("outputs/"), number, {"seed": 0, "model.width": number}, variant="earlier")
    Path("outputs/sweep/.jobs").mkdir()
    for job, folder in enumerate(folders):
        record = {
            "job": job,
            "status": "finished",
            "overrides": [],
            "metric": "cost",
            "folder": f"/moved/{folder}",
        }
        Path(f"outputs/sweep/.jobs/{job}.json").write_text(json.dumps(record | {"variant": f"v{job}"}))
    table = tabulate("--rows=variant", "--where=variant=v*", folder="outputs/sweep")[0]
    assert table[["variant", "mean", "n"]].to_numpy().tolist() == [["v0", 0, 1], ["v1", 1, 1], ["v2", 2, 1]]
    assert set(table.flaws) == {"In sweep, the run of job 3 is gone"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows=model"], "would mix runs with optimizer.lr=0.001 and 0.01"),
        (["--rows=model", "--ignore=optimizer.lr"], "would mix runs with optimizer.lr=0.001 and 0.01"),
        (["--rows=optimizer.rl"], "Try: optimizer.lr"),
        (["--scores=test/cots"], "Try: test/cost"),
        ([*GRID, "--baseline=small"], "one of the rows: Large; Small"),
        (["--where=seed=9"], "None of these runs"),
        (["--top=2"], "--top is for the list"),
    ],
)
def test_what_cannot_be_meant_is_refused(arguments, message, tabulate):
    grid()
    assert message in tabulate(*arguments)[1] and not Path("table.csv").exists()


def test_classes_of_one_name_are_not_taken_for_one(tabulate):
    for package in ("lab", "other"):
        store(package, 1.0, {"model._target_": f"{package}.Net", "seed": 0})
    assert tabulate("--rows=model")[0].model.tolist() == ["lab.Net", "other.Net"]


NAMES = ["[a]_b & 5% {c} #1", r"\input{x} $^~ <|> --", "=1+1", "*Müller*", "a_b&c%#{}~^\\", "z !` '' \""]


@pytest.mark.slow
def test_names_stay_text(tabulate):
    for number, (name, seed) in enumerate(itertools.product(NAMES, (0, 1))):
        store(
            str(number),
            number,
            {"seed": seed},
            **{"name": name} | ({"code": "earlier"} if number == 7 else {}),
        )
    table, said = tabulate("--rows=name")
    assert set(table.name) == {*NAMES, "'=1+1"} - {"=1+1"}
    assert r"| \[a\]\_b \& 5% {c} #1 | **0.500 ± 0.707** | 2 |" in said and r"\<\|\>" in said
    text = tabulate("--rows=name", "--baseline==1+1", file="table.tex")[0]
    row = r"{[}a]\_b \& 5\% \{c\} \#1 & {\boldmath$0.500 \pm 0.707$} & 2 \\"
    assert row + "\n" + r"$\Delta$ {[}95 \%] & $-4.000$ [$-4.000$, $-4.000$] &  \\" in text
    assert "Output written" in compiled()


def compiled():
    """What pdflatex says of table.tex in an article."""
    if not shutil.which("pdflatex"):
        pytest.skip("compiling it needs pdflatex")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    return subprocess.check_output(["pdflatex", "-halt-on-error", document], text=True)


def test_two_scores_with_their_differences_fit_a_page_and_every_row_has_a_name(tabulate):
    for number, (variant, seed) in enumerate(itertools.product((None, "no weekday"), (0, 1))):
        metrics = {"test/mae": 20 + number, "test/rmse": 40 - number}
        store(str(number), 0, {"seed": seed}, variant=variant, metrics=metrics)
    asked = ("--rows=variant", "--scores=test/mae,test/rmse", "--baseline=null")
    assert tabulate(*asked, file="table.tex")[1].splitlines()[:5] == [
        "| variant | test/mae | test/rmse | n |",
        "| --- | --- | --- | --- |",
        "| no weekday | 22.500 ± 0.707 | **37.500 ± 0.707** | 2 |",
        r"| Δ \[95 %\] | +2.000 [+2.000, +2.000] | -2.000 [-2.000, -2.000] |  |",
        "| null | **20.500 ± 0.707** | 39.500 ± 0.707 | 2 |",
    ]
    store("3", 0, {"seed": 1}, variant="no weekday", metrics={"test/mae": 23})
    assert "| variant | test/mae | n | test/rmse | n |" in tabulate(*asked)[1]
    assert "Overfull" not in compiled()


@pytest.mark.slow
def test_real_runs_are_up_to_date(train, tabulate, tmp_path):
    scores = [
        train("dataset=toy", f"seed={seed}", dir=tmp_path / f"outputs/{seed}").result["metrics"]["test/loss"]
        for seed in (0, 1)
    ]
    (cell,) = tabulate("--rows=model")[0].to_dict("records")
    assert cell["mean"] == pytest.approx(np.mean(scores), rel=1e-12) and not cell["flaws"]


def test_a_run_of_todays_code_comes_first_and_other_virtual_devices_are_noted(tabulate):
    settings = {"model._target_": MODELS[0], "seed": 0}
    store("a", 1.0, settings, virtual_devices=1)
    store("b", 100.0, settings, code="reverted", virtual_devices=1)
    store("c", 3.0, settings | {"seed": 1}, virtual_devices=2)
    (cell,) = tabulate("--rows=model")[0].itertuples()
    assert (cell.mean, cell.flaws) == (2, "its runs have different numbers of virtual devices")


def test_what_a_sweep_lacks_is_noted_and_twins_have_a_row_each(tabulate):
    store("sweep/0-a", 1.0, {"seed": 0}, accepted_edits=[{}])
    (records := Path("outputs/sweep/.jobs")).mkdir()
    jobs = [
        ("base", "finished", "0-a"),
        ("λ ≥ Δ", "finished", "0-a"),
        ("bad", "failed", ""),
        ("lost", "finished", "x"),
    ]
    for job, (name, status, folder) in enumerate(jobs):
        record = {
            "job": job,
            "status": status,
            "overrides": [f"++variant={name}"],
            "metric": "cost",
            "variant": name,
        }
        (records / f"{job}.json").write_text(
            json.dumps(record | {"folder": folder and f"outputs/sweep/{folder}"})
        )
    text, _ = tabulate("--rows=variant", file="table.tex")
    assert "base & $1.000$" in text and r"$\lambda$ $\ge$ $\Delta$ & $1.000$" in text
    assert "job 2 variant=bad has failed" in text and "the run of job 3 variant=lost is gone" in text
    assert "scored with other code than there is now" in text


def test_runs_that_choose_no_checkpoint_are_shown_by_their_best_metric(tabulate):
    for number, model in enumerate(MODELS):
        settings = {"model._target_": model, "best.metric": "cost", "best.mode": "max"}
        store(model, 0, settings, best=None, metrics={"test/loss": 9, "test/cost": number})
    table = tabulate("--rows=model")[0]
    assert table[["model", "score", "best"]].to_numpy().tolist() == [
        ["Large", "test/cost", True],
        ["Small", "test/cost", False],
    ]
