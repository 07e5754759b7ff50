"""eval.py output=FILE."""

import json

import pyarrow.parquet as pq
import pytest
import torch
import toy
from harness import evaluate
from toy.describing import about

from samestep.errors import UserError
from samestep.reporting import sample_file

OWN = "model._target_=toy.describing.Describing"


@pytest.mark.parametrize("suffix", [".parquet", pytest.param(".jsonl", marks=pytest.mark.slow)])
def test_the_file_has_each_sample_in_order_and_is_the_same_on_any_devices(suffix, uninterrupted, tmp_path):
    run = uninterrupted("dataset=toy", OWN, "dataset.test=11", "virtual_devices=3", "trainer.max_epochs=1")
    one, two = files = [tmp_path / f"{count}{suffix}" for count in (1, 2)]
    for file in files:
        evaluate(f"checkpoint={run.dir}", OWN, f"output={file}", f"trainer.devices={file.stem}")
    assert one.read_bytes() == two.read_bytes()
    rows = pq.read_table(one).to_pylist() if suffix == ".parquet" else [*map(json.loads, one.open())]
    points = toy.read(test=11).test
    for index, (row, image, label) in enumerate(
        zip(rows, points.images, points.labels.tolist(), strict=True)
    ):
        expected = about(image, label) | {"index": index, "label": label}
        expected["found"]["boxes"] = expected["found"]["boxes"].tolist()
        assert row.items() >= expected.items() and sum(row["tokens"]) == 1 + label
    assert sum(row["loss"] for row in rows) / 11 == pytest.approx(
        run.result["metrics"]["test/loss"], rel=1e-12
    )


def test_a_column_may_show_its_type_only_in_a_later_group(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_file, "GROUP_BATCHES", 1)
    with sample_file.writing_rows(path := tmp_path / "a.parquet") as write:
        write([{"found": {"boxes": torch.zeros(0, 2)}, "text": None, "size": 1}])
        write(
            [{"found": {"boxes": torch.ones(1, 2, dtype=torch.bfloat16), "n": 1}, "text": "a", "size": 0.5}]
        )
    assert pq.ParquetFile(path).num_row_groups == 2 and pq.read_table(path).to_pylist() == [
        {"found": {"boxes": [], "n": None}, "text": None, "size": 1},
        {"found": {"boxes": [[1, 1]], "n": 1}, "text": "a", "size": 0.5},
    ]
    with pytest.raises(UserError, match="one type"), sample_file.writing_rows(path) as write:
        write([{"size": 1}])
        write([{"size": "large"}])


@pytest.mark.parametrize(
    ("name", "message"), [("mine.jsonl", "is not an unchanged output"), ("a.csv", "must end")]
)
def test_a_file_that_it_cannot_write_is_refused(name, message, uninterrupted, tmp_path):
    (tmp_path / "mine.jsonl").write_text("mine")
    with pytest.raises(UserError, match=message):
        evaluate(f"checkpoint={uninterrupted('dataset=toy').dir}", f"output={tmp_path / name}")
    assert (tmp_path / "mine.jsonl").read_text() == "mine"
