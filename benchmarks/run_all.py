"""Runs the benchmarks, and writes their rows of the table in docs/benchmarks.md.

python benchmarks/run_all.py [NAME...] [--curves TABLE...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MANUAL = Path(__file__).parents[1] / "docs/benchmarks.md"
HEAD = "| benchmark | what | sweepd | peer | ratio | target |\n|---|---|---|---|---|---|\n"
BENCHMARKS = {
    "overhead": [],
    "hook": [],
    "claims": [],
    "memory": [],
    "many_workers": [],
    "page": [],
    "training_loop": ["--rounds", "9"],
    "search": [],
    "races": [],
    "fusion": [],
    "fused_races": ["--seeds", "1"],
    "questions": [],
    "population": [],
}


def measure(name, *flags):
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *flags]
        subprocess.run(command, env=os.environ | {"BENCHMARK_FIGURES": figures.name}, check=True)
        return [json.loads(line) for line in figures]


def with_rows(page, name, rows):
    """The other benchmarks' rows stay."""
    before, _, rest = page.partition(HEAD)
    table, _, after = f"\n{rest}".partition("\n\n")
    lines = [line for line in table.splitlines() if line and _name_of(line) != name]
    lines += ["| " + " | ".join([f"[{name}](#{name})", *row]) + " |" for row in rows]
    lines.sort(key=lambda line: list(BENCHMARKS).index(_name_of(line)))
    return before + HEAD + "\n".join(lines) + "\n\n" + after


def _name_of(line):
    return line.removeprefix("| [").partition("]")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--curves", nargs="+", default=[], metavar="TABLE", help="for the search to be replayed on")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose among {', '.join(BENCHMARKS)}")
    for name in arguments.names or BENCHMARKS:
        rows = measure(name, *BENCHMARKS[name], *(arguments.curves if name == "search" else []))
        MANUAL.write_text(with_rows(MANUAL.read_text(), name, rows))


if __name__ == "__main__":
    main()
