"""Find a set's folder and read its JSON, in the official layouts and the forms that other projects use."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from samestep.errors import UserError

MAX_FILE_BYTES = 2**30
MAX_CAPTION_CHARACTERS = 5_000

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
NO_CAPTION_ALL = (
    "caption_all.json cannot stand in for reid_raw.json: it has no splits, other ids and altered text. "
    "reid_raw.json is linked from the README of "
    "github.com/ShuangLI59/Person-Search-with-Natural-Language-Description."
)


@dataclass(frozen=True)
class Layout:
    folder: str
    files: tuple[str, ...]
    obtain: str
    counts: dict[str, tuple[int, int, int]]  # identities, images, captions
    origin: str | None = None  # the set whose people it shows, if another official one shows them too


LAYOUTS = {
    "cuhkpedes": Layout(
        "CUHK-PEDES",
        ("reid_raw.json",),
        "Its authors send it to academic users on request: see the README of "
        "github.com/ShuangLI59/Person-Search-with-Natural-Language-Description.",
        {"train": (11_003, 34_054, 68_126), "val": (1_000, 3_078, 6_158), "test": (1_000, 3_074, 6_156)},
    ),
    "icfgpedes": Layout(
        "ICFG-PEDES",
        ("ICFG-PEDES.json", "ICFG_PEDES.json"),
        "Its authors send it on request: see the README of github.com/zifyloo/SSAN.",
        {"train": (3_102, 34_674, 34_674), "test": (1_000, 19_848, 19_848)},
        "MSMT17",
    ),
    "rstpreid": Layout(
        "RSTPReid",
        ("data_captions.json",),
        "The README of github.com/NjtechCVLab/RSTPReid-Dataset links to it.",
        {"train": (3_701, 18_505, 37_010), "val": (200, 1_000, 2_000), "test": (200, 1_000, 2_000)},
        "MSMT17",
    ),
}


class Record(NamedTuple):
    split: str
    identity: str
    path: str  # below imgs/, with forward slashes
    captions: tuple[str, ...]


def find_folder(root: Path, layout: Layout | None) -> Path:
    """The folder that holds imgs/. Unpacking an archive often doubles its name."""
    places = [root / layout.folder, root / layout.folder / layout.folder] if layout else []
    places += [root, root / root.name]
    for place in places:
        if (place / "imgs").is_dir():
            return place
    name, file = (layout.folder, layout.files[0]) if layout else ("<root>", "<any name>.json")
    raise UserError(
        f"dataset.root={root}: found no imgs/ folder in {', '.join(map(str, dict.fromkeys(places)))}.\n"
        f"Expected {name}/imgs/ with {name}/{file} beside it. Set dataset.root to where that is.\n"
        + (layout.obtain if layout else "docs/retrieval.md describes the JSON file.")
    )


def find_files(folder: Path, layout: Layout | None) -> list[Path]:
    """The official file, or else one file per split; a user's own set may have one file of any name."""
    found = sorted(p for p in folder.iterdir() if p.suffix.lower() == ".json" and not p.name.startswith("."))
    usable = [path for path in found if path.name != "caption_all.json"]
    if layout:
        for name in layout.files:
            if (folder / name).is_file():
                return [folder / name]
    elif len(usable) == 1:
        return usable
    per_split = [path for path in usable if _split_in_name(path)]
    if per_split and len({_split_in_name(path) for path in per_split}) == len(per_split):
        return per_split
    raise UserError(
        f"{folder} should hold {layout.files[0] if layout else 'one JSON file'}, or one file per split, like "
        f"train.json and test.json, but has {', '.join(path.name for path in found) or 'no JSON file'}. "
        "Add it, or name the files to read: dataset.annotations=[a.json,b.json]."
        + (f"\n{NO_CAPTION_ALL}" if usable != found else "")
    )


