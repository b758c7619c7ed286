"""`sweepd doctor --prove`, on the CPU: all of it that can run there, and each check against a fault."""

import contextlib
import json
import os
import re
from dataclasses import replace

import psutil
import pytest

from support import ROOT
from sweepd.errors import InputError
from sweepd.settings import Settings
from sweepd_workers.doctor import Observation
from sweepd_workers.machine.devices import Gpu
from sweepd_workers.machine.slots import Reservation
from sweepd_workers.proof import runner as running
from sweepd_workers.proof.checks import CHECKS, Check, Failed, Skipped
from sweepd_workers.proof.runner import Runner

NAMED = {check.name: check for check in CHECKS}
CARD = Gpu("0", "GPU-000-fake", "Card", "GPU-000-fake")


@pytest.fixture(scope="module")
def runner():
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Runner(None)) as runner:
        patch.setattr(running, "TRIALS", "proof_faults")
        patch.setenv(
            "PYTHONPATH", str(ROOT / "tests/helpers"), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None
        )
        patch.setenv("OMP_NUM_THREADS", "1")
        yield runner


def with_fault(name, fault, gpu=None):
    """With a `gpu` it judges as it would there, although its trials run on the CPU."""

    def run(context):
        def sweep(function, **grid):
            fewer = {"optimizer": ["adamw"]} if "optimizer" in grid else {}
            return context.sweep(function, **grid | fewer, fault=[fault])

        return NAMED[name].run(replace(context, sweep=sweep, gpu=gpu))

    return replace(NAMED[name], run=run)


@pytest.mark.slow
def test_a_machine_with_no_gpu_passes_what_it_can_and_is_not_called_proved(machine, tmp_path):
    scratch, env = tmp_path / "scratch", {"SWEEPD_FILES": str(tmp_path / "files"), "OMP_NUM_THREADS": "1"}
    scratch.mkdir()
    done = machine.run("doctor", "--prove", tmp_path / "proof.json", env=env | {"TMPDIR": str(scratch)}, status=3)
    proof = json.loads((tmp_path / "proof.json").read_text())
    assert {each["check"]: each["verdict"] for each in proof["checks"]} == {
        **dict.fromkeys(["fit", "oom", "fp16", "bf16", "resume", "fuse", "slots"], "passed"),
        **dict.fromkeys(["context", "assert", "waits", "graphs"], "skipped"),
    }
    assert (proof["verdict"], proof["gpu"], "no GPU was proved" in done.stderr) == ("no_gpu", None, True)
    assert f"torch   {proof['versions']['torch']}," in done.stdout
    assert proof["checks"][2]["measurements"]["micro_batch_size"] < 1_000
    assert (machine.home.exists(), (tmp_path / "files").exists(), [*scratch.glob("sweepd*")]) == (False, False, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "gpu", "verdict", "words"),
    [
        ("fit", "no_clipping", None, "failed", "weights differ"),
        ("fit", "nothing", CARD, "failed", "saw 0 GPUs"),
        ("context", "nvml_lists_the_trial", CARD, "passed", r"takes [\d.]+ s and 400 MiB.* no `card_\*` curves"),
        ("context", "cuda_started_early", CARD, "failed", "started before"),
        ("oom", "unweighted_micro_batches", None, "failed", "gradient of the split batch differs"),
        ("oom", "no_splitting", None, "failed", "ended as `oom`"),
        ("oom", "no_memory_limit", None, "failed", "did not run out"),
        ("assert", "asserts_as_cuda_does", CARD, "passed", "is named"),
        ("assert", "nothing", CARD, "failed", "was not named"),
        ("assert", "broken_after_an_assert", CARD, "failed", "Trial 2 ended as `crashed`"),
        ("fp16", "no_autocast", None, "failed", "did not compute in fp16"),
        ("bf16", "no_learning", None, "failed", "reached an accuracy of 0.[0-5]"),
        ("resume", "generators_not_restored", None, "failed", "resumed trial differs"),
        ("resume", "never_suspended", None, "failed", "did not resume"),
        ("waits", "warns_as_cuda_does", CARD, "passed", "at most 5 times"),
        ("waits", "reads_now_and_then", CARD, "failed", "waited for the GPU 7 times"),
        ("waits", "nothing", CARD, "failed", "none can be counted"),
        ("fuse", "fused_steps_are_lost", None, "failed", "differs from the same trial alone"),
        ("slots", "neighbours_differ", None, "failed", "side by side differ"),
    ],
)
def test_each_check_tells_a_fault_from_health(runner, monkeypatch, name, fault, gpu, verdict, words):
    if name not in ("fuse", "slots"):
        monkeypatch.setattr(runner, "close", lambda: None)  # one service does for these, which saves a minute
    result = runner.run(with_fault(name, fault, gpu))
    assert (result.verdict, bool(re.search(words, result.detail))) == (verdict, True), result


