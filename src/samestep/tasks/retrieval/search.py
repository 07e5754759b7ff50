"""Search a gallery: python src/predict.py checkpoint=... query="a woman in a red coat" [gallery=DIR]"""

import logging
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.system.files import atomic_write
from samestep.tasks.retrieval.annotations import MAX_CAPTION_CHARACTERS
from samestep.tasks.retrieval.images import Images, digest
from samestep.tasks.retrieval.pictures import Tile, photo, sheet
from samestep.tasks.retrieval.text import CONTEXT_LENGTH, tokenize, tokenizer

log = logging.getLogger(__name__)

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
BATCH_SIZE = 64
MAX_PICTURED = 50


class Embedder(Protocol):
    """What a search needs of a model."""

    image_size: tuple[int, int]
    feature_width: int

    @property
    def device(self) -> torch.device: ...

    def embed_images(self, images: torch.Tensor) -> torch.Tensor: ...

    def embed_texts(self, tokens: torch.Tensor) -> torch.Tensor: ...


def answer(
    model: Embedder,
    data: Callable[[], Data],
    cache: Path,
    query: str | None,
    gallery: str | None,
    top: int,
    output: Path,
) -> None:
    query = _checked_query(query)
    if type(top) is not int or top < 1:
        raise UserError(f"top={top} should be a whole number, 1 or more.")
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise UserError(f"output={output} should end in .png, .jpg, .pdf or .svg.")
    if gallery is not None:
        images = _folder_gallery(Path(str(gallery)).expanduser(), model.image_size, leave_out=output)
    elif (test := data().test) is not None:
        if isinstance(test, dict):
            raise UserError(
                f"There are several test sets ({', '.join(test)}). Choose with dataset= or gallery=DIR."
            )
        images = test.images.resized(model.image_size)
    else:
        raise UserError("There is no test split to search. Give a folder: gallery=DIR.")

    features, readable = embed_gallery(model, images, cache)
    if not readable.any():
        raise UserError(f"No image in {images.folder} could be read. Give another folder: gallery=DIR.")
    if not readable.all():
        example = images.file(int(readable.argmin()))
        log.warning(
            f"Left out {np.count_nonzero(~readable):,} images that cannot be read, such as {example}."
        )
    with torch.inference_mode():
        text = model.embed_texts(torch.from_numpy(tokenize([query])).long().to(model.device))
    scores = features @ text[0].float().cpu().numpy()
    best = [index for index in np.argsort(-scores, kind="stable").tolist() if readable[index]][:top]

    print(f"rank  cosine  image (of {np.count_nonzero(readable):,})")
    for rank, index in enumerate(best, start=1):
        print(f"{rank:>4}  {scores[index]:>6.3f}  {images.file(index)}")
    tiles = [
        Tile(photo(images, i), f"{rank}: {scores[i]:.3f}")
        for rank, i in enumerate(best[:MAX_PICTURED], start=1)
    ]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        sheet([(query, tiles)]).savefig(output, dpi=100)
    except OSError as error:
        raise UserError(
            f"output={output} cannot be written: {error.strerror}. Choose another file."
        ) from None
    print(f"Picture: {output}")


def embed_gallery(model: Embedder, images: Images, cache: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each image's feature, and whether it could be read. Only new and changed files are encoded."""
    file = cache / f"gallery-{digest([str(images.folder.resolve()), images.size])}.npz"
    features = np.zeros((len(images), model.feature_width), np.float32)
    known = np.zeros(len(images), bool)
    # A missing or damaged file only means encoding again.
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as kept:
        place = {path: row for row, path in enumerate(kept["paths"].tolist())}
        rows = np.array([place.get(path, -1) for path in images.paths])
        features, known = (
            kept["features"][rows],
            (rows >= 0) & (kept["stamps"][rows] == images.stamps).all(axis=1),
        )
    todo, count_before = np.flatnonzero(~known), np.count_nonzero(known)
    console = Console(stderr=True)
    starts = range(0, len(todo), BATCH_SIZE)
    for start in track(
        starts, "Encoding images", console=console, transient=True, disable=not console.is_terminal
    ):
        batch = {}
        for index in todo[start : start + BATCH_SIZE].tolist():
            with suppress(UserError):
                batch[index] = images[index]
        if batch:
            with torch.inference_mode():
                embedded = model.embed_images(torch.from_numpy(np.stack([*batch.values()])).to(model.device))
            features[[*batch]], known[[*batch]] = embedded.float().cpu().numpy(), True
    if np.count_nonzero(known) > count_before:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with atomic_write(file) as out:
                np.savez(out, paths=images.paths, features=features, stamps=images.stamps * known[:, None])
        except OSError as error:
            log.warning(
                f"The gallery will be encoded again next time: cannot write {file} ({error.strerror})."
            )
    return features, known


def _checked_query(query: object) -> str:
    if query is None:
        raise UserError("""query= is missing. Say what to find, as in query="a red coat, blue jeans".""")
    if isinstance(query, list | dict) or not any(map(str.isalnum, str(query))):
        raise UserError(
            f"""query={query} should describe what to find, as in query="a red coat, blue jeans"."""
        )
    text = " ".join(str(query).split())
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise UserError(f"query is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
    if (count := len(tokenizer().encode(text))) > CONTEXT_LENGTH - 2:
        log.warning(f"The model reads the first {CONTEXT_LENGTH - 2} of the query's {count} tokens.")
    return text


def _folder_gallery(folder: Path, size: tuple[int, int], leave_out: Path) -> Images:
    paths, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        if here in visited:  # links may form a loop
            folders.clear()
            continue
        visited.add(here)
        # Hidden files include the "._" twins that macOS leaves beside images.
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = [
            name for name in sorted(names) if name.lower().endswith(SUFFIXES) and not name.startswith(".")
        ]
        if here == leave_out.parent.resolve() and leave_out.name in names:
            names.remove(leave_out.name)
        paths += [Path(parent, name).relative_to(folder).as_posix() for name in names]
    if not paths:
        raise UserError(f"gallery={folder} should be a folder with images in it ({', '.join(SUFFIXES)}).")
    return Images(folder, paths, size, cache=None)
