"""Measure samestep beside the usual recipes: make bench, or python scripts/bench/run.py core traffic"""

import json
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from measure import Row, processor

from samestep.reporting import console

NO_SUITES = {"jobs", "measure", "run", "steps"}


def run(suite: str) -> list[Row]:
    console.configure(verbose=False)
    rows = []
    for row in import_module(suite).rows():
        print(*cells(row), sep="\t", file=sys.stderr, flush=True)
        rows.append(row)
    return rows


def cells(row: Row) -> list[object]:
    low, ratio, high = row.ratios()
    costs = [f"{np.median(each):.4g}" for each in (row.ours, row.baseline)]
    met = {True: "yes", False: "NO", None: ""}[row.met]
    return [row.name, *costs, row.unit, f"{ratio:.3g}", f"{low:.3g} to {high:.3g}", row.target, met]


if __name__ == "__main__":
    # Each other file here is a suite, so a task's benchmarks go when the task does.
    suites = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - NO_SUITES)
    # A process for each, so that none inherits another's heap and threads.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [row for own in pool.map(run, sys.argv[1:] or suites) for row in own]
    console.table(
        f"{os.cpu_count()} cores of {processor()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Lightning {pl.__version__}",
        ["work", "ours", "baseline", "unit", "ratio", "quartiles", "at most", "met"],
        map(cells, rows),
    )
    output = Path(os.environ.get("SAMESTEP_OUTPUTS", "outputs"), "bench.json")
    output.parent.mkdir(exist_ok=True)
    saved = [
        {**asdict(row), "ratios": row.ratios(), "met": row.met, "processor": processor()} for row in rows
    ]
    output.write_text(json.dumps(saved, indent=2, default=np.ndarray.tolist) + "\n")
