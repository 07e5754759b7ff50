"""A folder of images and a JSON file, as training and evaluation sets of image-caption pairs."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.data.splits import Data, Split
from samestep.errors import UserError
from samestep.system import earlier_defaults
from samestep.system.devices.rows import Rows
from samestep.tasks.retrieval.annotations import (
    LAYOUTS,
    Layout,
    Record,
    find_files,
    find_folder,
    read_records,
)
from samestep.tasks.retrieval.images import Images, digest
from samestep.tasks.retrieval.overlap import keep_scored_people_out, overlap_within
from samestep.tasks.retrieval.text import mask_tokens, tokenize
from samestep.tasks.retrieval.transforms import ERASE_ATTEMPTS, erase, flip_and_shift

log = logging.getLogger(__name__)


class Pairs(Split):
    """One split's image-caption pairs, in file order. An image that several records name is held once."""

    drawn_from: tuple[str, str] | None = None  # where an official set has its people from, and its own name

    def __init__(
        self, records: list[Record], folder: Path, size: tuple[int, int], cache: Path | None
    ) -> None:
        # Numbering people in the order of their ids keeps the rows of IRRA's classifier.
        self.identities = sorted({record.identity for record in records}, key=_natural)
        label = {identity: number for number, identity in enumerate(self.identities)}
        image: dict[tuple[str, str], int] = {}
        pairs = [
            (label[record.identity], image.setdefault((record.path, record.identity), len(image)))
            for record in records
            for _ in record.captions
        ]
        self.labels, self.image_of = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        self.images = Images(folder, [path for path, _ in image], size, cache)
        self.captions = [caption for record in records for caption in record.captions]
        self.tokens = tokenize(self.captions)
        # Handing small cached images over from a worker costs more than loading them.
        self.in_memory = cache is not None and size[0] * size[1] <= 128 * 64

    def __len__(self) -> int:
        return len(self.captions)

    def describe(self, index: int) -> str:
        return str(self.images.file(self.image_of[index]))

    def prepare_data(self) -> None:
        self.images.build_cache()


class TrainingPairs(Pairs):
    augment = True  # without it, images are only flipped

    def leave_out(self, labels: np.ndarray) -> None:
        kept = np.flatnonzero(~np.isin(self.labels, labels))
        self.labels, self.image_of, self.tokens = self.labels[kept], self.image_of[kept], self.tokens[kept]
        self.captions = [self.captions[index] for index in kept]

    def load_batch(self, indices: np.ndarray, rows: Rows) -> dict[str, Tensor]:
        size = self.images.size
        border = round(10 * size[1] / 128) if self.augment else 0
        images = flip_and_shift(
            (self.images[i] for i in self.image_of[indices]), size, rows.uniform(3), border
        )
        tokens = self.tokens[indices].astype(np.int64)
        masked_tokens, to_guess = mask_tokens(tokens, rows.uniform(tokens.shape[1], 3))
        if self.augment:
            erase(images, rows.uniform(3 + 2 * ERASE_ATTEMPTS))
        return _tensors(
            images=images,
            tokens=tokens,
            masked_tokens=masked_tokens,
            to_guess=to_guess,
            identity=self.labels[indices],
        )


class EvaluationPairs(Pairs):
    """Every caption is a query. An image joins the gallery with its first caption, and is blank after."""

    def __init__(
        self, records: list[Record], folder: Path, size: tuple[int, int], cache: Path | None
    ) -> None:
        super().__init__(records, folder, size, cache)
        self.in_gallery = np.zeros(len(self), bool)
        self.in_gallery[np.unique(self.image_of, return_index=True)[1]] = True

    def load_batch(self, indices: np.ndarray, rows: Rows) -> dict[str, Tensor]:
        in_gallery = self.in_gallery[indices]
        images = np.zeros((len(indices), 3, *self.images.size), np.uint8)
        for row in np.flatnonzero(in_gallery):
            images[row] = self.images[self.image_of[indices[row]]]
        return _tensors(images=images, tokens=self.tokens[indices].astype(np.int64), in_gallery=in_gallery)


