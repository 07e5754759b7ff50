"""Figures for the report and for search results. Matplotlib is imported on use, as it is slow to load."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from samestep.tasks.retrieval.data import EvaluationPairs
from samestep.tasks.retrieval.images import Images, decode
from samestep.tasks.retrieval.text import MASK_TEXT, tokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RIGHT, WRONG = "#1a7f37", "#cf222e"
COLUMNS = 10


class Tile(NamedTuple):
    image: np.ndarray  # [3, height, width]
    label: str = ""
    colour: str | None = None


def photo(images: Images, index: int) -> np.ndarray:
    """From the file, as the model's own size may be too small to look at."""
    width, height = _tile_size(*images.size)
    return decode(images.file(index), (round(100 * height), round(100 * width)))


def _tile_size(height: int, width: int) -> tuple[float, float]:
    """Width and height in inches: a standing person's, or else in the shape that the model sees."""
    return (0.8, 2.4) if height >= 2 * width else (1.4, 1.4 * height / width)


def sheet(sections: Sequence[tuple[str, Sequence[Tile]]]) -> "Figure":
    """Rows of images under headings. The texts are users', so `$` is no formula."""
    from matplotlib.figure import Figure

    rows = [
        (textwrap.wrap(heading, 110, max_lines=4) if start == 0 else [], tiles[start : start + COLUMNS])
        for heading, tiles in sections
        for start in range(0, len(tiles), COLUMNS)
    ]
    tile_width, tile_height = _tile_size(*rows[0][1][0].image.shape[1:])
    heights = [0.15 + 0.18 * len(lines) + tile_height + 0.35 for lines, _ in rows]
    width, height = 0.1 + COLUMNS * (tile_width + 0.1), sum(heights)
    figure = Figure(figsize=(width, height))
    top = height
    for (lines, tiles), row_height in zip(rows, heights, strict=True):
        figure.text(0.1 / width, (top - 0.08) / height, "\n".join(lines), va="top", size=10, parse_math=False)
        top -= row_height
        for column, tile in enumerate(tiles):
            left = 0.1 + column * (tile_width + 0.1)
            axes = figure.add_axes(
                (left / width, (top + 0.35) / height, tile_width / width, tile_height / height)
            )
            axes.imshow(tile.image.transpose(1, 2, 0))
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel(tile.label, size=7, color=tile.colour or "black", labelpad=3, parse_math=False)
            for spine in axes.spines.values():
                spine.set(color=tile.colour or "none", linewidth=3)
    return figure


def ranked_queries(
    chosen: np.ndarray, queries: np.ndarray, gallery: np.ndarray, dataset: EvaluationPairs
) -> "Figure":
    """For each chosen query: the image that it describes, then the gallery's best matches."""
    gallery_labels = dataset.labels[dataset.in_gallery]
    sections = []
    for query in chosen.tolist():
        tiles = [Tile(photo(dataset.images, dataset.image_of[query]), "described")]
        best = np.argsort(-(gallery @ queries[query]), kind="stable")[: COLUMNS - 1].tolist()
        for rank, image in enumerate(best, start=1):
            word, colour = (
                ("right", RIGHT) if gallery_labels[image] == dataset.labels[query] else ("wrong", WRONG)
            )
            tiles.append(Tile(photo(dataset.images, image), f"{rank}: {word}", colour))
        sections.append((dataset.captions[query], tiles))
    return sheet(sections)


def training_batch(images: np.ndarray, tokens: np.ndarray) -> "Figure":
    words = tokenizer().decode(tokens[0], skip_special_tokens=True).replace(MASK_TEXT, "___")
    return sheet([(f"The first image's caption: {words}", [Tile(image) for image in images[: 2 * COLUMNS]])])
