"""The checks that prove a machine. Each returns what it has shown, or raises `Failed` or `Skipped`.

Without a GPU, a check that needs one still runs its trials and fails if they do, but it never passes.
"""

import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from sweepd.client.results import TrialResult
from sweepd.text import listed
from sweepd_workers.machine.devices import Gpu, is_exclusive

TOLERANCE = 1e-6  # relative. The models are in float64, but a kernel may take its scalars in float32
MIN_ACCURACY = 0.9  # a guess, like the next
ACCURACY_TOLERANCE = 0.05
RATES = [0.001 * number for number in range(1, 9)]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass
class CheckContext:
    gpu: Gpu | None
    folder: Path  # an empty folder that the trials can reach
    sweep: Callable[..., list[TrialResult]]  # runs a function of `trials` on a grid of the keywords
    measurements: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[CheckContext], str]
    seconds: float = 120


def _fit(context: CheckContext) -> str:
    (trial,) = _completed(context.sweep("fit_like_a_plain_loop", case=["fit"]))
    error = context.measurements["weight_error"] = trial.metrics["weight_error"]
    gpus = trial.metrics["visible_gpus"]
    _require(gpus == bool(context.gpu), f"The trial saw {gpus:g} GPUs, and was given {int(bool(context.gpu))}.")
    _require(trial.metrics["is_on_gpu"] == bool(context.gpu), "The model was not trained on the trial's device.")
    _require(error <= TOLERANCE, f"Its weights differ from those of a plain loop on the CPU by {error:.1e}.")
    _require(any(path.name == "weights.pt" for path in trial.download(context.folder)), "Its weights were not kept.")
    return f"`fit` gives the weights of a plain loop on the CPU, to {error:.0e}."


def _cuda_context(context: CheckContext) -> str:
    trials = _completed(context.sweep("start_up", repeat=[1, 2, 3], uuid=[context.gpu.uuid if context.gpu else "none"]))
    measured = context.measurements
    for name in ("context_seconds", "first_matmul_seconds", "context_mib", "is_forked"):
        if all(name in trial.metrics for trial in trials):
            measured[name] = statistics.median(trial.metrics[name] for trial in trials)
    measured["trial_seconds"] = statistics.median(
        (trial.ended_at - trial.started_at).total_seconds() for trial in trials if trial.ended_at
    )
    _require(not any(trial.metrics["was_started"] for trial in trials), "CUDA was started before the trial's code ran.")
    if not context.gpu:
        del measured["context_seconds"]
        raise Skipped(f"The CPU has no CUDA context. An empty trial takes {measured['trial_seconds']:.2f} s.")
    size = f" and {measured['context_mib']:,.0f} MiB" if "context_mib" in measured else ""
    return (
        f"A CUDA context takes {measured['context_seconds']:.2f} s{size}, and an empty trial "
        f"{measured['trial_seconds']:.2f} s in all."
        + " Forking does not work here, so each trial also imports torch." * (not measured["is_forked"])
        + " NVML does not answer a trial, so there are no `card_*` curves." * (not trials[0].metrics["reads_its_card"])
    )


def _out_of_memory(context: CheckContext) -> str:
    if not context.gpu and sys.platform != "linux":
        raise Skipped("Only Linux can limit a process's memory.")
    split, hopeless = context.sweep("run_out_of_memory", case=["split", "hopeless"])
    _completed([split])
    error, size = split.metrics["gradient_error"], int(split.metrics["micro_batch_size"])
    context.measurements |= {"gradient_error": error, "micro_batch_size": size}
    _require(size < split.metrics["batch_size"], "A batch that is larger than the memory limit did not run out of it.")
    _require(error <= TOLERANCE, f"The gradient of the split batch differs from the whole batch's by {error:.1e}.")
    _require(hopeless.state == "oom", f"A trial that asked for 16 TiB should be `oom`. {_ending(hopeless)}")
    return f"A batch that ran out of memory was split into micro-batches of {size}, with its gradient to {error:.0e}."


def _device_assert(context: CheckContext) -> str:
    cases = ["healthy", "bad index in fit", "healthy after one", "bad index in its own loop", "healthy after two"]
    trials = context.sweep("index_out_of_range", case=cases)
    _completed(trials[::2])
    for trial in trials[1::2]:
        ending = trial.state, (trial.diagnosis or {}).get("cause")
        is_right = ending == ("crashed", "device_assert") if context.gpu else trial.state == "failed"
        _require(is_right, f"An index out of range was not named. {_ending(trial)}")
    if not context.gpu:
        raise Skipped("The CPU has no device-side asserts.")
    return "A device-side assert is named, in `fit` and in a trial's own loop, and the next trial is healthy."


def _precision(precision: str, context: CheckContext) -> str:
    full, half = (
        trial.metrics for trial in _completed(context.sweep("train_in_precision", precision=["fp32", precision]))
    )
    if "is_unsupported" in half:
        raise Skipped(f"This card has no {precision}.")
    context.measurements |= {"accuracy": half["accuracy"], "fp32_accuracy": full["accuracy"]}
    result = f"an accuracy of {half['accuracy']:.3f}, against {full['accuracy']:.3f} in fp32"
    _require(half["has_its_type"] == 1, f"The model did not compute in {precision}.")
    _require(half["accuracy"] >= max(MIN_ACCURACY, full["accuracy"] - ACCURACY_TOLERANCE), f"It reached {result}.")
    if precision != "fp16":
        return f"It trains to {result}."
    overflows = context.measurements["overflows"] = half["overflows"]
    _require(overflows > 0, "The loss scale was too large on purpose, but no overflow was noticed.")
    return f"It skips {overflows:g} optimizer steps that overflow, and trains to {result}."


