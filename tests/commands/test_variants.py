"""Named variants, and a table that grows."""

import csv
from pathlib import Path

import pytest
import yaml
from harness import Command, Run, assert_identical, job
from hydra.core.override_parser.overrides_parser import OverridesParser

from samestep.commands import variants
from samestep.errors import UserError


def crossed(text, *arguments, tmp_path):
    (file := tmp_path / "variants.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    given = OverridesParser.create().parse_overrides(list(arguments))
    return variants.crossed(str(file), given, [[each for each in arguments if "," not in each]])


@pytest.mark.parametrize(
    "value",
    [
        "a b, c",
        "it's",
        "1e-3",
        "true",
        "None",
        "nan",
        "Müller",
        "C:\\x\\",
        "",
        1e-8,
        -1,
        True,
        None,
        [1, ["a,b"]],
        [{"a": 1}],
    ],
)
def test_a_value_arrives_as_it_is_written(value, tmp_path):
    text = yaml.safe_dump(
        {"a b": {"model": {"width": value}}}, default_style='"' if isinstance(value, str) else None
    )
    (overrides,) = crossed(text, "dataset=toy", "model.width=3", tmp_path=tmp_path)
    cfg = job(*(each for each in overrides if not each.startswith("hydra."))).cfg
    assert repr(cfg["model"]["width"]) == repr(value) and cfg["variant"] == "a b"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(encoding, tmp_path):
    text = "groß:\r\n  seed: 1\r\n"
    assert crossed(text.encode(encoding), tmp_path=tmp_path) == crossed(text, tmp_path=tmp_path)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", [], "names no variants"),
        ("- a\n- b", [], "names no variants"),
        ("a: {}\na: {seed: 1}", [], "duplicate key a"),
        ("a: {", [], "cannot be read"),
        ("no: {}", [], "as False.*quotes"),
        ("a: seed=1", [], "the variant a is 'seed=1'"),
        ("a: {seed=1}", [], "seed=1"),
        ("a: {seed: 1}", ["seed=0,1"], "sweeps seed"),
        ("a: {dataset.folds: 3}", ["dataset.fold=0,1"], "sets dataset.folds"),
        ("a: {}\nb:", ["variant=a,c"], "variant=c is not in.*a, b"),
    ],
)
def test_mistakes(text, arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        crossed(text, *arguments, tmp_path=tmp_path)


@pytest.mark.parametrize("arguments", [["variant=a"], ["variants=a,b"], ["variants=a", "sweep=optuna"]])
def test_mistakes_of_the_command(arguments):
    with pytest.raises(UserError, match="variant"):
        variants.for_hydra(arguments)


@pytest.mark.slow
def test_only_new_cells_train(train, tmp_path):
    file, trained = tmp_path / "my variants.yaml", []

    def sweep(*arguments):
        command = Command("dataset=toy", f"variants={file}", *arguments)
        assert command.wait() == 0, command.output
        trained.append(command.output.count("Starting "))
        summary = max(tmp_path.glob("outputs/*/summary.csv"), key=lambda path: path.stat().st_mtime)
        with summary.open() as opened:
            return list(csv.DictReader(opened))

    file.write_text("full: {}\nsgd: {optimizer: sgd, model.width: 4}\n")
    sweep("seed=0,1")
    sweep("sweep=seeds", "hydra/launcher=local")
    file.write_text("slow:\n  optimizer:\n    lr: 1e-3\n" + file.read_text())
    assert len(sweep("seed=0,1", "variant=sgd,slow")) == 4
    rows = sweep("sweep=seeds")
    assert trained == [4, 2, 2, 1] and list(rows[0])[:4] == ["job", "variant", "seed", "status"]
    by_name = {"slow": ["optimizer.lr=1e-3"], "full": [], "sgd": ["optimizer=sgd", "model.width=4"]}
    assert [(row["variant"], row["seed"]) for row in rows] == [
        (name, seed) for name in by_name for seed in "012"
    ]
    for row in rows:
        alone = train(
            "dataset=toy", f"seed={row['seed']}", *by_name[row["variant"]], dir=tmp_path / row["job"]
        )
        assert_identical(Run(Path(row["folder"])), alone)