def read_records(files: list[Path], images: Path) -> list[Record]:
    """Every record in file order. The content of `images`, the imgs/ folder, shows if a path is prefixed."""
    top_level = set(os.listdir(images))
    records = []
    for file in files:
        named_split = _split_in_name(file)
        entries = _load(file)
        # One file with every split in it may still be called train_test.json or my_test_set.json.
        if len(files) == 1 and any(isinstance(entry, dict) and "split" in entry for entry in entries):
            named_split = None
        for number, entry in enumerate(entries, start=1):
            try:
                if not isinstance(entry, dict):
                    raise ValueError("it should be an object with split, id, file_path and captions")
                split, path = _split(entry, named_split), _path(entry, top_level)
                records.append(Record(split, _identity(entry), path, _captions(entry)))
            except ValueError as error:
                raise UserError(f"{file}, record {number}: {error}\nThe record: {entry!r:.300}") from None
    return records


def _split_in_name(file: Path) -> str | None:
    named = {SPLITS[word] for word in re.split(r"[^a-z]+", file.stem.lower()) if word in SPLITS}
    return named.pop() if len(named) == 1 else None


def _load(file: Path) -> list[Any]:
    if file.name == "caption_all.json":
        raise UserError(f"{file}: {NO_CAPTION_ALL}")
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        # Given bytes, json detects UTF-8, UTF-16, UTF-32 and their byte-order marks, whatever the locale.
        entries = json.loads(file.read_bytes(), object_pairs_hook=_object)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not Unicode text (see byte {error.start}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} should be one JSON list with an object per image: {error}.") from None
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{file} should be one JSON list with an object per image, but is {entries!r:.80}")
    return entries


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for key, value in pairs:
        if entry.setdefault(key, value) is not value and entry[key] != value:
            raise ValueError(f"an object gives {key!r} twice, as {entry[key]!r:.80} and {value!r:.80}")
    return entry


def _field(entry: dict[str, Any], *names: str) -> Any:
    """The value under the first of a field's names; the names are in order of authority."""
    for name in names:
        if entry.get(name) is not None:
            return entry[name]
    raise ValueError(f"it has no {' or '.join(names)}.")


def _split(entry: dict[str, Any], named: str | None) -> str:
    if "split" not in entry:
        if named is None:
            raise ValueError(f"it has no split. Add one, or use one file per split. Note: {NO_CAPTION_ALL}")
        return named
    split = SPLITS.get(str(entry["split"]).strip().lower())
    if split is None:
        raise ValueError(f"unknown split {entry['split']!r:.80}. Use train, val or test.")
    if named not in (None, split):
        raise ValueError(f"its split is {split}, but the file's name says {named}.")
    return split


def _identity(entry: dict[str, Any]) -> str:
    identity = _field(entry, "id", "image_id")  # APTM's image_id is the person
    if isinstance(identity, float) and identity.is_integer():
        identity = int(identity)
    if type(identity) not in (int, str) or not (text := str(identity).strip()):
        raise ValueError(f"the id {identity!r:.80} should be a whole number or a name.")
    return str(int(text)) if re.fullmatch("[0-9]+", text) else text


def _path(entry: dict[str, Any], top_level: set[str]) -> str:
    path = _field(entry, "file_path", "img_path", "image")
    if not isinstance(path, str) or "\0" in path:
        raise ValueError(f"the image path {path!r:.80} is not a file name.")
    parts = [part for part in re.split(r"[/\\]", path.strip()) if part not in ("", ".")]
    if (
        ".." in parts
        or path.lstrip().startswith(("/", "\\"))
        or (":" in path and PureWindowsPath(path).drive)
    ):
        raise ValueError(f"the path {path!r:.200} leaves the image folder. Give it relative to imgs/.")
    if not parts:
        raise ValueError("its image path is empty.")
    if parts[0] not in top_level and "imgs" in parts[:-1]:
        parts = parts[parts.index("imgs") + 1 :]
    return "/".join(parts)


def _captions(entry: dict[str, Any]) -> tuple[str, ...]:
    captions = _field(entry, "captions", "caption")
    if isinstance(captions, str):
        captions = [captions]
    if not isinstance(captions, list) or not all(isinstance(caption, str) for caption in captions):
        raise ValueError("captions should be a text or a list of texts.")
    if not captions or not all(any(map(str.isalnum, caption)) for caption in captions):
        raise ValueError("it has an empty caption. Write one, or remove it.")
    if max(map(len, captions)) > MAX_CAPTION_CHARACTERS:
        raise ValueError(f"a caption is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
    return tuple(" ".join(caption.split()) for caption in captions)
