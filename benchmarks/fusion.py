"""A grid of 32 trials with `fuse: auto`, beside the same sweep without it, Optuna, and its bare matrix products.

    python benchmarks/fusion.py [CASE...] [--epochs N]

Each side is a fresh process on one core, timed from its launch to its exit.
"""

import argparse
import json
import os
import queue
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import TRIALS, figure
from races import run

GRID = {"lr": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 2e-3, 3e-3, 1e-2], "weight_decay": [0, 0.01, 0.1, 1.0]}
CASES = {  # what each is called, its model, its epochs of 64 steps, and its target
    "mlp": ("A small MLP", "mlp", 100, "4x"),
    "wide": ("An MLP too wide to gain", "wide", 6, "0.95x"),
    "cnn": ("A small CNN with BatchNorm", "cnn", 25, ""),
    "transformer": ("A small transformer", "transformer", 25, ""),
    "short": ("The small MLP, for a fifth of the steps", "mlp", 20, ""),
}


def with_sweepd(core, model, epochs, fuse):
    """Returns the seconds, each configuration's loss, and the size of the first group."""
    with tempfile.TemporaryDirectory() as folder:
        sweep = {"run": f"{TRIALS}/fusable.py:train", "code": str(TRIALS), "parameters": GRID, "fuse": fuse}
        sweep |= {"search": "grid", "pruner": "none", "env": {"MODEL": model, "EPOCHS": epochs}}
        (file := Path(folder, "sweep.json")).write_text(json.dumps(sweep))
        home, started = ["--home", folder, "--db", f"{folder}/db"], time.monotonic()
        name = json.loads(run(core, "-m", "sweepd", "run", file, "--json", *home))["id"]
        seconds = time.monotonic() - started
        trials = json.loads(run(core, "-m", "sweepd", "trials", name, "--json", *home))
        size = re.search(rb"fused group of (\d+)", run(core, "-m", "sweepd", "logs", name, 0, *home))
    return seconds, {str(trial["params"]): trial["value"] for trial in trials}, int(size[1]) if size else 1


def measure(cores, name, epochs):
    title, model, usual_epochs, target = CASES[name]
    core, epochs = cores.get(), epochs or usual_epochs
    try:
        (fused, losses, size), (singly, expected, _) = (with_sweepd(core, model, epochs, it) for it in ("auto", False))
        started = time.monotonic()
        run(core, TRIALS / "fusable.py", "optuna", model, epochs, json.dumps(GRID))
        optuna = time.monotonic() - started
        limit = float(run(core, TRIALS / "fusable.py", "products", model, epochs, json.dumps(GRID)))
    finally:
        cores.put(core)
    gaps = [abs(losses[key] / expected[key] - 1) for key in expected]
    how = f"in groups of {size}" if size > 1 else "singly, by its own choice"
    return (
        f"{title}: 32 trials of {64 * epochs:,} steps",
        f"{fused:.0f} s, {how}; losses differ by typically {statistics.median(gaps):.0e}, and at most {max(gaps):.0e}",
        f"Without `fuse`: {singly:.0f} s; Optuna: {optuna:.0f} s; the products alone: {limit:.1f} s",
        f"{singly / fused:.2f}x sooner; {optuna / fused:.2f}x Optuna's speed; {fused / limit:.1f} times the limit",
        target,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--epochs", type=int)
    options, cores = parser.parse_args(), queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        for row in pool.map(lambda name: measure(cores, name, options.epochs), options.names or CASES):
            figure(*row)


if __name__ == "__main__":
    main()
