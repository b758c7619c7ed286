"""What the worker that owns a trial's lease may write: reports while it runs, and at its end a result or a requeue."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence

from pydantic import ValidationError

from sweepd.divergence import non_finite_reason
from sweepd.errors import Refused
from sweepd.findings import CHANGE_IGNORED, MAX_NOTES, WEIGHTS_MOMENT, Findings, Note
from sweepd.memory import CURVES as MEMORY_CURVES
from sweepd.metadata import Metadata
from sweepd.protocol import MAX_METRIC_NAMES, Batch, EndState, Finish, Outcome, Report, TrialFiles, Weights, Write
from sweepd.spec import Metric, SweepSpec
from sweepd.text import brief, did_you_mean, listed, shortened
from sweepd_api.queue import checkpoints, failures, forks, objectives, retention, splits, timekeeping, workers
from sweepd_api.queue.transitions import (
    end_attempt,
    end_trial,
    find_attempt,
    open_attempt,
    pause_trial,
    requeue,
    require_open,
    rung_values,
)
from sweepd_api.store import AttemptRow, FileStore, Point, Store, SweepRow, Transaction, TrialRow

MAX_LOG_CHARACTERS = 20_000_000  # of all of a trial's attempts; a worker sends about a tenth of this for one
TRIALS_THAT_SHOW_A_LENGTH = 4  # if every trial may have stopped itself early; a guess
MAX_TRIALS_RERANKED = 200  # when the length grows, which it soon stops doing; a guess


class _WritesLost(Exception):
    """The database lacks writes that it has acknowledged, as after a restore or a failover."""

    def __init__(self, attempt: AttemptRow) -> None:
        self.attempt = attempt


def report(store: Store, batch: Batch, lease: float) -> AttemptRow:
    """Stores a batch and renews the lease. Returns the attempt, with the verdict that it had before."""
    with _writing(store) as tx:
        if any(
            each.suggested or each.metadata for each in batch.findings
        ):  # they change the sweep, whose lock comes first
            tx.sweeps.get(find_attempt(tx, batch.token).sweep_id, lock=True)
        attempt = _apply(tx, open_attempt(tx, batch.token, lock=True), batch, lease)
        if batch.device:
            tx.workers.note_device(attempt.worker, batch.device.model_dump(), tx.now)
        if attempt.verdict_state == "paused" and not batch.can_pause:
            tx.attempts.update(attempt.id, verdict_state=None, verdict_reason=None, paused_at=None)
    return attempt


@contextlib.contextmanager
def _writing(store: Store) -> Iterator[Transaction]:
    """A transaction that requeues the trial on `_WritesLost`, since a gap in its curves could give a wrong value."""
    try:
        with store.write() as tx:
            yield tx
    except _WritesLost as lost:
        with store.write() as tx:
            sweep = tx.sweeps.get(lost.attempt.sweep_id, lock=True)
            attempt = open_attempt(tx, lost.attempt.token, lock=True)
            stored = tx.curves.next_serial(attempt.trial_id)
            for checkpoint in tx.outputs.checkpoints(attempt.trial_id):
                if checkpoint.serial > stored:  # it came after the loss
                    tx.outputs.remove_checkpoints(attempt.trial_id, checkpoint.step)
            requeue(tx, sweep, attempt, "handed_back", "The database has gone back and lost some of its reports")
        raise Refused("This attempt is over: the database has gone back and lost some of its reports.", 409) from None


def _apply(tx: Transaction, attempt: AttemptRow, write: Write, lease: float) -> AttemptRow:
    """Applies a write once, however often it is sent. Returns the attempt with its time brought up to date."""
    if write.acknowledged > attempt.sequence:
        raise _WritesLost(attempt)
    times = timekeeping.at_write(attempt, write, tx.now, lease)
    tx.attempts.update(
        attempt.id,
        **times,
        expires_at=tx.now + lease,
        sequence=max(attempt.sequence, write.sequence),
        start_seconds=write.start_seconds if attempt.start_seconds is None else attempt.start_seconds,
    )
    if write.sequence > attempt.sequence and (write.reports or write.log):
        _record(tx, attempt, write)
    if write.sequence > attempt.sequence and write.findings:
        _record_findings(tx, attempt, write.findings)
    return attempt._replace(**times)


def _record(tx: Transaction, attempt: AttemptRow, batch: Write) -> None:
    trial, spec = tx.trials.with_spec(attempt.trial_id)
    metric = spec.metric
    value, latest, position, length = trial.value, dict(trial.metrics), trial.position, trial.length
    reports = _without_replaced(tx, trial, batch.reports)
    for each in reports:
        latest |= {name: number for name, (_, number) in each.values.items()}
        if each.length and not length and not spec.command:
            value = None  # what came before `steps` or `fit` is no part of the training
        position, length = each.position, each.length
        if metric.name in each.values and not (length and position == 0):
            value = metric.summarize(value, latest[metric.name])
    if len(latest.keys() - MEMORY_CURVES) > MAX_METRIC_NAMES:
        raise Refused(f"A trial may report {MAX_METRIC_NAMES:,} names; keep the step out of the name.", 422)
    log = batch.log if trial.log_size < MAX_LOG_CHARACTERS else ""
    if log and trial.log_size + len(log) >= MAX_LOG_CHARACTERS:
        log += "\n[sweepd] The log is full, so the rest is left out.\n"
    tx.logs.add(trial.id, trial.log_size, log)
    tx.trials.note_progress(
        trial.id,
        value=value,
        metrics=latest,
        position=position,
        length=length,
        points=trial.points + tx.curves.add(attempt.id, trial.points, reports),
        log_size=trial.log_size + len(log),
    )


def _without_replaced(tx: Transaction, trial: TrialRow, reports: Sequence[Report]) -> Sequence[Report]:
    """Drops the hook's points of each name that the training has begun to report itself, so that no curve has both."""
    if not (since := {name: report.serial for report in reports for name in report.replaces}):
        return reports
    tx.curves.remove(trial.id, since)
    kept = ({name: it for name, it in each.values.items() if each.serial >= since.get(name, 0)} for each in reports)
    return [each.model_copy(update={"values": values}) for each, values in zip(reports, kept, strict=True)]


