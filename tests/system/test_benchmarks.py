"""The benchmarks run, at a small size."""

import json
import math
import re
import runpy
import subprocess
import sys

import pytest

from support import ROOT, find_tool
from warm_start import Popen

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _warm_starts(monkeypatch):
    """The times mean nothing at this size, so the benchmarks need not pay for their imports."""
    monkeypatch.setattr(subprocess, "Popen", Popen)


@pytest.mark.parametrize("seconds", [{}, {"seconds": 2}])
def test_the_replay_runs_on_any_table(tmp_path, seconds):
    rates = [10 ** (-5 + step / 8) for step in range(41)]
    rows = [
        {
            "params": {"lr": lr, "kind": kind},
            **seconds,
            "curve": [
                None if lr > 0.1 else math.log10(lr / 0.02) ** 2 + len(kind) / 3 + 1 / point for point in range(1, 28)
            ],
        }
        for lr in rates
        for kind in ("a", "bb", "ccc")
    ]
    parameters = {"lr": {"min": 1e-5, "max": 1, "log": True}, "kind": ["a", "bb", "ccc"]}
    (tmp_path / "bowl.json").write_text(json.dumps({"name": "bowl", "parameters": parameters, "rows": rows}))
    flags = ["--only-these", "--seeds", "2", "--parts", "time,ablation", "--processes", "1"]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/search.py", tmp_path / "bowl.json", *flags], text=True
    )
    scores = [float(score) for score in re.findall(r"([\d.]+) ±", printed)]
    assert len(scores) == (18 if seconds else 4)
    assert seconds or scores[1] < 2


@pytest.mark.frameworks
def test_the_page_benchmark_opens_both_pages_and_keeps_a_spike_among_a_million_points():
    find_tool("chromium")
    flags = ["--trials", "40", "--repeats", "1", "--load-seconds", "1"]
    printed = subprocess.check_output([sys.executable, ROOT / "benchmarks/page.py", *flags], text=True)
    assert ("| optuna-dashboard: " in printed, "spike is kept" in printed) == (True, True)


def test_simulated_workers_speak_the_real_protocol():
    flags = ["Postgres:40:auto:10", "--ramp", "1", "--gap", "0.2"]
    printed = subprocess.check_output([sys.executable, ROOT / "benchmarks/many_workers.py", *flags], text=True)
    assert all(words in printed for words in ("verdicts", "checkpoints", "results", "; 0 leases lost"))


@pytest.mark.parametrize(
    ("name", "flags", "rows"),
    [
        ("overhead", "--trials 3 --repeats 1", 8),
        ("claims", "--trials 300", 1),
        ("memory", "--trials 100 --real 3", 3),
        ("hook", "--rounds 1", 6),
        ("fusion", "mlp --epochs 1", 1),
    ],
)
@pytest.mark.timeout(600)
def test_a_benchmark_rewrites_its_own_rows_of_the_manual(name, flags, rows):
    run_all = runpy.run_path(str(ROOT / "benchmarks/run_all.py"))
    before = run_all["MANUAL"].read_text()
    after = run_all["with_rows"](before, name, run_all["measure"](name, *flags.split())).splitlines()
    assert sum(line.startswith(f"| [{name}]") for line in after) == rows
    others = [[line for line in page if not line.startswith(f"| [{name}]")] for page in (before.splitlines(), after)]
    assert others[0] == others[1]
