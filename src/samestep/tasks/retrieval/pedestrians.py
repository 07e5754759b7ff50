"""Draw people and describe them, so that there is a set to train on without asking anyone for it."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.system import leases
from samestep.tasks.retrieval.annotations import LAYOUTS
from samestep.tasks.retrieval.data import read

VERSION = 1  # raise it after changing the drawing, or sets drawn earlier will be reused
MAX_PEOPLE = 1_000_000

Colour = tuple[int, ...]
COLOURS = {
    "black": (28, 28, 32),
    "white": (238, 238, 234),
    "grey": (130, 132, 136),
    "red": (204, 36, 40),
    "orange": (240, 136, 30),
    "yellow": (238, 216, 52),
    "green": (44, 150, 68),
    "blue": (42, 84, 204),
    "purple": (128, 56, 168),
    "pink": (244, 150, 190),
    "brown": (112, 72, 40),
}
HAIR = {"black": (22, 20, 20), "brown": (104, 64, 34), "blond": (226, 196, 110), "grey": (176, 176, 180)}
SKIN = [(246, 212, 184), (226, 180, 140), (188, 136, 96), (128, 86, 58)]


@dataclass(frozen=True)
class Person:
    woman: bool
    skin: Colour
    build: float
    hair: str
    hair_colour: str
    top: str
    top_colour: str
    bottom: str
    bottom_colour: str
    shoe_colour: str
    bag: str | None
    bag_colour: str


def invent(rng: Random) -> Person:
    woman, colours = rng.random() < 0.5, list(COLOURS)
    return Person(
        woman=woman,
        skin=rng.choice(SKIN),
        build=rng.uniform(0.9, 1.15),
        hair="long" if rng.random() < (0.8 if woman else 0.1) else "short",
        hair_colour=rng.choice(list(HAIR)),
        top=rng.choice(["t-shirt", "jacket", "coat", "striped sweater"]),
        top_colour=rng.choice(colours),
        bottom=rng.choice(["trousers", "shorts", "skirt" if woman else "trousers"]),
        bottom_colour=rng.choice(colours),
        shoe_colour=rng.choice(["black", "white", "brown", "red", "blue"]),
        bag=rng.choice([None, "backpack", "handbag"]),
        bag_colour=rng.choice(colours),
    )


def describe(person: Person, rng: Random) -> str:
    """Like a witness: in any order, in varying words, and leaving details out."""
    noun = rng.choice(["woman", "lady", "person"] if person.woman else ["man", "guy", "person"])
    pronoun = "She" if person.woman else "He"
    bottom = rng.choice(["trousers", "pants"]) if person.bottom == "trousers" else person.bottom
    bottom = f"{person.bottom_colour} {bottom}"
    clothes = [_a(f"{person.top_colour} {person.top}"), _a(bottom) if person.bottom == "skirt" else bottom]
    if rng.random() < 0.8:
        clothes.append(f"{person.shoe_colour} {rng.choice(['shoes', 'sneakers'])}")
    if rng.random() < 0.25:
        rng.shuffle(clothes)
    verb = rng.choice(["wears", "is wearing", "is dressed in", "is walking in"])
    details = []
    if rng.random() < 0.8:
        details.append(f"has {person.hair} {person.hair_colour} hair")
    if person.bag and rng.random() < 0.9:
        details.append(f"{rng.choice(['carries', 'is carrying'])} {_a(f'{person.bag_colour} {person.bag}')}")
    rng.shuffle(details)
    caption = f"{rng.choice(['A', 'The', 'This'])} {noun} {verb} {', '.join(clothes[:-1])} and {clothes[-1]}."
    return f"{caption} {pronoun} {' and '.join(details)}." if details else caption


def _a(words: str) -> str:
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"


class Canvas:
    """Coordinates are in hundredths of the figure's height: x from its centre line, y from its top."""

    WIDTH, HEIGHT = 112, 288

    def __init__(self, rng: Random, build: float) -> None:
        self.image = Image.new("RGB", (self.WIDTH, self.HEIGHT), _dull(rng))
        self.pen = ImageDraw.Draw(self.image)
        for _ in range(rng.randint(2, 5)):  # doors, windows and posts
            x, y = rng.uniform(-20, self.WIDTH), rng.uniform(-20, 160)
            self.pen.rectangle((x, y, x + rng.uniform(6, 50), y + rng.uniform(20, 140)), _dull(rng))
        self.pen.rectangle((0, rng.uniform(160, 240), self.WIDTH, self.HEIGHT), _dull(rng))
        self.unit = rng.uniform(2.5, 2.75)
        self.across = self.unit * build * rng.choice([-1, 1])
        self.centre = self.WIDTH / 2 + rng.uniform(-6, 6)
        self.top = rng.uniform(0.2, 0.8) * (self.HEIGHT - 100 * self.unit)

    def _pixels(self, points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
        return [(self.centre + x * self.across, self.top + y * self.unit) for x, y in points]

    def polygon(self, colour: Colour, *points: tuple[float, float]) -> None:
        self.pen.polygon(self._pixels(points), colour)

    def line(self, colour: Colour, width: float, *points: tuple[float, float]) -> None:
        self.pen.line(self._pixels(points), colour, round(width * abs(self.across)), joint="curve")

    def blob(self, colour: Colour, x: float, y: float, width: float, height: float) -> None:
        (x0, y0), (x1, y1) = self._pixels([(x - width / 2, y - height / 2), (x + width / 2, y + height / 2)])
        corner = 0.4 * self.unit * min(width, height)
        self.pen.rounded_rectangle((min(x0, x1), y0, max(x0, x1), y1), corner, colour)


def _dull(rng: Random) -> Colour:
    grey = rng.randint(85, 195)
    return tuple(grey + rng.randint(-16, 16) for _ in range(3))


def photograph(person: Person, rng: Random) -> Image.Image:
    """The person in a new place, pose and light, at the small and varying size of a camera's crop."""
    canvas = Canvas(rng, person.build)
    from_behind = rng.random() < 0.35
    top, bottom, bag = (COLOURS[c] for c in (person.top_colour, person.bottom_colour, person.bag_colour))
    hair, shade = HAIR[person.hair_colour], tuple(c // 2 if max(top) > 100 else c + 90 for c in top)

    if person.bag == "backpack":
        canvas.blob(bag, -11, 30, 14, 24)
    for side in (-1, 1):
        stride = side * rng.uniform(3, 10)
        hip, knee, foot = (side * 4, 50), ((side * 5 + stride) / 2, 73), (stride, rng.uniform(91, 95))
        canvas.line(person.skin, 5.5, hip, knee, foot)
        if person.bottom != "skirt":
            canvas.line(bottom, 8, hip, knee, *([foot] if person.bottom == "trousers" else []))
        canvas.blob(COLOURS[person.shoe_colour], foot[0] + 1, foot[1] + 2, 10, 6.5)
    if person.bottom == "skirt":
        canvas.polygon(bottom, (-8, 48), (8, 48), (13, 76), (-13, 76))

    shoulder, hem = (8.5 if person.woman else 10), (62 if person.top == "coat" else 51)
    canvas.line(person.skin, 4, (0, 12), (0, 18))
    canvas.polygon(top, (-shoulder, 17), (shoulder, 17), (9.5, hem), (-9.5, hem))
    for side in (-1, 1):
        arm = [(side * shoulder, 18), (side * rng.uniform(11, 13), 34), (side * rng.uniform(10, 15), 49)]
        canvas.line(person.skin, 4, *arm)
        canvas.blob(person.skin, arm[2][0], 51, 4, 5)
        canvas.line(top, 5, *(arm[:2] if person.top == "t-shirt" else arm))
    if person.top == "striped sweater":
        for y in range(23, 50, 8):
            canvas.line(shade, 2.5, (-9, y), (9, y))
    elif person.top != "t-shirt":
        canvas.line(shade, 1.5, (0, 18), (0, hem))

    if person.bag == "backpack" and from_behind:
        canvas.blob(bag, -7, 31, 14, 22)
    elif person.bag == "backpack":
        canvas.line(bag, 2, (-6, 17), (-8, 38))
    elif person.bag == "handbag":
        canvas.line(bag, 1, (10, 55), (13, 48), (16, 55))
        canvas.blob(bag, 13, 60, 11, 13)

    canvas.blob(hair, 0, 6, 13, 12)
    if person.hair == "long":
        for x in (-5.5, 0, 5.5) if from_behind else (-5.5, 5.5):
            canvas.blob(hair, x, 15, 6, 22)
    if not from_behind:
        canvas.blob(person.skin, rng.uniform(-1.5, 1.5), 10, 8.5, 9.5)

    height = rng.randint(112, 160)
    small = canvas.image.resize((round(height * rng.uniform(0.36, 0.42)), height), Image.Resampling.BOX)
    light = rng.uniform(0.8, 1.12) * np.array([rng.uniform(0.95, 1.05) for _ in range(3)])
    grain = np.random.default_rng(rng.getrandbits(64)).integers(-6, 7, (small.height, small.width, 1))
    return Image.fromarray((np.asarray(small) * light + grain).clip(0, 255).astype(np.uint8))


def draw_set(folder: Path, identities: Sequence[int], layout: str = "cuhkpedes", seed: int = 0) -> None:
    """Write imgs/ and the JSON file of an official layout. `identities` counts train, val and test people."""
    _check(identities, seed)
    counts = zip(("train", "val", "test"), identities, strict=True)
    splits = [split for split, count in counts if split in LAYOUTS[layout].counts for _ in range(count)]
    records: list[dict[str, Any]] = []
    for number, split in enumerate(splits):
        rng = Random(f"{seed}/{number}")
        person = invent(rng)
        for shot in range(rng.randint(2, 4)):
            captions = [describe(person, rng) for _ in range(1 if layout == "icfgpedes" else 2)]
            path = {
                "cuhkpedes": f"cam_{'ab'[shot % 2]}/{number:05d}_{shot}.jpg",
                "icfgpedes": f"{split}/{number:04d}/{number:04d}_{shot:03d}.jpg",
                "rstpreid": f"{number:04d}_c{shot}_{shot:04d}.jpg",
            }[layout]
            file = folder / "imgs" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            photograph(person, rng).save(file, quality=90)
            key = "img_path" if layout == "rstpreid" else "file_path"
            identity = number + 1 if layout == "cuhkpedes" else number
            records.append({"split": split, "id": identity, key: path, "captions": captions})
    (folder / "imgs").mkdir(parents=True, exist_ok=True)
    (folder / LAYOUTS[layout].files[0]).write_text(json.dumps(records, indent=1), encoding="utf-8")


def drawn(root: str, identities: Sequence[int], seed: int, **options: Any) -> Data:
    """Draw the set below `root` unless it is there, then read it like a real one. `options` go to `read`."""
    _check(identities, seed)
    folder = Path(root).expanduser() / f"pedestrians-{'-'.join(map(str, identities))}-seed{seed}-v{VERSION}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with leases.turn(folder):
            if not folder.exists():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                draw_set(partial, identities, seed=seed)
                partial.rename(folder)
    return read(str(folder), **options)


def _check(identities: Sequence[int], seed: int) -> None:
    counts = identities if isinstance(identities, Sequence) else ()
    if len(counts) != 3 or not all(type(count) is int and 0 <= count <= MAX_PEOPLE for count in counts):
        raise UserError(
            f"dataset.identities={identities} should count the train, val and test people, such as "
            f"[800,50,100], with at most {MAX_PEOPLE:,} each."
        )
    if type(seed) is not int:
        raise UserError(f"dataset.seed={seed} should be a whole number.")
