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

import pytorch_lightning as pl
import torch
from measure import Row, processor

from samestep.reporting import console

NO_SUITES = {"jobs", "measure", "run", "steps"}


def run(suite: str) -> list[Row]:
    console.configure(verbose=False)
    rows = []
    for row in import_module(suite).rows():
        print(f"{row.name}: {row.ratio:.2f}", file=sys.stderr, flush=True)
        rows.append(row)
    return rows


if __name__ == "__main__":
    # Each other file here is a suite, so a task's benchmarks go when the task does.
    suites = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - NO_SUITES)
    # A process for each, so that none inherits another's heap and threads.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [row for own in pool.map(run, sys.argv[1:] or suites) for row in own]
    console.table(
        f"{os.cpu_count()} cores of {processor()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Lightning {pl.__version__}",
        ["work", "ours", "baseline", "unit", "ratio", "target", "met"],
        (
            [
                *(row.name, f"{row.ours:.4g}", f"{row.baseline:.4g}", row.unit, f"{row.ratio:.3f}"),
                row.target and f"{'at most' if row.at_most else 'at least'} {row.target}",
                {True: "yes", False: "NO", None: ""}[row.met],
            ]
            for row in rows
        ),
    )
    output = Path(os.environ.get("SAMESTEP_OUTPUTS", "outputs"), "bench.json")
    output.parent.mkdir(exist_ok=True)
    saved = [{**asdict(row), "ratio": row.ratio, "met": row.met, "processor": processor()} for row in rows]
    output.write_text(json.dumps(saved, indent=2) + "\n")