def read(
    root: str,
    layout: str | None = None,
    annotations: str | Sequence[str] | None = None,
    image_size: Sequence[int] = (384, 128),
    augment: bool = True,
    cache: str | None = None,
    allow_overlap: bool = False,
) -> Data:
    """Read the official set named by `layout`, or a user's own. `annotations` names its JSON files."""
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"dataset.layout={layout} is unknown. Use {', '.join(LAYOUTS)} or null.")
    official = LAYOUTS[layout] if layout else None
    folder = find_folder(Path(str(root)).expanduser(), official)
    names = [annotations] if isinstance(annotations, str) else annotations
    files = [folder / Path(name).expanduser() for name in names] if names else find_files(folder, official)
    records = read_records(files, folder / "imgs")
    by_split = {
        name: [record for record in records if record.split == name] for name in ("train", "val", "test")
    }
    where = (folder / "imgs", check_image_size(image_size), Path(cache).expanduser() if cache else None)
    train = TrainingPairs(by_split["train"], *where)
    train.augment = augment
    held_out = {name: EvaluationPairs(by_split[name], *where) for name in ("val", "test") if by_split[name]}
    splits: dict[str, Pairs] = {"train": train, **held_out}
    _refuse_missing(folder / "imgs", [pairs.images for pairs in splits.values()])
    counts = {name: (len(pairs.identities), len(pairs.images), len(pairs)) for name, pairs in splits.items()}
    _show_counts(folder, counts, official)
    # A copy that lacks some records is still that set. A few drawn people in its layout are not.
    if official and official.origin and 2 * counts["train"][0] > official.counts["train"][0]:
        for pairs in splits.values():
            pairs.drawn_from = official.origin, official.folder
    overlap = overlap_within(splits, is_allowed=bool(official) or allow_overlap or earlier_defaults.apply())
    samples = {
        name: (pairs.labels.tolist(), pairs.image_of.tolist(), pairs.images.paths, pairs.captions)
        for name, pairs in splits.items()
    }
    sizes = [pairs.images.file_sizes.tolist() for pairs in splits.values()]
    contents = [pairs.images.contents.tolist() for pairs in splits.values()]
    return Data(
        train=train,
        val=held_out.get("val"),
        test=held_out.get("test"),
        facts={"num_identities": len(train.identities)},
        fingerprint=digest(samples),
        revision=f"{digest(sizes)}+{digest(contents)}",
        notes={
            name: dict(zip(("identities", "images", "captions"), count, strict=True))
            for name, count in counts.items()
        }
        | ({"overlap": overlap} if overlap else {}),
    )


def join(sets: dict[str, Data]) -> dict[str, int]:
    """Keep the people of several sets apart, for one classifier over all, and train on none who is scored."""
    if not earlier_defaults.apply():
        keep_scored_people_out(sets)
    total = 0
    for data in sets.values():
        data.train.labels += total
        total += data.facts["num_identities"]
    return {"num_identities": total}


def check_image_size(size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence) or len(size) != 2 or not all(type(n) is int and n > 0 for n in size):
        raise UserError(f"model.image_size={size} should be a height and a width, such as [384,128].")
    return size[0], size[1]


def _tensors(**arrays: np.ndarray) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _natural(identity: str) -> tuple[list[str | int], str]:
    parts = re.split("([0-9]+)", identity)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], identity


def _refuse_missing(folder: Path, sets: Iterable[Images]) -> None:
    missing = sorted(
        {images.paths[i] for images in sets for i in np.flatnonzero(images.file_sizes < 0).tolist()}
    )
    if missing:
        by_folder = Counter(path.split("/")[0] if "/" in path else "." for path in missing)
        counted = ", ".join(f"{count:,} in {name}/" for name, count in by_folder.most_common(10))
        raise UserError(
            f"{folder} lacks {len(missing):,} of its images: {counted}{', ...' * (len(by_folder) > 10)}. "
            f"The first is {missing[0]}. Complete the copy, or take their records out of the JSON file."
        )


def _show_counts(folder: Path, counts: dict[str, tuple[int, int, int]], official: Layout | None) -> None:
    lines = [f"{name:<7}{a:>11,}{b:>9,}{c:>10,}" for name, (a, b, c) in counts.items()]
    log.info("\n".join([str(folder), "split   identities   images  captions", *lines]))
    if official and counts != official.counts:
        expected = "; ".join(f"{name} {a:,} / {b:,} / {c:,}" for name, (a, b, c) in official.counts.items())
        log.warning(
            f"These are not the official counts of {official.folder} ({expected}), "
            "so results cannot be compared with published ones."
        )
