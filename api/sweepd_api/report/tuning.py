"""What the best trial's own measurements suggest: a clip norm, and how to split its effective batch."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from sweepd.findings import Split
from sweepd.protocol import TrialInfo
from sweepd.protocol.report import Importance, Remark
from sweepd.spec import Choice
from sweepd.text import brief, duration
from sweepd.trial import FIT_PARAMETERS
from sweepd_api.report.evidence import Evidence, effective_batch
from sweepd_api.report.leaders import tolerance
from sweepd_api.search.history import DEAD

LEAST_NORMS = 8
HEADROOM = 2  # since the reported norms are means over several updates
CLEAR_GAIN = 1.15


def clip_norm(evidence: Evidence, weights: Sequence[Importance]) -> tuple[float | None, list[Remark]]:
    """A rule of thumb, which yields to what the sweep has measured."""
    if any(each.parameter == "clip_norm" and each.verdict == "matters" for each in weights):
        return None, []
    norms = [norm for norm in evidence.grad_norms if 0 < norm < math.inf]
    if len(norms) < LEAST_NORMS or evidence.info.best is None:
        return None, []
    deciles = statistics.quantiles(norms, n=10, method="inclusive")
    usual, high, advised = deciles[4], deciles[8], float(f"{HEADROOM * deciles[8]:.2g}")
    text = (
        f"The best trial's gradient norm was typically {usual:.2g}, and nine times in ten under {high:.2g}. "
        f"A `clip_norm` of {brief(advised)} would catch spikes and leave its ordinary updates alone."
    )
    if isinstance(own := evidence.info.best.params.get("clip_norm"), int | float) and own < usual:
        text += f" Its own, {brief(own)}, clips most updates and so lowers the rate: if you raise it, tune `lr` again."
    return advised, [Remark(text=text)]


def fastest_split(evidence: Evidence) -> tuple[Split | None, list[Remark]]:
    """Among trials that did the same work, as far as the parameters show."""
    best, axes = evidence.info.best, evidence.spec.space.axes
    if best is None or not isinstance(size := effective_batch(best.settings), int):
        return None, []
    sized = [
        name for name, axis in axes.items() if not isinstance(axis.quantile(0.5), float) or isinstance(axis, Choice)
    ]
    work = [name for name in sized if name not in FIT_PARAMETERS or name in ("epochs", "optimizer")]
    paces: defaultdict[int, list[float]] = defaultdict(list)
    fitted = set()
    for trial in evidence.trials:
        settings = evidence.settings(trial)
        if trial.is_alive and trial.pace and all(settings.get(name) == best.params.get(name) for name in work):
            fitted.add(settings.get("batch_size"))
            if effective_batch(settings) == size:
                paces[settings["batch_size"]].append(trial.pace)

    own = best.settings["batch_size"]
    for batch in _losing_batches(evidence, best) - {own}:
        paces.pop(batch, None)
        fitted.discard(batch)
    typical = {batch: statistics.median(each) for batch, each in paces.items()}
    fastest = min(typical, key=typical.__getitem__, default=own)
    largest = max(
        (batch for batch in fitted if isinstance(batch, int) and batch > 0 and size % batch == 0), default=own
    )
    if own in typical and typical[own] > CLEAR_GAIN * typical[fastest]:
        batch, why = fastest, f"takes {duration(typical[fastest])} in place of {duration(typical[own])}"
    elif largest > own and largest not in typical:
        batch, why = largest, "should be faster, though it was not timed: other trials show that it fits"
    elif typical.keys() - {own}:
        batch, why = own, "was as fast as any split that was tried"
    else:
        return None, []
    split = Split(batch_size=batch, accumulation_steps=size // batch)
    how = f"`batch_size` {split.batch_size} with `accumulation_steps` {split.accumulation_steps}"
    return split, [Remark(text=f"For the best effective batch, {size}, {how} {why}.")]


def _losing_batches(evidence: Evidence, best: TrialInfo) -> set[int]:
    """Those with which the best trial's other hyperparameters did clearly worse, as they can with BatchNorm."""
    others, margin = best.params.keys() - Split.model_fields.keys(), tolerance(evidence)
    return {
        trial.params["batch_size"]
        for trial in evidence.trials
        if effective_batch(trial.params) == effective_batch(best.settings)
        and all(trial.params.get(name) == best.params[name] for name in others)
        and (
            trial.state in DEAD or (trial.state == "completed" and abs((trial.value or 0) - (best.value or 0)) > margin)
        )
    }
