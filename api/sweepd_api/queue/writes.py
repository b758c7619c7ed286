"""What the holder of a trial may write: reports while it runs, and one result."""

import math
from collections.abc import Collection, Sequence

from sweepd.divergence import BASELINE
from sweepd.errors import Refused
from sweepd.findings import MAX_NOTES, Findings
from sweepd.memory import CURVES as MEMORY_CURVES
from sweepd.protocol import Batch, EndState, Finish, Outcome, Receipt, Verdict
from sweepd.text import did_you_mean, listed, shortened
from sweepd.watch import non_finite_reason, watched_losses
from sweepd_api import search
from sweepd_api.queue.transitions import end_attempt, end_trial, requeue
from sweepd_api.store import AttemptRow, Store, SweepRow, Transaction, TrialRow

_REFUSALS = {
    "cancelled": "the sweep was cancelled",
    "expired": "its lease ran out",
    "finished": "it has already finished",
    "handed_back": "it was handed back",
}


def report(store: Store, batch: Batch, lease: float) -> Receipt:
    with store.write() as tx:
        attempt = _holder(tx.attempts.by_token(batch.token, lock=True))
        tx.attempts.update(attempt.id, expires_at=tx.now + lease, sequence=max(attempt.sequence, batch.sequence))
        if batch.sequence > attempt.sequence and (batch.reports or batch.log):
            _record(tx, attempt, batch)
        if batch.sequence > attempt.sequence and batch.findings:
            _record_findings(tx, attempt, batch.findings)
    if attempt.verdict or not batch.verdict_due:
        return Receipt(stop=attempt.verdict)
    return Receipt(stop=_judge(store, attempt))


def finish(store: Store, message: Finish) -> None:
    with store.write() as tx:
        sweep = tx.sweeps.get(_known(tx.attempts.by_token(message.token)).sweep_id, lock=True)
        attempt = _known(tx.attempts.by_token(message.token, lock=True))
        if attempt.ending in ("finished", "handed_back") and attempt.sequence == message.sequence:
            return
        _holder(attempt)
        tx.attempts.update(attempt.id, sequence=message.sequence)
        if message.outcome is None:
            end_attempt(tx, attempt, "handed_back")
            requeue(tx, attempt, f"The worker {attempt.worker} was stopped")
        else:
            end_attempt(tx, attempt, "finished")
            _settle(tx, sweep, tx.trials.get(attempt.trial_id), message.outcome)


def _known(attempt: AttemptRow | None) -> AttemptRow:
    if attempt is None:
        raise Refused("This attempt token is unknown; claim a trial to get one.", 409)
    return attempt


def _holder(attempt: AttemptRow | None) -> AttemptRow:
    attempt = _known(attempt)
    if attempt.ending:
        raise Refused(f"This attempt is over: {_REFUSALS[attempt.ending]}.", 409)
    return attempt


def _record(tx: Transaction, attempt: AttemptRow, batch: Batch) -> None:
    metric = tx.sweeps.get(attempt.sweep_id).spec.metric
    trial = tx.trials.get(attempt.trial_id)
    value, latest, position, length = trial.value, dict(trial.metrics), trial.position, trial.length
    for each in batch.reports:
        latest |= {name: figure for name, (_, figure) in each.values.items()}
        position, length = each.position, each.length
        if metric.name in each.values:
            value = metric.summarize(value, latest[metric.name])
            value = value if math.isfinite(value) else None
    tx.logs.add(trial.id, trial.log_size, batch.log)
    tx.trials.update(
        trial.id,
        value=value,
        metrics=latest,
        position=position,
        length=length,
        points=trial.points + tx.curves.add(attempt.id, trial.points, batch.reports),
        log_size=trial.log_size + len(batch.log),
    )


