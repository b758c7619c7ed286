"""Turns rows into what people read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby

from sweepd.findings import Note, Split
from sweepd.protocol import END_STATES, TRIAL_STATES, AttemptInfo, Curve, SweepInfo, TrialInfo, TrialState
from sweepd.spec import Constant
from sweepd.text import listed
from sweepd_api.store import AttemptRow, Point, SweepRow, Transaction, TrialRow

DRAWN_POINTS = 400


def sweep_info(tx: Transaction, sweep: SweepRow) -> SweepInfo:
    found = tx.trials.counts(sweep.id)
    counts = {state: found[state] for state in TRIAL_STATES if state in found}
    best = tx.trials.best(sweep.id, sweep.spec.metric.goal)
    return SweepInfo(
        id=sweep.id,
        name=sweep.name,
        state=sweep.state,
        best=trial_info(sweep, best) if best else None,
        reason=sweep.reason or (None if best else _why_no_best(tx, sweep, counts)),
        paused_itself=sweep.state == "paused" and sweep.reason is not None,
        counts=counts,
        max_trials=sweep.max_trials,
        seconds_left=_seconds_left(tx, sweep, counts) if sweep.state == "running" else None,
        warnings=list(_warnings(tx, sweep)),
        spec=sweep.spec,
        created_at=datetime.fromtimestamp(sweep.created_at, UTC),
        ended_at=datetime.fromtimestamp(sweep.ended_at, UTC) if sweep.ended_at else None,
    )


def trial_info(sweep: SweepRow, trial: TrialRow) -> TrialInfo:
    return TrialInfo(
        number=trial.number,
        state=trial.state,
        params=trial.params,
        value=trial.value,
        reason=trial.reason,
        diagnosis=trial.diagnosis,
        notes=[Note(**note) for note in trial.notes or ()],
        split=Split(**trial.split) if trial.split else None,
        attempts=trial.attempts,
        retry_of=trial.retry_of,
        progress=_progress(sweep, trial),
        metrics=trial.metrics,
        worker=trial.worker,
        started_at=datetime.fromtimestamp(trial.started_at, UTC),
        ended_at=datetime.fromtimestamp(trial.ended_at, UTC) if trial.ended_at else None,
    )


def attempt_info(attempt: AttemptRow) -> AttemptInfo:
    return AttemptInfo.model_validate(attempt, from_attributes=True)


def drawn_curve(sweep: SweepRow, trial: TrialRow, points: Sequence[Point]) -> Curve:
    length = trial.length or sweep.bare_length or trial.position or 1
    progress = [position / length for position in _spread([point.position for point in points])]
    kept = _thinned([point.value for point in points])
    return Curve(trial=trial.number, progress=[progress[i] for i in kept], values=[points[i].value for i in kept])


def _progress(sweep: SweepRow, trial: TrialRow) -> float | None:
    length = trial.length or sweep.bare_length
    return 1.0 if trial.state == "completed" else min(trial.position / length, 1.0) if length else None


def _why_no_best(tx: Transaction, sweep: SweepRow, counts: Mapping[TrialState, int]) -> str:
    ended = {state: count for state, count in counts.items() if state in END_STATES}
    if not counts and sweep.state == "running":
        return "No worker has taken a trial yet; start one with `sweepd worker`."
    summary = f"No trial {'completed' if sweep.ended_at else 'has completed yet'}"
    if not ended:
        return f"{summary}."
    example = tx.trials.of(sweep.id, states=[max(ended, key=lambda state: ended[state])], limit=1)[0]
    tally = listed(f"{count} {state}" for state, count in ended.items())
    return f"{summary} ({tally}). Trial {example.number}: {example.reason}"


def _seconds_left(tx: Transaction, sweep: SweepRow, counts: Mapping[TrialState, int]) -> float | None:
    """The trials to come are taken to last as long as the ended ones did, on today's workers."""
    workers = tx.attempts.recent_workers(sweep.id, tx.now)
    if not workers:
        return None
    running = tx.trials.of(sweep.id, states=["running"])
    ages = [tx.now - trial.started_at for trial in running]
    paces = [age / done for age, trial in zip(ages, running, strict=True) if (done := _progress(sweep, trial))]
    typical = tx.trials.mean_seconds(sweep.id) or (sum(paces) / len(paces) if paces else None)
    if typical is None:
        return None
    to_start = sweep.max_trials - sum(counts.values()) + counts.get("queued", 0)
    return (to_start * typical + sum(max(typical - age, 0) for age in ages)) / workers


def _warnings(tx: Transaction, sweep: SweepRow) -> Iterator[str]:
    for ban in tx.workers.bans(tx.now, sweep.id):
        yield f"The worker {ban.worker} is set aside, and its trial left to another: {ban.reason}"
    for name, parameter in sweep.spec.parameters.items():
        if name in (sweep.unread or ()) and not isinstance(parameter, Constant):
            yield (
                f"`{name}` is swept, but no completed trial has read it, so it made no difference; read it from "
                "`trial.params`, or use one of the names that `trial.fit` takes, such as `lr`."
            )
    shortest, longest = tx.trials.length_range(sweep.id)
    if shortest != longest and sweep.spec.pruner != "none":
        yield (
            f"Trials differ in length (from {shortest:,.0f} to {longest:,.0f}), so pruning compares them after "
            "unequal training; give them one length, or set `pruner: none`."
        )


def _spread(positions: Sequence[float]) -> list[float]:
    """Points reported within one step, such as each batch's loss in an epoch, are spaced out across it."""
    spread: list[float] = []
    for position, group in groupby(positions):
        count = len(list(group))
        start = spread[-1] if spread else 0.0
        spread += [position - (position - start) * behind / count for behind in reversed(range(count))]
    return spread


def _thinned(values: Sequence[float]) -> Sequence[int]:
    """The indices to draw: the two ends, and the lowest and highest of each stretch, so that spikes stay."""
    if len(values) <= DRAWN_POINTS:
        return range(len(values))
    width = math.ceil(2 * len(values) / DRAWN_POINTS)
    kept = {0, len(values) - 1}
    for start in range(0, len(values), width):
        finite = [i for i in range(start, min(start + width, len(values))) if math.isfinite(values[i])] or [start]
        kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
    return sorted(kept)