def _record_findings(tx: Transaction, attempt: AttemptRow, updates: Sequence[Findings]) -> None:
    trial = tx.trials.get(attempt.trial_id)
    notes, split = {note["kind"]: note for note in trial.notes or ()}, trial.split
    for findings in updates:
        notes |= {note.kind: note.model_dump() for note in findings.notes}
        if findings.split:
            split = None if findings.fits_uncut else findings.split.model_dump()
        if findings.layers:
            tx.layers.put(attempt.id, findings.layers)
        if findings.suggested and (sweep := tx.sweeps.get(attempt.sweep_id)).spec.objective:
            objectives.record_suggestions(tx, sweep, tx.trials.get(trial.id), findings.suggested)
        if findings.metadata:
            with contextlib.suppress(ValidationError):  # the trial has checked it
                changes = Metadata(**findings.metadata).model_dump(exclude_unset=True)
                tx.trials.update(trial.id, metadata={**(tx.trials.get(trial.id).metadata or {}), **changes})
        if findings.user_attrs:
            objectives.record_user_attrs(tx, tx.trials.get(trial.id), findings.user_attrs)
    tx.trials.update(trial.id, notes=list(notes.values())[:MAX_NOTES], split=split)


def finish(store: Store, files: FileStore, message: Finish, lease: float) -> None:
    uploads = [*(message.weights.files if message.weights else ()), *(message.files or {}).values()]
    uploads += message.checkpoint.stored_files if message.checkpoint else []
    if uploads:  # outside the lock, since a bucket is slow to answer
        with store.read(snapshot=False) as tx:
            attempt = find_attempt(tx, message.token)
        checkpoints.require_uploaded(files, attempt, () if attempt.ending else uploads)
    with _writing(store) as tx:
        sweep = tx.sweeps.get(find_attempt(tx, message.token).sweep_id, lock=True)
        attempt, outcome = find_attempt(tx, message.token, lock=True), message.outcome
        has_files = bool(uploads or (outcome and tx.outputs.checkpoints(attempt.trial_id)))
        if attempt.ending in (None, "expired", "cancelled") or attempt.sequence != message.sequence:  # not a repeat
            attempt = _apply(tx, require_open(attempt), message, lease)
            _end_attempt(tx, tx.sweeps.get(sweep.id), attempt, message, lease)
        trial = tx.trials.get(attempt.trial_id)
    is_sure = bool(outcome and (outcome.at_setup or outcome.state == "completed"))  # it never reported the metric
    failures.after_attempt(store, trial, is_sure=is_sure, is_expected=bool(outcome and outcome.is_caught))
    if has_files:  # or else it can wait for the lease watcher
        checkpoints.remove_orphans(store, files)


