"""The suites' rows for a training step on one device, for `make test-gpu`: python scripts/bench/steps.py cuda"""

import sys

import core
import numpy as np
import virtual

from samestep.reporting import console

if __name__ == "__main__":
    console.configure(verbose=False)
    device = sys.argv[1]
    for row in (core.step(1024, 1.05, device), *virtual.turns_on(device)):
        print(f"{row.name}\t{row.ratio:.2f} (at most {row.target}), {1000 * np.median(row.ours):.1f} ms")
