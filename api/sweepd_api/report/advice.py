"""What to try next: an edit that widens or narrows a range, a clip norm, and a faster split of the effective batch."""

import json
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from sweepd.current import FIT_PARAMETERS
from sweepd.errors import SpecError
from sweepd.findings import SPLIT_NAMES, Split
from sweepd.protocol import TrialInfo
from sweepd.protocol.report import Boundary, Edge, Importance, Remark
from sweepd.spec import Axis, Choice, Distribution, Range
from sweepd.spec.editing import edited
from sweepd.spec.values import is_number
from sweepd.text import brief, duration, listed
from sweepd_api.report.best import tolerance
from sweepd_api.report.evidence import Evidence, effective_batch
from sweepd_api.search.view import ACTIVE, DEAD

# All of these are guesses.
EDGE_SHARE = 0.05  # of a range; a value this near to an end lies at the edge
NEAR_FACTOR = 4  # on a log scale, a value within this factor of the unstable region lies beside it
NEAR_SHARE = 0.15  # the same on a linear scale, as a share of the range
MIN_EXTRA_TRIALS = 10
MIN_GRAD_NORMS = 8
CLIP_HEADROOM = 2  # since the reported norms are means over several optimizer steps
MIN_SPEEDUP = 1.15
MAX_FUSABLE_STEP, MIN_FUSABLE_WORK = 0.005, 30  # seconds

End = Literal["min", "max"]
Change = dict[str, Any]  # the keys of one hyperparameter's definition that an edit would set


def edges(
    evidence: Evidence, importances: Sequence[Importance], unstable: Boundary | None, out_of_memory: Boundary | None
) -> tuple[list[Edge], list[Remark]]:
    """Proposes an edit wherever the best trial lies at the end of a range, or beside the unstable region."""
    if (best := evidence.info.best) is None:
        return [], []
    space = evidence.spec.space
    cases = {name: space.case_of(name, best.params) for name in space.cases}
    axes = space.axes | {name: case for name, case in cases.items() if isinstance(case, Axis)}
    deadly_ends = {(it.parameter, "max" if it.side == "above" else "min") for it in (unstable, out_of_memory) if it}
    proposals: list[tuple[str, str, Change, str]] = []
    for name in (each.parameter for each in importances if each.verdict == "matters" and each.share is not None):
        for end, change in _widenings(axes[name], best.params.get(name)):
            if (name, end) not in deadly_ends and not _has_tried_beyond(evidence, name, axes[name], end):
                why = f"lies at the {'top' if end == 'max' else 'bottom'} of its range, so a better one may lie beyond"
                proposals.append((name, end, change, why))
    if unstable and (closer := _narrowing(axes[unstable.parameter], best.params.get(unstable.parameter), unstable)):
        why = f"lies beside the unstable region at {brief(unstable.fatal)}, so a longer training may diverge"
        proposals.append((unstable.parameter, "unstable", closer, f"{why}; look closer"))

    found, remarks = [], []
    for name, kind, change, why in proposals:
        places = space.cases[name].holding(best.params) if name in cases else []
        prefix = f"cases.{places[0]}." if places else ""
        if evidence.spec.objective:
            bounds = listed(f"`{'low' if key == 'min' else 'high'}={it}`" for key, it in change.items())
            fix = f"try the choices {change['values']}" if "values" in change else f"try {bounds}"
            remarks.append(
                Remark(text=f"The best `{name}`, {brief(best.params[name])}, {why}: {fix} in the objective.")
            )
        elif edge := _as_edge(evidence, name, kind, {f"{prefix}{key}": value for key, value in change.items()}):
            found.append(edge)
            remarks.append(Remark(text=f"The best `{name}`, {brief(best.params[name])}, {why}:", paste=edge.command))
    return found, remarks


def clip_norm(evidence: Evidence, importances: Sequence[Importance]) -> tuple[float | None, list[Remark]]:
    """A rule of thumb from the best trial's gradient norms. It is left out if the sweep has measured `clip_norm`."""
    is_measured = any(each.parameter == "clip_norm" and each.verdict == "matters" for each in importances)
    points = [each for each in evidence.grad_norms if 0 < each.value < math.inf]
    if is_measured or len(points) < MIN_GRAD_NORMS or evidence.info.best is None:
        return None, []
    # The first steps are recorded more often, so each norm counts for the steps since the one before.
    norms = np.array([each.value for each in points])
    steps = np.diff([float(each.step) for each in points], prepend=points[0].step - 1).clip(1)
    shares = steps[norms.argsort()].cumsum() / steps.sum()
    median, high = np.sort(norms)[shares.searchsorted([0.5, 0.9])]
    advised = float(f"{CLIP_HEADROOM * high:.2g}")
    text = (
        f"The best trial's gradient norm was typically {median:.2g}, and nine times in ten under {high:.2g}. "
        f"A `clip_norm` of {brief(advised)} would catch spikes and leave its ordinary steps alone."
    )
    if isinstance(own := evidence.info.best.params.get("clip_norm"), int | float) and own < median:
        text += f" Its own, {brief(own)}, clips most steps and so shortens them: if you raise it, tune `lr` again."
    return advised, [Remark(text=text)]