def _end_attempt(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, message: Finish, lease: float) -> None:
    if message.outcome is None and message.pauses and attempt.paused_at:
        pause_trial(tx, sweep, attempt)
        forks.start_next_stage(tx, sweep, tx.trials.get(attempt.trial_id))
    elif message.outcome is None and (message.batch_size or message.split_obstacle):
        splits.run_again(tx, sweep, attempt, message)
    elif message.outcome is None:
        _requeue(tx, sweep, attempt, message, lease)
    elif message.outcome.is_caught or not failures.leave_to_another_worker(tx, sweep, attempt, message.outcome, lease):
        end_attempt(tx, attempt, "finished")
        _store_result(tx, sweep, tx.trials.get(attempt.trial_id), message, message.outcome)


def _requeue(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, message: Finish, lease: float) -> None:
    why = (message.why or f"The worker {attempt.worker} was stopped").rstrip(".")
    if message.bad_checkpoint and attempt.resumed_from is not None:
        # It may be the worker that lacks a package or the memory, so one other tries before the checkpoint goes.
        others = workers.untried_workers(tx, sweep, attempt.trial_id, lease) - {attempt.worker}
        if others and not tx.attempts.set_aside_from(attempt.trial_id):
            requeue(tx, sweep, attempt, "set_aside", f"{why} on {attempt.worker}")
            return
        tx.outputs.remove_checkpoints(attempt.trial_id, attempt.resumed_from)
    if message.cannot_resume:
        sweep = tx.sweeps.update(sweep.id, resume_error=f"Trial {attempt.trial_number}: {why}")
        tx.outputs.remove_checkpoints(attempt.trial_id)
    if message.max_group:
        failures.regroup(tx, sweep, attempt, message.max_group, why)
        return
    if message.needs_room:
        tx.trials.update(attempt.trial_id, runs_alone=True)
    failures.requeue_or_set_aside(tx, sweep, attempt, why, lease)


def _store_result(tx: Transaction, sweep: SweepRow, trial: TrialRow, message: Finish, outcome: Outcome) -> None:
    metric = sweep.spec.metric
    value = next((it for it in (outcome.value, trial.value) if it is not None), trial.metrics.get(metric.name))
    state, reason = _final_state(sweep.spec, trial, outcome)
    weights = message.weights if state == "completed" and trial.confirms is None else None
    if message.files is not None or weights:
        files = tx.outputs.of(trial.id).files if message.files is None else message.files
        tx.outputs.put(trial.id, TrialFiles(files=files, weights=weights))
    if state == "completed":
        unread = outcome.unread if sweep.unread is None else [name for name in sweep.unread if name in outcome.unread]
        sweep, curve = tx.sweeps.update(sweep.id, unread=unread), tx.curves.of(trial, metric.name)
        if not (trial.length or trial.unlike):
            # Other metrics that follow the last score were counted as the start of one more epoch.
            position = curve[-1].position if curve and "epoch" not in trial.metrics else trial.position
            trial = tx.trials.update(trial.id, position=position)
            sweep = _learn_length(tx, sweep, trial, curve, is_cut_short=outcome.is_cut_short)
        tx.trials.update(trial.id, value=value, rungs=rung_values(tx, sweep, trial, curve))
    if weights and weights.value not in (None, value):
        note = Note(kind=WEIGHTS_MOMENT, message=_weights_of_another_step(metric, weights, value))
        tx.trials.update(trial.id, notes=[note.model_dump(), *(trial.notes or ())][:MAX_NOTES])
    if state == "completed" and (
        ignored := sorted({*outcome.unread} & {*(trial.changed or ())} - sweep.spec.space.deciding)
    ):
        finding = f"Its code never read {listed(f'`{name}`' for name in ignored)}, so that change made no difference"
        note = Note(kind=CHANGE_IGNORED, message=f"{finding}; read it from `trial.params`.")
        tx.trials.update(trial.id, notes=[note.model_dump(), *(tx.trials.get(trial.id).notes or ())][:MAX_NOTES])
    if state != "completed":
        is_excused = (outcome.diagnosis or {}).get("cause") == "other_process"  # it says nothing of the hyperparameters
        value = None if state == "nan" else trial.value
        tx.trials.update(trial.id, diagnosis=outcome.diagnosis, value=value, is_excused=is_excused)
    end_trial(tx, trial.id, state, reason)
    if outcome.is_caught is False and sweep.state == "running":
        failures.pause_sweep(tx, sweep, tx.trials.get(trial.id), "its objective raised an error that `catch` lacks")
    if state == "completed" and message.checkpoint:
        tx.outputs.add_checkpoint(trial.id, message.checkpoint.model_copy(update={"parent": None}))
    if state == "completed" and (weights or message.checkpoint or message.files):
        retention.keep_leaders(tx, sweep)


