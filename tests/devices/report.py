"""Runs the cases of cases.py on this machine's GPUs, and prints a table to paste into a report: make test-gpu

With `--device cpu` it runs the same without a GPU, and `--only PATTERN` takes the cases whose names match.
"""

import argparse
import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path[0] = str(TESTS)
os.environ |= {"PYTHONPATH": str(TESTS), "OMP_NUM_THREADS": "1"}
os.environ["PYTHONWARNINGS"] = (
    "ignore:resource_tracker"  # of the locks of each case's process, which is killed
)

import torch  # noqa: E402
from devices import cases  # noqa: E402
from harness import ROOT, in_a_fresh_process  # noqa: E402

PRECISIONS = {"float32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
MOST_BENCHMARK_SECONDS = 300
LOG = ROOT / "outputs/test-gpu.log"


def all_cases(device, count):
    """The slowest first. `count` is the most ranks."""
    turns, many, two = "virtual_devices=4", f"trainer.devices={count}", "trainer.devices=2"
    sharded = f"{two} trainer.fsdp=true"

    def case(title, name, *options):
        return f"{title}, {name}", cases.resumes_exactly, device, name, *options

    yield case("resume with compile", "toy", "compile=true")
    yield "CUDA graphs in 4 turns", cases.cuda_graphs_change_nothing, device, f"{turns} loader.batch_size=8"
    yield case("move from 2 ranks with 4 turns each to 1", "gpt of 50 MB", "virtual_devices=8", two)
    yield "code for DDP in 4 turns, against the CPU", cases.ddp_code_is_that_of_the_cpu, device
    yield case("move from 2 ranks with 2 turns each to 1", "gan", turns, two)
    yield case(
        "move from FSDP with a gather to 1 device", "retrieval", f"{turns} optimizer.fused=false", sharded
    )
    for name in ("gpt", "gpt of 50 MB", "bert"):
        yield case("move from FSDP to 1 device", name, f"{turns} optimizer.fused=false", sharded)
    if device == "cuda":  # on the CPU, a fused optimiser rounds by how a tensor is cut
        yield case("move from FSDP to 1 device with a fused optimiser", "gpt", turns, sharded)
    yield case("resume under FSDP", "gpt", sharded)
    yield case("resume under FSDP in bf16", "gpt", f"{sharded} {turns} trainer.precision=bf16-mixed")
    yield case("resume under FSDP with no validation", "gpt", f"{sharded} trainer.limit_val_batches=0")
    for name in ("retrieval", "timm", "gan"):
        yield case("resume on 2 ranks", name, two)
    for name in ("retrieval", "stid", "gpt", "timm", "bert"):
        yield case(f"move from {count} ranks to 1", name, turns, many)
    yield case("resume with loader workers", "retrieval", "loader.num_workers=2")
    yield case("resume with activation checkpointing", "gpt", "trainer.activation_checkpointing=true")
    for name in ("agcrn", "ddgcrn", "gan"):
        yield case("resume in float32", name)
    for name in ("retrieval", "stid", "gpt", "timm", "bert"):
        for label, precision in PRECISIONS.items():
            yield case(f"resume in {label}", name, f"trainer.precision={precision}")
            yield case(f"resume in {label} with 4 turns", name, f"trainer.precision={precision} {turns}")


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
    gpus = torch.cuda.device_count()
    if asked.device == "cuda" and not gpus:
        sys.exit(
            "torch finds no CUDA GPU here. For the same cases on the CPU: make test-gpu ARGS='--device cpu'"
        )
    count = 2 if asked.device == "cpu" else 4 if gpus == 1 else min(4, gpus)  # a lone GPU is shared
    chosen = [case for case in all_cases(asked.device, count) if re.search(asked.only, case[0])]
    # The models are tiny, so several cases share a GPU.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(12, os.cpu_count())) as pool:
        os.environ |= {f"SAMESTEP_{name}": f"{folder}/{name}" for name in ("OUTPUTS", "DATA", "CACHE")}
        LOG.parent.mkdir(exist_ok=True)
        with LOG.open("w", buffering=1) as log, contextlib.redirect_stdout(log):
            rows = list(pool.map(lambda case: outcome(*case), chosen))
        if re.search(asked.only, "benchmark"):
            rows += benchmark(asked.device)

    machine = f"{gpus} x {torch.cuda.get_device_name()}" if asked.device == "cuda" else platform.machine()
    print(f"{machine}, torch {torch.__version__}, Python {platform.python_version()}\n")
    for row in [("case", "result", "time"), ("---",) * 3, *rows]:
        print(f"| {' | '.join(row)} |")
    if any("FAILED" in result for _, result, _ in rows):
        sys.exit(f"\nThe cases' output is in {LOG}.")


if __name__ == "__main__":
    main()
