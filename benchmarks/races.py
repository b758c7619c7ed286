"""Live sweeps by wall time, with every overhead, beside Optuna's TPE with ASHA on the same trainings.

    python benchmarks/races.py [TASK...] [--seeds 2]

Each side is a fresh process on one core, timed from its launch to its exit. Optuna trains in its own process with its
study in memory, which is its fastest way, and runs on for three times as long. The regret of a loss is the logarithm
of its ratio to the best that is known, from the task's recorded table or from any race.
"""

import argparse
import json
import math
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from curves import Table, compare
from harness import TRIALS, figure
from record import FOLDER, record
from trials.spaces import CONFIRMATION, SPACES

BUDGETS = (5, 10, 20)  # `budget.time`, in trainings of the task's middle configuration
SIDES = [*(f"{budget} trainings" for budget in BUDGETS), "the default budget"]


def run(core, *command):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = ["taskset", "-c", str(core), sys.executable, *map(str, command)]
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def with_sweepd(core, name, seed, budget):
    with tempfile.TemporaryDirectory() as folder:
        sweep = {"run": f"{TRIALS}/tasks.py:train", "code": str(TRIALS), "parameters": SPACES[name]}
        file = Path(folder, "sweep.json")
        file.write_text(json.dumps({**sweep, "env": {"TASK": name}, "seed": seed, **budget}))
        started = time.time()
        result = json.loads(run(core, "-m", "sweepd", "run", file, "--json", "--home", folder, "--db", f"{folder}/db"))
        return time.time() - started, result["best"]["value"]


def race(cores, table, seed, keys):
    """sweepd's wall time and loss for each budget, and the time and loss of each trial that Optuna finished."""
    core = cores.get()
    try:
        budgets = [*({"budget": {"time": round(each * table.typical_seconds, 1)}} for each in BUDGETS), {}]
        own, started = [with_sweepd(core, table.name, seed, budget | keys) for budget in budgets], time.time()
        lines = run(core, TRIALS / "with_optuna.py", table.name, seed, started + 3 * max(own)[0]).splitlines()
    finally:
        cores.put(core)
    result = {
        "task": table.name,
        **keys,
        "sweepd": own,
        "optuna": [[at - started, loss] for at, loss in map(json.loads, lines)],
    }
    with (FOLDER / "races.jsonl").open("a") as file:
        print(json.dumps(result), file=file)
    return result


def summarize(tables, results):
    regrets = {}  # by task, and then by race, by budget, and for sweepd, Optuna and Optuna with three times the time
    for name, table in tables.items():
        races = [each for each in results if each["task"] == name]
        best = min(table.finals.min(), *(loss for each in races for _, loss in each["sweepd"] + each["optuna"]))

        def regret(points, seconds, table=table, best=best):
            return table.regret(min((loss for at, loss in points if at <= seconds), default=math.inf), best)

        regrets[name] = [
            [
                [table.regret(loss, best), *(regret(each["optuna"], n * wall) for n in (1, 3))]
                for wall, loss in each["sweepd"]
            ]
            for each in races
        ]

    def row(what, names, places):
        runs = [[[race[place] for race in regrets[name]] for place in places] for name in names if name in regrets]
        if runs:
            same, triple = (compare(runs, peer) for peer in (1, 2))
            figure(
                f"Live regret over Optuna's, {what}", f"{same} at equal time", f"{triple} with 3x the time for Optuna"
            )

    timed = range(len(BUDGETS))
    row("over all tasks and time budgets", tables, timed)
    for place, side in enumerate(SIDES):
        row(f"with {side}", tables, [place])
    row("on the confirmation tasks alone", CONFIRMATION, timed)
    by_task = (f"{name} {compare([[*zip(*regrets[name], strict=True)][: len(BUDGETS)]], 1)}" for name in tables)
    figure("The same at equal time, by task", "<br>".join(by_task))


def main(**keys):
    """`keys` go into each sweep file."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(SPACES))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=100)
    options, cores = parser.parse_args(), queue.Queue()
    tables = {name: Table(record(name)) for name in options.names or SPACES}
    for core in os.sched_getaffinity(0):
        cores.put(core)
    # Each task has its own seeds, or all would be searched from the same first points.
    runs = [table for _ in range(options.seeds) for table in tables.values()]
    with ThreadPoolExecutor(cores.qsize()) as pool:
        results = [
            *pool.map(
                lambda table, seed: race(cores, table, seed, keys), runs, range(options.first_seed, 10**9)[: len(runs)]
            )
        ]
    summarize(tables, results)


if __name__ == "__main__":
    main()