@pytest.mark.slow
def test_a_check_that_hangs_fails_and_leaves_nothing_in_the_way_of_the_next(runner):
    healthy = with_fault("fit", "nothing")
    assert runner.run(healthy).verdict == "passed"
    processes = [psutil.Process(each.pid) for each in runner._service._processes.values()]
    hung, after = runner.run_all([replace(with_fault("fit", "hang"), seconds=2), healthy])
    assert (hung.verdict, "did not end in 2 s" in hung.detail, after.verdict) == ("failed", True, "passed")
    assert not any(process.is_running() for process in processes)


@pytest.mark.slow
def test_a_worker_that_cannot_start_fails_one_check_with_its_reason_and_skips_the_rest(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.closing(Runner(CARD)) as runner:
        first, *rest = runner.run_all(CHECKS)
    assert (first.verdict, "has no GPUs" in first.detail) == ("failed", True)
    assert {result.verdict for result in rest} == {"skipped"}


@pytest.mark.parametrize(
    ("error", "finding", "verdict", "status"),
    [
        (None, "warning", "proved", 0),
        (Skipped("It has none."), "ok", "proved", 0),
        (Failed("It differs."), "ok", "failed", 1),
        (KeyError("accuracy"), "ok", "failed", 1),
        (None, "problem", "failed", 1),
    ],
)
def test_the_file_is_kept_up_to_date_and_the_verdict_follows_the_checks(
    tmp_path, monkeypatch, error, finding, verdict, status
):
    path, reservation = tmp_path / "proof.json", Reservation([CARD])

    def first(context):
        context.measurements["error"] = float("inf")
        if error:
            raise error
        return "It holds."

    def second(context):
        so_far = json.loads(path.read_text())
        return f"{so_far['verdict']} after {so_far['checks'][0]['measurements']}"

    monkeypatch.setattr(running, "reserve", lambda *_, **__: reservation)
    monkeypatch.setattr(running, "examine", lambda *_: [Observation("CUDA", finding, "")])
    monkeypatch.setattr(running, "CHECKS", [Check("first", first), Check("second", second)])
    for _ in range(2):  # it replaces an earlier proof
        proof = running.prove(path, None, Settings.load(), lambda *_: None)
    stored = json.loads(path.read_text())
    assert (stored["verdict"], running.EXIT_STATUSES[proof.verdict], stored["gpu"]["name"]) == (verdict, status, "Card")
    assert stored["checks"][1]["detail"] == "unfinished after {'error': 'Infinity'}"
    assert ("but for first" in running.summary(proof, path)) == isinstance(error, Skipped)


@pytest.mark.parametrize(
    ("name", "words"),
    [("sweep.yaml", "no earlier proof"), ("absent/proof.json", "Cannot write"), (".", "Cannot write")],
)
def test_a_file_that_cannot_take_the_results_is_refused_at_once(tmp_path, monkeypatch, name, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "sweep.yaml").write_text("run: train.py:train\n")
    with pytest.raises(InputError, match=words):
        running.prove(tmp_path / name, None, Settings.load(), pytest.fail)
    assert (tmp_path / "sweep.yaml").read_text() == "run: train.py:train\n"
