"""Runs the cases of cases.py on this machine's GPUs, and prints a table to paste into a report: make test-gpu

With `--device cpu` it runs the same without a GPU, and `--only WORD` takes the cases whose names have that word.
"""

import argparse
import contextlib
import io
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path[0] = str(TESTS)
os.environ |= {"PYTHONPATH": str(TESTS), "OMP_NUM_THREADS": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
os.environ["PYTHONWARNINGS"] = (
    "ignore:resource_tracker"  # of the locks of each case's process, which is killed
)

import torch  # noqa: E402
from devices import cases  # noqa: E402
from harness import ROOT, in_a_fresh_process  # noqa: E402

PRECISIONS = {"float32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
MOST_BENCHMARK_SECONDS = 300


def all_cases(device, count):
    """The slowest first."""
    yield "resume, toy, compile", cases.resumes_exactly, device, "toy", "compile=true"
    for name in ("agcrn", "ddgcrn"):
        yield f"resume, {name}, float32", cases.resumes_exactly, device, name
    for name in ("retrieval", "stid", "gpt", "timm", "bert"):
        if count > 1:
            yield f"move from {count} devices to 1, {name}", cases.moves_exactly, device, name, count
        for label, precision in PRECISIONS.items():
            for turns in ([], ["virtual_devices=4"]):
                title = f"resume, {name}, {label}{', 4 virtual devices' * bool(turns)}"
                yield title, cases.resumes_exactly, device, name, f"trainer.precision={precision}", *turns


def outcome(title, *case):
    began, result = time.monotonic(), "the same bits"
    try:
        in_a_fresh_process(*case)
    except Exception as error:
        last_line = (str(error).strip().splitlines() or [""])[-1]
        result = f"**FAILED** {type(error).__name__}: {last_line[:150]}".replace("|", "/")
        print(f"{title}: {error}", file=sys.stderr)
    print(f"{title}: {result}", file=sys.stderr)
    return title, result, f"{time.monotonic() - began:.0f} s"


def benchmark(device):
    line = [sys.executable, ROOT / "scripts/bench/steps.py", device]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            output, _ = process.communicate(timeout=MOST_BENCHMARK_SECONDS)
        except subprocess.TimeoutExpired:
            output = ""
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    rows = [
        (f"benchmark: {name}", ratio, "")
        for name, ratio in (each.split("\t") for each in output.splitlines())
    ]
    return rows + [("benchmark", "**FAILED**, or took too long", "")] * bool(process.returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", default="")
    asked = parser.parse_args()
    count = min(4, torch.cuda.device_count()) if asked.device == "cuda" else 2
    if not count:
        sys.exit(
            "torch finds no CUDA GPU here. For the same cases on the CPU: make test-gpu ARGS='--device cpu'"
        )
    chosen = [case for case in all_cases(asked.device, count) if asked.only in case[0]]
    # The models are tiny, so several cases share a GPU.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
        os.environ |= {f"SAMESTEP_{name}": f"{folder}/{name}" for name in ("OUTPUTS", "DATA", "CACHE")}
        with contextlib.redirect_stdout(io.StringIO()):
            rows = list(pool.map(lambda case: outcome(*case), chosen))
        if asked.only in "benchmark":
            rows += benchmark(asked.device)

    machine = f"{count} x {torch.cuda.get_device_name()}" if asked.device == "cuda" else platform.machine()
    print(f"{machine}, torch {torch.__version__}, Python {platform.python_version()}\n")
    for row in [("case", "result", "time"), ("---",) * 3, *rows]:
        print(f"| {' | '.join(row)} |")
    sys.exit(any("FAILED" in result for _, result, _ in rows))


if __name__ == "__main__":
    main()