def fusing(evidence: Evidence) -> list[Remark]:
    """Suggests `fuse` where a step of `fit` is so short that it must be mostly overhead.

    A sampler that learns loses about as much by choosing trials in groups as it gains by their speed.
    """
    spec, best = evidence.spec, evidence.info.best
    if spec.fuse or spec.search not in ("grid", "random", "sobol"):
        return []
    if not (best and "epoch_loss" in best.metrics and evidence.grad_norms):
        return []
    trial = next((each for each in evidence.trials if each.number == best.number), None)
    seconds = trial.seconds / max(evidence.grad_norms[-1].step, 1) if trial else math.inf
    if (
        seconds > MAX_FUSABLE_STEP
        or evidence.timing.worked < MIN_FUSABLE_WORK
        or len(evidence.trials) < MIN_EXTRA_TRIALS
    ):
        return []
    try:
        edited(spec, {"fuse": "auto"})
    except SpecError:
        return []
    text = (
        f"An optimizer step took only {seconds * 1e3:.2g} ms, so these trials may train several times faster as one "
        "stacked model. Add this to the sweep file, and the worker will measure whether they do:"
    )
    return [Remark(text=text, paste="fuse: auto")]


def fastest_split(evidence: Evidence) -> tuple[Split | None, list[Remark]]:
    """Chooses the `batch_size` and `accumulation_steps` that train the best trial's effective batch fastest."""
    best, axes = evidence.info.best, evidence.spec.space.axes
    if best is None or not isinstance(size := effective_batch(best.settings), int):
        return None, []
    # Only trials that did the same work can be compared. Continuous hyperparameters are taken not to change the work.
    discrete = [name for name, it in axes.items() if isinstance(it, Choice) or not isinstance(it.quantile(0.5), float)]
    work = [name for name in discrete if name not in FIT_PARAMETERS or name in ("epochs", "optimizer")]
    timings: defaultdict[int, list[float]] = defaultdict(list)  # the seconds of a full training, by batch size
    fitted = set()
    for trial in evidence.trials:
        params = evidence.params_as_run(trial)
        is_comparable = trial.is_alive and all(params.get(name) == best.params.get(name) for name in work)
        if is_comparable and trial.seconds_per_training:
            fitted.add(params.get("batch_size"))
            if effective_batch(params) == size:
                timings[params["batch_size"]].append(trial.seconds_per_training)

    own = best.settings["batch_size"]
    worse = _worse_batch_sizes(evidence, best) - {own}
    seconds = {batch: statistics.median(each) for batch, each in timings.items() if batch not in worse}
    fastest = min(seconds, key=seconds.__getitem__, default=own)
    largest = max((it for it in fitted - worse if isinstance(it, int) and it > 0 and size % it == 0), default=own)
    if own in seconds and seconds[own] > MIN_SPEEDUP * seconds[fastest]:
        batch, why = fastest, f"takes {duration(seconds[fastest])} in place of {duration(seconds[own])}"
    elif largest > own and largest not in seconds:
        batch, why = largest, "should be faster, though it was not timed: other trials show that it fits"
    elif seconds.keys() - {own}:
        batch, why = own, "was as fast as any split that was tried"
    else:
        return None, []
    split = Split(batch_size=batch, accumulation_steps=size // batch)
    how = f"`batch_size` {split.batch_size} with `accumulation_steps` {split.accumulation_steps}"
    return split, [Remark(text=f"For the best effective batch, {size}, {how} {why}.")]


def _has_tried_beyond(evidence: Evidence, name: str, axis: Axis, end: End) -> bool:
    """Whether trials ran beyond this end before an edit narrowed the range. They lost, so it should stay narrow."""
    space, sign = evidence.spec.space, 1 if end == "max" else -1
    ended = (trial.params for trial in evidence.trials if trial.state not in (*ACTIVE, "cancelled", "lost"))
    values: list[Any] = [it.get(name) for it in ended if name not in space.cases or space.case_of(name, it) == axis]
    tried = [(sign * value, axis.admits(value)) for value in values if is_number(value)]
    return bool(tried) and not max(tried)[1]


def _widenings(axis: Axis, value: Any) -> Iterator[tuple[End, Change]]:
    """Yields a wider range for each end that `value` lies at. 0 is a natural end, and so is 1 for a count or share."""
    if isinstance(axis, Distribution) or not (is_number(value) and axis.admits(value)):  # an edit may have excluded it
        return
    if isinstance(axis, Choice):
        values = axis.in_search_order if axis.ordered else []
        steps: tuple[tuple[End, int], ...] = (("min", 1), ("max", -1))
        for end, step in steps if len(values) >= 3 else ():
            last, before = values[::step][:2]
            if last == value and is_number(before) and min(last, before) > 0:
                further = _rounded(last * last / before, isinstance(last, int) and isinstance(before, int))
                if further > 0 and further not in values and not before < last < 1 < further:
                    yield end, {"values": [*axis.values, further]}
        return
    scale, is_int, span = math.log if axis.log else float, axis.type == "int", axis.max - axis.min
    share = (scale(value) - scale(axis.min)) / (scale(axis.max) - scale(axis.min))
    extension = math.ceil(span / 2 / axis.step) * axis.step if axis.step else span / 2
    factor = min(axis.max / axis.min, 4 if is_int else 10) if axis.log else 1
    if share <= EDGE_SHARE and axis.min != (1 if is_int and axis.min > 0 else 0):
        lowest = (1 if is_int else 0) if axis.min > 0 and not (axis.log and not is_int) else -math.inf
        yield "min", {"min": _rounded(max(axis.min / factor if axis.log else axis.min - extension, lowest), is_int)}
    if share >= 1 - EDGE_SHARE and (axis.log or axis.max != 1):
        highest = 1 if 0 <= axis.min < axis.max < 1 and not axis.log else math.inf
        yield "max", {"max": _rounded(min(axis.max * factor if axis.log else axis.max + extension, highest), is_int)}


def _narrowing(axis: Axis, value: Any, unstable: Boundary) -> Change | None:
    """Gives a range around `value` that reaches to the first death, if `value` lies beside the unstable region."""
    fatal = unstable.fatal
    if isinstance(axis, Distribution) or not (is_number(value) and min(value, fatal) > 0):
        return None
    if isinstance(axis, Range) and not axis.log:
        margin = NEAR_SHARE * (axis.max - axis.min)
        is_near, low, high = abs(value - fatal) <= margin, max(value - margin, axis.min), min(value + margin, axis.max)
    else:
        is_near, low, high = max(value / fatal, fatal / value) <= NEAR_FACTOR, value / NEAR_FACTOR, value * NEAR_FACTOR
    if not is_near or (isinstance(axis, Range) and axis.size):
        return None
    low, high = (low, max(value, fatal)) if unstable.side == "above" else (min(value, fatal), high)
    if isinstance(axis, Choice):
        between = _rounded(math.sqrt(value * (low if unstable.side == "above" else high)), isinstance(value, int))
        return None if axis.admits(between) else {"values": [*axis.values, between]}
    return {"min": _rounded(low, False), "max": _rounded(high, False)}


def _as_edge(evidence: Evidence, name: str, kind: str, change: Change) -> Edge | None:
    """Adds half as much budget again, and the command. Returns None if the sweep would refuse the edit."""
    budget = evidence.spec.budget.model_dump(exclude_none=True)
    larger = {key: math.ceil(1.5 * amount) for key, amount in budget.items()}
    if "trials" in budget:
        larger["trials"] = max(larger["trials"], budget["trials"] + MIN_EXTRA_TRIALS)
    changes = {"parameters": {name: change}, "budget": larger}
    try:
        edited(evidence.spec, changes)
    except SpecError:
        return None
    path = f"parameters.{name}" if name.partition(".")[0] in type(evidence.spec).model_fields else name
    words = [f"{path}.{key}={json.dumps(value)}" for key, value in change.items()]
    words += [f"budget.{key}={value}" for key, value in larger.items()]
    command = shlex.join(["sweepd", "edit", evidence.sweep.id, *words])
    return Edge.model_validate({"parameter": name, "kind": kind, "changes": changes, "command": command})


def _worse_batch_sizes(evidence: Evidence, best: TrialInfo) -> set[int]:
    """The batch sizes with which the best trial's other hyperparameters did clearly worse, as BatchNorm can cause."""
    others, margin = best.params.keys() - SPLIT_NAMES, tolerance(evidence)
    return {
        it.params["batch_size"]
        for it in evidence.trials
        if effective_batch(it.params) == effective_batch(best.settings)
        and all(it.params.get(name) == best.params[name] for name in others)
        and (it.state in DEAD or (it.state == "completed" and abs((it.value or 0) - (best.value or 0)) > margin))
    }


def _rounded(value: float, is_int: bool) -> int | float:
    return round(value) if is_int else float(f"{value:.3g}")