def _record_findings(tx: Transaction, attempt: AttemptRow, news: Sequence[Findings]) -> None:
    trial = tx.trials.get(attempt.trial_id)
    notes, split = {note["kind"]: note for note in trial.notes or ()}, trial.split
    for findings in news:
        notes |= {note.kind: note.model_dump() for note in findings.notes}
        split = findings.split.model_dump() if findings.split else split
        if findings.layers:
            tx.layers.put(attempt.id, findings.layers)
    tx.trials.update(trial.id, notes=list(notes.values())[:MAX_NOTES], split=split)


def _judge(store: Store, attempt: AttemptRow) -> Verdict | None:
    """Thinks outside the write lock, then stores what it found."""
    with store.read() as tx:
        sweep, trial = tx.sweeps.get(attempt.sweep_id), tx.trials.get(attempt.trial_id)
        rungs = _rung_values(tx, sweep, trial)
        losses = {
            name: [point.value for point in tx.curves.of(trial, name)] for name in watched_losses(sweep.spec.metric)
        }
        if BASELINE in trial.metrics:
            losses["loss"].insert(0, trial.metrics[BASELINE])
        others = [other for other in tx.trials.of(sweep.id) if other.id != trial.id]
    verdict = search.judge(sweep.spec, rungs, losses, others)
    with store.write() as tx:
        attempt = _holder(tx.attempts.by_token(attempt.token, lock=True))
        tx.trials.update(trial.id, rungs=rungs)
        if verdict and not attempt.verdict:
            tx.attempts.update(attempt.id, verdict_state=verdict.state, verdict_reason=verdict.reason)
    return attempt.verdict or verdict


def _rung_values(tx: Transaction, sweep: SweepRow, trial: TrialRow) -> list[float]:
    # What was reported before `steps` or `fit` began has no length, and is no part of the training.
    bare_length = None if trial.length else sweep.bare_length
    curve = tx.curves.of(trial, sweep.spec.metric.name)
    measured = [(point.position / length, point.value) for point in curve if (length := point.length or bare_length)]
    return search.rung_values(sweep.spec, measured)


def _settle(tx: Transaction, sweep: SweepRow, trial: TrialRow, outcome: Outcome) -> None:
    value = trial.value if outcome.value is None else outcome.value
    state, reason = _final_state(sweep.spec.metric.name, trial, outcome)
    if state == "completed":
        unread = outcome.unread if sweep.unread is None else [name for name in sweep.unread if name in outcome.unread]
        learned_length = sweep.length or (None if trial.length else trial.position or None)
        sweep = tx.sweeps.update(sweep.id, unread=unread, length=learned_length)
        tx.trials.update(trial.id, value=value, rungs=_rung_values(tx, sweep, trial))
    elif state == "nan":
        tx.trials.update(trial.id, value=None)
    if outcome.diagnosis and state != "completed":
        tx.trials.update(trial.id, diagnosis=outcome.diagnosis)
    end_trial(tx, sweep, trial.id, state, reason)


def _final_state(metric: str, trial: TrialRow, outcome: Outcome) -> tuple[EndState, str | None]:
    """A trial completes only with a finite value, whatever its worker says."""
    if outcome.state != "completed":
        return outcome.state, outcome.reason or "Its worker gave no reason; read its log."
    value = trial.metrics.get(metric) if outcome.value is None else outcome.value
    if value is None:
        return "failed", _never_reported(metric, set(trial.metrics) - set(MEMORY_CURVES))
    if not math.isfinite(value):
        return "nan", non_finite_reason(metric, value, "at the end")
    return "completed", None


def _never_reported(metric: str, names: Collection[str]) -> str:
    if not names:
        return f"It never reported `{metric}`; call `trial.report` with it, or return it as a plain number."
    reported = shortened(listed(f"`{name}`" for name in sorted(names)), 300)
    if metric.startswith("val_") and {"epoch_loss", "grad_norm", "lr"} <= set(names) and "val_loss" not in names:
        return f"It never reported `{metric}`, only {reported}; pass `val_data` to `trial.fit`."
    fix = did_you_mean(metric, names).rstrip(".") or "; set `metric` to one of those."
    return f"It never reported `{metric}`, only {reported}{fix}"
