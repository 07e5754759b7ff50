import json
import logging
import shutil

import numpy as np
import pytest

from samestep.errors import UserError
from samestep.tasks.retrieval import annotations
from samestep.tasks.retrieval.annotations import LAYOUTS
from samestep.tasks.retrieval.data import join, read
from samestep.tasks.retrieval.pedestrians import draw_set, drawn


def samples(data):
    return {
        name: [
            (pairs.labels[i], pairs.images.paths[pairs.image_of[i]], pairs.captions[i])
            for i in range(len(pairs))
        ]
        for name in ("train", "val", "test")
        if (pairs := getattr(data, name))
    }


def expected(records):
    """Straight from the official form, in which a split's ids are consecutive."""
    result, first = {}, {}
    for record in records:
        label = record["id"] - first.setdefault(record["split"], record["id"])
        path = record.get("file_path") or record["img_path"]
        result.setdefault(record["split"], []).extend((label, path, text) for text in record["captions"])
    return result


def save(folder, records, name="reid_raw.json", encoding="utf-8"):
    (folder / name).write_text(json.dumps(records, ensure_ascii=False), encoding=encoding)


def renamed(record, **names):
    return {names.get(key, key): value for key, value in record.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_official_layouts_from_the_folder_or_above(layout, tmp_path):
    folder = tmp_path / LAYOUTS[layout].folder
    draw_set(folder, [3, 2, 2], layout)
    records = json.loads((folder / LAYOUTS[layout].files[0]).read_text())
    for root in (folder, tmp_path):
        data = read(str(root), layout)
        assert samples(data) == expected(records)
        assert data.facts == {"num_identities": 3}
        assert (data.val is None) == (layout == "icfgpedes")


def test_both_spellings_of_icfg(tmp_path):
    draw_set(tmp_path, [2, 0, 2], "icfgpedes")
    before = read(str(tmp_path), "icfgpedes").fingerprint
    (tmp_path / "ICFG-PEDES.json").rename(tmp_path / "ICFG_PEDES.json")
    assert read(str(tmp_path), "icfgpedes").fingerprint == before


FORMS = {
    "img_path": lambda r: [renamed(r, file_path="img_path")],
    "imgs prefix": lambda r: [{**r, "file_path": "imgs/" + r["file_path"]}],
    "long prefix": lambda r: [{**r, "file_path": "./CUHK-PEDES/imgs/" + r["file_path"]}],
    "backslashes": lambda r: [{**r, "file_path": r["file_path"].replace("/", "\\")}],
    "split in capitals": lambda r: [{**r, "split": r["split"].upper()}],
    "validation": lambda r: [{**r, "split": r["split"].replace("val", "Validation")}],
    "ids as strings": lambda r: [{**r, "id": str(r["id"])}],
    "padded ids": lambda r: [{**r, "id": f"{r['id']:04d}"}],
    "ids as floats": lambda r: [{**r, "id": float(r["id"])}],
    "ids as names": lambda r: [{**r, "id": f"person{r['id']}"}],
    "ids with gaps": lambda r: [{**r, "id": 7 * r["id"] + 10**20}],
    "a record per caption": lambda r: [{**r, "captions": text} for text in r["captions"]],
    "unused keys": lambda r: [{**r, "processed_tokens": [["a"]], "image_id": 0}],
    "stray white space": lambda r: [{**r, "captions": [f" {text}\r\n" for text in r["captions"]]}],
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_official_samples(form, folder, drawn_folder, records):
    save(folder, [changed for record in records for changed in FORMS[form](record)])
    data = read(str(folder), "cuhkpedes")
    assert samples(data) == expected(records)
    assert data.fingerprint == read(str(drawn_folder), "cuhkpedes").fingerprint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings(encoding, folder, records):
    records[0]["captions"] = ["A café owner’s 红色 coat"]
    save(folder, records, encoding=encoding)
    assert samples(read(str(folder), "cuhkpedes")) == expected(records)


@pytest.mark.parametrize("pattern", ["{}.json", "{}_reid.json", "cuhk_{}.json"])
def test_one_file_per_split(pattern, folder, records):
    (folder / "reid_raw.json").rename(folder / "caption_all.json")
    for split in ("train", "val", "test"):
        own = [{k: v for k, v in r.items() if k != "split"} for r in records if r["split"] == split]
        if pattern.startswith("cuhk"):
            own = [renamed(r, file_path="image", captions="caption", id="image_id") for r in own]
        save(folder, own, pattern.format(split))
    assert samples(read(str(folder), "cuhkpedes")) == expected(records)


def test_rival_files_must_be_named(folder, records):
    (folder / "reid_raw.json").unlink()
    train = [record for record in records if record["split"] == "train"]
    save(folder, train, "cuhk_train.json")
    save(folder, train[:2], "icfg_train.json")
    with pytest.raises(UserError, match=r"cuhk_train.json, icfg_train.json.*dataset.annotations"):
        read(str(folder), "cuhkpedes")
    assert samples(read(str(folder), "cuhkpedes", annotations="cuhk_train.json")) == expected(train)


def test_doubled_folder(drawn_folder, records, tmp_path):
    shutil.copytree(drawn_folder, tmp_path / "CUHK-PEDES" / "CUHK-PEDES")
    for root in (tmp_path, tmp_path / "CUHK-PEDES"):
        assert samples(read(str(root), "cuhkpedes")) == expected(records)


def test_an_own_set_has_any_file_name_and_may_be_for_testing_only(folder, records):
    (folder / "reid_raw.json").rename(folder / "my_test_people.json")
    assert samples(read(str(folder))) == expected(records)
    test = [record for record in records if record["split"] == "test"]
    save(folder, test, "my_test_people.json")
    assert samples(read(str(folder))) == expected(test)


def test_another_official_set_is_not_taken_for_this_one(drawn_folder):
    with pytest.raises(UserError, match=r"data_captions\.json"):
        read(str(drawn_folder), "rstpreid")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"split": "query"}, "unknown split 'query'"),
        ({"captions": ["A man.", " "]}, "empty caption"),
        ({"captions": []}, "empty caption"),
        ({"captions": [["a", "man"]]}, "list of texts"),
        ({"captions": "a" * 5001}, "limit of 5,000"),
        ({"file_path": "../reid_raw.json"}, "leaves the image folder"),
        ({"file_path": "cam_a\\..\\..\\x.jpg"}, "leaves the image folder"),
        ({"file_path": "/data/imgs/x.jpg"}, "leaves the image folder"),
        ({"file_path": "C:\\data\\x.jpg"}, "leaves the image folder"),
        ({"file_path": None}, "no file_path"),
        ({"id": 1.5}, "whole number"),
        ({"id": True}, "whole number"),
    ],
)
def test_a_bad_record_is_refused_with_its_number_and_the_cause(change, cause, folder, records):
    records[4].update(change)
    save(folder, records)
    with pytest.raises(UserError, match=f"reid_raw.json, record 5: .*{cause}"):
        read(str(folder), "cuhkpedes")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "one JSON list"),
        (b"[]", "one JSON list"),
        (b'{"train": []}', "one JSON list"),
        (b'[{"id": 1,', "line 1 column"),
        (b"[" * 100_000, "one JSON list"),
        (b'[{"id": 1, "id": 2}]', "'id' twice"),
        ('[{"captions": "café"}]'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(content, cause, folder):
    (folder / "reid_raw.json").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(str(folder), "cuhkpedes")


def test_a_file_past_the_limit_is_not_read(folder):
    with (folder / "reid_raw.json").open("wb") as file:
        file.truncate(annotations.MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match="limit of 1 GiB"):
        read(str(folder), "cuhkpedes")


@pytest.mark.parametrize("name", ["caption_all.json", "reid_raw.json"])
def test_caption_all_is_refused_under_any_name(name, folder, records):
    (folder / "reid_raw.json").unlink()
    save(folder, [{k: v for k, v in record.items() if k != "split"} for record in records], name)
    with pytest.raises(UserError, match=r"caption_all\.json cannot stand in for reid_raw\.json"):
        read(str(folder), "cuhkpedes")


def test_a_missing_set_says_where_what_and_how(tmp_path):
    with pytest.raises(UserError) as error:
        read(str(tmp_path), "cuhkpedes")
    for part in (str(tmp_path / "CUHK-PEDES"), "imgs/", "reid_raw.json", "on request"):
        assert part in str(error.value)


def test_missing_images_are_counted_by_folder(folder):
    count = len(list((folder / "imgs/cam_b").iterdir()))
    shutil.rmtree(folder / "imgs/cam_b")
    (folder / "imgs/cam_a/00000_0.jpg").unlink()
    with pytest.raises(UserError, match=f"{count} in cam_b/, 1 in cam_a/"):
        read(str(folder), "cuhkpedes")


def test_table_and_warnings(folder, records, caplog):
    caplog.set_level(logging.INFO, "samestep")
    train = [record for record in records if record["split"] == "train"]
    read(str(folder))
    assert f"train 12 {len(train)} {2 * len(train)}" in " ".join(caplog.text.split())
    assert "WARNING" not in caplog.text
    records[-1]["id"] = 1
    save(folder, records)
    read(str(folder), "cuhkpedes")
    assert "not the official counts" in caplog.text
    assert "1 identities are in both train and test" in caplog.text


def test_the_fingerprint_follows_records_and_the_revision_follows_images(folder, records):
    before = read(str(folder))
    shutil.copy(folder / "imgs" / records[1]["file_path"], folder / "imgs" / records[0]["file_path"])
    mended = read(str(folder))
    assert mended.fingerprint == before.fingerprint
    assert mended.revision != before.revision
    records[-1]["captions"][0] += " Smiling."
    save(folder, records)
    assert read(str(folder)).fingerprint != before.fingerprint


def test_join_keeps_identities_apart(drawn_folder):
    sets = {name: read(str(drawn_folder)) for name in "ab"}
    assert join(sets) == {"num_identities": 24}
    assert np.array_equal(sets["b"].train.labels, sets["a"].train.labels + 12)
    assert sets["a"].train.labels.max() == 11


def test_the_drawn_set_depends_on_its_seed_alone(tmp_path):
    (tmp_path / "b/pedestrians-3-1-1-seed0-v1.partial/imgs").mkdir(parents=True)  # left by a kill
    a, b, other = (drawn(str(tmp_path / at), [3, 1, 1], seed) for at, seed in [("a", 0), ("b", 0), ("a", 1)])
    assert a.fingerprint == b.fingerprint != other.fingerprint
    assert np.array_equal(a.test.images[0], b.test.images[0])