def _learn_length(
    tx: Transaction, sweep: SweepRow, trial: TrialRow, curve: Sequence[Point], *, is_cut_short: bool
) -> SweepRow:
    """A full training is as long as the longest completed one, once that is unlikely to have stopped itself early."""
    longest = max(trial.position, sweep.length or 0)
    if sweep.length is None:
        others = tx.trials.of(sweep.id, states=["completed"], limit=TRIALS_THAT_SHOW_A_LENGTH)
        lengths = [other.position for other in others if not other.length]
        costs = [sweep.spec.metric.cost(point.value) for point in curve]
        longest = max([longest, *lengths])
        # Early stopping waits for scores that are no better, so it never ends on a new best. A constant says nothing.
        ran_to_an_end = trial.position in lengths or len({*costs}) <= 1 or costs[-1] < min(costs[:-1])
        if not ((ran_to_an_end and not is_cut_short) or len(lengths) + 1 >= TRIALS_THAT_SHOW_A_LENGTH):
            return sweep
    if longest <= (sweep.length or 0):
        return sweep
    sweep = tx.sweeps.update(sweep.id, length=longest)
    for other in tx.trials.of(sweep.id, states=["completed", "pruned"], limit=MAX_TRIALS_RERANKED):
        if not (other.length or sweep.spec.metric.reports):
            tx.trials.update(other.id, rungs=rung_values(tx, sweep, other))
    return sweep


def _weights_of_another_step(metric: Metric, weights: Weights, value: float | None) -> str:
    is_better = value is not None and metric.cost(weights.value or 0) < metric.cost(value)
    fix = " To rank by the best, add `summary: best` to `metric`." * (is_better and metric.summary == "last")
    return (
        f"Its weights did not earn its value of {brief(value)}. They are from {weights.moment}, "
        f"where `{metric.name}` was {brief(weights.value)}.{fix}"
    )


def _final_state(spec: SweepSpec, trial: TrialRow, outcome: Outcome) -> tuple[EndState, str | None]:
    """A trial completes only with a finite value, whatever its worker says."""
    if outcome.state != "completed":
        return outcome.state, outcome.reason or "Its worker gave no reason; read its log."
    metric = spec.metric.name
    value = trial.metrics.get(metric) if outcome.value is None else outcome.value
    if value is None:
        from_hook = () if "epoch_loss" in trial.metrics else ("grad_norm", "lr")  # `fit` reports them itself
        names = {*trial.metrics} - {*MEMORY_CURVES, *from_hook}
        never = (_never_printed if spec.command else _never_reported)(metric, names)
        return "failed", f"{never} {outcome.reason or ''}".rstrip()
    if not math.isfinite(value):
        return "nan", non_finite_reason(metric, value, "at the end")
    for name in spec.result_names:
        if name not in trial.metrics:
            reason = (_never_printed if spec.command else _never_reported)(name, {*trial.metrics} - {*MEMORY_CURVES})
            return "failed", reason.replace("set `metric` to", "change the sweep file to name")
        if not math.isfinite(trial.metrics[name]):
            return "nan", non_finite_reason(name, trial.metrics[name], "at the end")
    if trial.schedule:
        return "failed", "It could not be paused for the next stage of its schedule, so it is no replay of that."
    return "completed", None


def _never_printed(metric: str, names: Collection[str]) -> str:
    others = f", only {shortened(listed(f'`{name}`' for name in sorted(names)), 300)}" if names else ""
    fix = did_you_mean(metric, names).rstrip(".") or "; set `metric` to what it prints, or give that a `pattern`."
    return f"It never printed or logged `{metric}`{others}{fix}"


def _never_reported(metric: str, names: Collection[str]) -> str:
    if not names:
        return f"It never reported `{metric}`; call `trial.report` with it, or return it as a plain number."
    reported = shortened(listed(f"`{name}`" for name in sorted(names)), 300)
    if metric.startswith("val_") and {"epoch_loss", "grad_norm", "lr"} <= set(names) and "val_loss" not in names:
        return f"It never reported `{metric}`, only {reported}; pass `val_data` to `trial.fit`."
    fix = did_you_mean(metric, names).rstrip(".") or "; set `metric` to one of those."
    return f"It never reported `{metric}`, only {reported}{fix}"
