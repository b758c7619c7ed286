"""How attempts, trials and sweeps end, and how a trial goes back to the queue. Callers hold the sweep's lock."""

import functools

from sweepd.protocol import END_STATES, EndState, SweepState, TrialFiles
from sweepd_api.store import AttemptRow, SweepRow, Transaction, TrialRow
from sweepd_api.store.attempts import Ending
from sweepd_api.store.trials import NOTHING_REPORTED


def end_attempt(tx: Transaction, attempt: AttemptRow, ending: Ending) -> None:
    tx.attempts.update(attempt.id, ended_at=tx.now, ending=ending)


def requeue(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, ending: Ending, why: str) -> None:
    """Takes the trial back to its newest checkpoint, or to its start."""
    end_attempt(tx, attempt, ending)
    trial = tx.trials.get(attempt.trial_id)
    checkpoint = next(iter(tx.outputs.checkpoints(trial.id)), None)
    tx.curves.cut(trial, checkpoint.serial if checkpoint else 0)
    tx.layers.cut(trial, checkpoint.step if checkpoint else -1)
    tx.outputs.put(trial.id, TrialFiles(files=checkpoint.files if checkpoint else {}, weights=None))

    message = f"{why}, so the trial {f'resumes from step {checkpoint.step:,}' if checkpoint else 'starts again'}."
    tx.record(trial, ending, message)
    line = f"[sweepd] {message}\n"
    tx.logs.add(trial.id, trial.log_size, line)
    trial = tx.trials.update(trial.id, state="queued", worker=None, log_size=trial.log_size + len(line))
    if checkpoint:
        _recount(tx, sweep, trial)
    else:
        tx.trials.update(trial.id, **NOTHING_REPORTED)


def end_trial(tx: Transaction, sweep: SweepRow, trial_id: int, state: EndState, reason: str | None) -> None:
    _close(tx, trial_id, state, reason)
    counts = tx.trials.counts(sweep.id)
    if sum(counts.get(state, 0) for state in END_STATES) >= sweep.max_trials:
        end_sweep(tx, sweep, "finished")


def end_sweep(tx: Transaction, sweep: SweepRow, state: SweepState, reason: str | None = None) -> None:
    if sweep.ended_at is not None:
        return
    for attempt in tx.attempts.lock_open(sweep.id):
        end_attempt(tx, attempt, "cancelled")
    for trial in tx.trials.of(sweep.id, states=["queued", "running"]):
        why = f"Its sweep {'failed' if state == 'failed' else 'was cancelled'}; submit it again to start over."
        _close(tx, trial.id, "cancelled", why)
    tx.workers.lift_bans(sweep.id)
    tx.record(tx.sweeps.update(sweep.id, state=state, reason=reason, ended_at=tx.now), state, reason or "")


def rung_values(tx: Transaction, sweep: SweepRow, trial: TrialRow) -> list[float]:
    from sweepd_api import search  # here, so that steering a sweep does not wait for Optuna

    # What was reported before `steps` or `fit` began has no length, and is no part of the training.
    bare_length = None if trial.length else sweep.bare_length
    curve = tx.curves.of(trial, sweep.spec.metric.name)
    measured = [(point.position / length, point.value) for point in curve if (length := point.length or bare_length)]
    return search.rung_values(sweep.spec, measured)


def _close(tx: Transaction, trial_id: int, state: EndState, reason: str | None) -> None:
    tx.record(tx.trials.update(trial_id, state=state, reason=reason, ended_at=tx.now), state, reason or "")
    tx.outputs.remove_checkpoints(trial_id)
    tx.outputs.put(trial_id, tx.outputs.of(trial_id))  # so that its folder is tidied


def _recount(tx: Transaction, sweep: SweepRow, trial: TrialRow) -> None:
    """Its summary, from the points that are left."""
    metric, ends = sweep.spec.metric, tx.curves.latest(trial)
    values = [point.value for point in tx.curves.of(trial, metric.name)]
    tx.trials.update(
        trial.id,
        value=functools.reduce(metric.summarize, values, None),
        metrics={name: point.value for name, point in ends.items()},
        position=list(ends.values())[-1].position if ends else 0,
        rungs=rung_values(tx, sweep, trial),
    )
