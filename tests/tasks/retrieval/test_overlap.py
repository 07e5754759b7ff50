import dataclasses
import json
import shutil

import pytest

from samestep.errors import UserError
from samestep.tasks.retrieval import annotations
from samestep.tasks.retrieval.data import join, read
from samestep.tasks.retrieval.pedestrians import draw_set


def test_a_copy_of_a_training_image_is_refused_unless_the_split_is_published(folder, records):
    trained, tested = records[0]["file_path"], records[-1]["file_path"]
    shutil.copy(folder / "imgs" / trained, folder / "imgs" / tested)
    said = f"1 images are in both train and test, such as {trained} and its copy {tested}"
    with pytest.raises(UserError, match=f"{said}.*allow_overlap=true"):
        read(str(folder))
    for options in ({"layout": "cuhkpedes"}, {"allow_overlap": True}):
        assert read(str(folder), **options).notes["overlap"] == [said]


def test_a_person_in_two_splits_is_refused(folder, records):
    records[-1]["id"] = records[0]["id"]
    (folder / "reid_raw.json").write_text(json.dumps(records))
    with pytest.raises(UserError, match="1 identities are in both train and test"):
        read(str(folder))


def test_a_person_whom_another_source_scores_is_not_trained_on(folder, records, tmp_path):
    draw_set(other := tmp_path / "other", [4, 1, 1], seed=1)
    tested = json.loads((other / "reid_raw.json").read_text())[-1]["file_path"]
    shutil.copy(other / "imgs" / tested, folder / "imgs" / records[0]["file_path"])
    sets, before = {"a": read(str(folder)), "b": read(str(other))}, read(str(folder))
    join(sets)
    others = [record for record in records if record["split"] == "train" and record["id"] != records[0]["id"]]
    assert sets["a"].train.captions == [caption for record in others for caption in record["captions"]]
    assert set(sets["a"].train.labels) == set(range(1, 12)) and sets["a"].fingerprint != before.fingerprint
    assert "1 people" in sets["a"].notes["left out of training"]


def test_two_official_sets_of_the_same_people_are_trained_on_and_not_scored(tmp_path, monkeypatch):
    for seed, (name, layout) in enumerate(annotations.LAYOUTS.items()):
        draw_set(tmp_path / layout.folder, [3, 1, 1], layout=name, seed=seed)
        counts = {split: tuple(each.values()) for split, each in read(str(tmp_path), name).notes.items()}
        monkeypatch.setitem(annotations.LAYOUTS, name, dataclasses.replace(layout, counts=counts))

    def scored(*names):
        join(sets := {name: read(str(tmp_path), name) for name in names})
        return [name for name, data in sets.items() if data.val or data.test]

    assert scored("cuhkpedes", "icfgpedes", "rstpreid") == ["cuhkpedes"]
    assert scored("cuhkpedes", "icfgpedes") == ["cuhkpedes", "icfgpedes"]