def _resume(context: CheckContext) -> str:
    grid = {"loop": ["steps", "fit"], "is_interrupted": [False, True], "folder": [str(context.folder)]}
    trials = _completed(context.sweep("resume", **grid))
    for whole, resumed in (trials[:2], trials[2:]):
        loop, steps = whole.params["loop"], [attempt.resumed_from for attempt in resumed.attempt_history()]
        _require(bool(steps[-1]), f"A trial that uses `{loop}` did not resume from a checkpoint.")
        error = context.measurements[f"{loop}_error"] = _difference(resumed, whole)
        _require(error <= TOLERANCE, f"With `{loop}`, a resumed trial differs from an undisturbed one by {error:.1e}.")
    return f"With {'CUDA' if context.gpu else 'CPU'} tensors in `keep`, and with `fit`, a resumed trial ends the same."


def _host_syncs(context: CheckContext) -> str:
    grid = {"optimizer": ["adamw", "adam", "sgd", "lars"], "precision": ["fp32", "fp16"]}
    trials = _completed(context.sweep("count_waits", **grid))
    if not context.gpu:
        raise Skipped("The CPU has no queue of kernels to wait for.")
    named = {f"{trial.params['optimizer']} in {trial.params['precision']}": trial.metrics for trial in trials}
    steps, planned = trials[0].metrics["steps"], trials[0].metrics["planned_waits"]
    context.measurements |= {"steps": steps, "waits": {name: metrics["waits"] for name, metrics in named.items()}}
    for name, metrics in named.items():
        _require(metrics["sees_waits"] == 1, "torch did not report a deliberate wait, so none can be counted.")
        found = f"With {name}, the host waited for the GPU {metrics['waits']:g} times in {steps:g} optimizer steps"
        _require(metrics["waits"] <= planned, f"{found}, where reading the metrics takes {planned:g}.")
    return f"In {steps:g} optimizer steps the host waits for the GPU at most {planned:g} times, to read the metrics."


def _slots(context: CheckContext) -> str:
    if context.gpu and is_exclusive(context.gpu):
        raise Skipped("The card's compute mode admits one process at a time.")
    first, second = _completed(context.sweep("train_side_by_side", slots=2, slot=[1, 2], folder=[str(context.folder)]))
    error = context.measurements["error"] = _difference(first, second)
    _require(error <= TOLERANCE, f"Two equal trials that ran side by side differ by {error:.1e}.")
    return "Two trials train side by side, to the same weights."


def _fuse(context: CheckContext) -> str:
    """Also times the three ways to share a device. None has to be the fastest."""
    ways: dict[str, dict[str, int]] = {"singly": {}, "fused": {"fuse": len(RATES)}}
    results = {way: _completed(context.sweep("train_small", **keys, lr=RATES)) for way, keys in ways.items()}
    for trial in results["fused"]:
        why = next((note.message for note in trial.notes if note.kind == "not_fused"), "")
        _require("leaves its fused group" in trial.log() and not why, f"Trial {trial.number} was not fused. {why}")
    by_rate = {trial.params["lr"]: trial for trial in results["singly"]}
    error = context.measurements["error"] = max(_difference(it, by_rate[it.params["lr"]]) for it in results["fused"])
    _require(error <= TOLERANCE, f"A fused trial differs from the same trial alone by {error:.1e}.")
    if not (context.gpu and is_exclusive(context.gpu)):
        results["in two slots"] = _completed(context.sweep("train_small", slots=2, lr=RATES))
    seconds = context.measurements["seconds"] = {way: _seconds(trials) for way, trials in results.items()}
    times = listed(f"{each:.1f} s {way}" for way, each in seconds.items())
    return f"Fused trials end as they do alone. {len(RATES)} small ones take {times}."


def _cuda_graphs(context: CheckContext) -> str:
    (trial,) = _completed(context.sweep("replay_a_graph", size=[len(RATES)]))
    if not context.gpu:
        raise Skipped("The CPU has no CUDA graphs.")
    context.measurements |= {name: trial.metrics[name] for name in ("eager_ms", "graph_ms", "gradient_error")}
    error, eager, graph = (trial.metrics[name] for name in ("gradient_error", "eager_ms", "graph_ms"))
    _require(error <= TOLERANCE, f"The gradients from a CUDA graph differ by {error:.1e}.")
    return (
        f"A stacked model's passes take {eager:.2f} ms, and {graph:.2f} ms as a CUDA graph, which `fuse` does not use."
    )


CHECKS = (
    Check("fit", _fit),
    Check("context", _cuda_context),
    Check("oom", _out_of_memory),
    Check("assert", _device_assert),
    Check("fp16", partial(_precision, "fp16")),
    Check("bf16", partial(_precision, "bf16")),
    Check("resume", _resume),
    Check("waits", _host_syncs),
    Check("graphs", _cuda_graphs),
    Check("fuse", _fuse),
    Check("slots", _slots),
)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def _completed(trials: Sequence[TrialResult]) -> Sequence[TrialResult]:
    for trial in trials:
        _require(trial.state == "completed", _ending(trial))
    return trials


def _ending(trial: TrialResult) -> str:
    return f"Trial {trial.number} ended as `{trial.state}`{f': {trial.reason}' if trial.reason else '.'}"


def _seconds(trials: Sequence[TrialResult]) -> float:
    ends = (trial.ended_at for trial in trials if trial.ended_at)
    return (max(ends) - min(trial.started_at for trial in trials)).total_seconds()


def _difference(found: TrialResult, expected: TrialResult) -> float:
    return abs(found.value / expected.value - 1) if found.value and expected.value else math.inf
