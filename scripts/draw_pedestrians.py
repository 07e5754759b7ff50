"""Draw a set in an official layout: python scripts/draw_pedestrians.py data --layout rstpreid"""

import argparse
from pathlib import Path

from samestep.errors import UserError
from samestep.tasks.retrieval.annotations import LAYOUTS
from samestep.tasks.retrieval.pedestrians import draw_set


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the set's folder is made in here; use it as dataset.root")
    parser.add_argument("--layout", choices=LAYOUTS, default="cuhkpedes")
    parser.add_argument(
        "--identities",
        type=int,
        nargs=3,
        default=[200, 20, 100],
        metavar=("TRAIN", "VAL", "TEST"),
        help="people per split, each with 2 to 4 images; icfgpedes has no val split",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = args.root / LAYOUTS[args.layout].folder
    if folder.exists():
        parser.error(f"{folder} exists, and may be the real set. Choose another root.")
    try:
        draw_set(folder, args.identities, args.layout, args.seed)
    except UserError as error:
        parser.error(str(error))
    print(folder)


if __name__ == "__main__":
    main()
