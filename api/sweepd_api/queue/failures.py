"""Decides whether a trial is retried, and keeps a broken worker or broken code from spending the budget.

Failures count as alike when their reasons differ only in numbers. Those reasons quote the user's own exceptions, so
a code could not tell them apart.
"""

from sweepd.protocol import Outcome
from sweepd.spec.model import MAX_GROUP
from sweepd.text import signature
from sweepd_api.queue import scheduling, workers
from sweepd_api.queue.splits import SplitPlan
from sweepd_api.queue.transitions import end_attempt, end_trial, requeue
from sweepd_api.store import AttemptRow, Store, SweepRow, Transaction, TrialRow
from sweepd_api.store.attempts import Ending
from sweepd_api.store.workers import Ban

# These limits are guesses.
BAN_LEASES = 10  # then the worker may try again, at no cost to the sweep
SURE_FAILURES = 3  # of a kind that hyperparameters rarely cause
ALIKE_FAILURES = 5
MAX_FAILURES_COMPARED = 200  # the latest
MAX_ATTEMPTS = 5  # from one checkpoint, or from the start
MAX_LOST_WORKERS = 3  # among those; fewer, since each costs a lease, and the trial may be what kills them
MAX_LOST_TRIALS = 3  # in a row

FAILURES = ("failed", "crashed", "hung")
_SCORED = ("completed", "pruned", "paused")


def try_again(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, ending: Ending, why: str) -> None:
    """Requeues a trial whose attempt was cut off, unless it has started from the same place too often.

    A trial that gets further each time is only unlucky, as on preemptible machines.
    """
    attempts = _attempts_without_progress(tx, attempt.trial_id)
    lost_workers = sum((each.ending or ending) == "expired" for each in attempts)
    if lost_workers == MAX_LOST_WORKERS - 1 and ending == "expired" and sweep.spec.fuse:
        tx.trials.update(attempt.trial_id, max_group=1)  # so that it is not lost for what another member does
    if lost_workers >= MAX_LOST_WORKERS:
        reason = f"Its worker vanished {MAX_LOST_WORKERS} times, last {attempt.worker}; check that machine."
    elif len(_since_resume(sweep, attempts)) >= MAX_ATTEMPTS:
        place = "its start" if (step := attempts[0].resumed_from) is None else f"step {step:,}"
        reason = (
            f"{MAX_ATTEMPTS} attempts from {place} were cut off before they saved a checkpoint. The last: {why}. "
            "Give it longer on a worker, or let it save; `sweepd retry` runs it again."
        )
    else:
        requeue(tx, sweep, attempt, ending, why)
        return
    end_attempt(tx, attempt, ending)
    end_trial(tx, attempt.trial_id, "lost", reason)


def requeue_or_set_aside(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, why: str, lease: float) -> None:
    """For a trial that its worker gave back. It is not lost through one worker alone while another could try it."""
    names = [each.worker for each in _since_resume(sweep, _attempts_without_progress(tx, attempt.trial_id))]
    is_suspect = names == [attempt.worker] * MAX_ATTEMPTS
    if is_suspect and workers.untried_workers(tx, sweep, attempt.trial_id, lease) - {attempt.worker}:
        _set_aside(tx, sweep, attempt, why, lease)
    else:
        try_again(tx, sweep, attempt, "handed_back", why)


def regroup(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, max_group: int, why: str) -> None:
    """For a trial whose fused group has failed, or could not take it. Only a trial that runs alone is ever blamed."""
    limit = min(max_group, tx.trials.get(attempt.trial_id).max_group or MAX_GROUP)
    tx.trials.update(attempt.trial_id, max_group=limit)
    tx.attempts.update(attempt.id, was_regrouped=True)
    requeue(tx, sweep, attempt, "handed_back", why)


def leave_to_another_worker(
    tx: Transaction, sweep: SweepRow, attempt: AttemptRow, outcome: Outcome, lease: float
) -> bool:
    """If the worker may be to blame, sets it aside and leaves the trial to another."""
    if outcome.state not in FAILURES or tx.trials.has_any(sweep.id, _SCORED, worker=attempt.worker):
        return False
    if tx.trials.get(attempt.trial_id).is_added and not outcome.at_setup:  # its values are the likelier cause
        return False
    healthy = tx.trials.workers(sweep.id, _SCORED)
    failed = tx.trials.last_ended(sweep.id, states=FAILURES, limit=MAX_FAILURES_COMPARED)
    failed_alike = {trial.worker for trial in failed if _is_like(trial.reason, outcome.reason)}
    if healthy & failed_alike or not (outcome.at_setup or failed_alike):
        return False
    others = workers.untried_workers(tx, sweep, attempt.trial_id, lease) - {attempt.worker}
    may_wait = healthy and failed_alike and not tx.attempts.set_aside_from(attempt.trial_id)  # for one to come
    is_in_doubt = failed_alike <= {attempt.worker} and (others or may_wait)
    if not (others & healthy or is_in_doubt):
        return False
    _set_aside(tx, sweep, attempt, outcome.reason or outcome.state, lease)
    return True


def after_attempt(store: Store, trial: TrialRow, *, is_sure: bool = False, is_expected: bool = False) -> None:
    """Once an attempt's end is committed, advances its sweep, and pauses that if its trials keep failing alike.

    A failure `is_sure` if hyperparameters rarely cause its kind, and `is_expected` if the user has said so.
    """
    if trial.state != "queued":
        scheduling.advance(store, trial.sweep_id)  # first, since a sweep that has ended need not pause itself
    if is_expected or trial.state not in (*FAILURES, "lost"):
        return
    with store.write() as tx:
        if (sweep := tx.sweeps.find(trial.sweep_id, lock=True)) is None:
            return
        if trial.state in FAILURES:  # it has counted, so the workers that failed alike were not to blame
            bans = tx.workers.bans(tx.now, sweep.id)
            tx.workers.lift_bans(sweep.id, [ban.worker for ban in bans if _is_like(ban.reason, trial.reason)])
        if sweep.state == "running" and (why := _why_pause(tx, sweep, trial, is_sure)):
            pause_sweep(tx, sweep, trial, why)


def pause_sweep(tx: Transaction, sweep: SweepRow, trial: TrialRow, why: str) -> None:
    reason = f"It paused itself, since {why}. Trial {trial.number}: {trial.reason}"
    tx.record(tx.sweeps.update(sweep.id, state="paused", reason=reason), "paused", reason)


def _why_pause(tx: Transaction, sweep: SweepRow, trial: TrialRow, is_sure: bool) -> str | None:
    if trial.state == "lost":
        latest = tx.trials.last_ended(sweep.id, since=sweep.resumed_at or 0, limit=MAX_LOST_TRIALS)
        are_all_lost = [each.state for each in latest] == ["lost"] * MAX_LOST_TRIALS
        return f"{MAX_LOST_TRIALS} trials in a row were lost" if are_all_lost else None
    which = _first_trials_failed(tx, sweep, trial, is_sure) or _finalists_failed(tx, sweep, trial)
    return which and f"{which} failed alike"


def _attempts_without_progress(tx: Transaction, trial_id: int) -> list[AttemptRow]:
    """The trial's attempts from the checkpoint that it would start from next."""
    newest = next((checkpoint.step for checkpoint in tx.outputs.checkpoints(trial_id)), None)
    first = SplitPlan.of(tx.trials.get(trial_id)).since_attempt
    return [each for each in tx.attempts.of(trial_id) if each.resumed_from == newest and each.number >= first]


def _since_resume(sweep: SweepRow, attempts: list[AttemptRow]) -> list[AttemptRow]:
    """The attempts that count, so that a user who stops and resumes a sweep does not lose trials by it."""
    return [each for each in attempts if _counts(each) and each.started_at >= (sweep.resumed_at or 0)]


def _counts(attempt: AttemptRow) -> bool:
    return attempt.ending != "set_aside" and not attempt.was_regrouped


def _set_aside(tx: Transaction, sweep: SweepRow, attempt: AttemptRow, reason: str, lease: float) -> None:
    tx.workers.ban(Ban(sweep.id, attempt.worker, reason, tx.now + BAN_LEASES * lease))
    requeue(tx, sweep, attempt, "set_aside", f"The worker {attempt.worker} may be at fault ({reason.rstrip('.')})")


def _first_trials_failed(tx: Transaction, sweep: SweepRow, trial: TrialRow, is_sure: bool) -> str | None:
    running = tx.trials.of(sweep.id, states=["running"])
    # Failures come in sooner than results do, so the more trials are under way, the more failures it takes.
    needed = SURE_FAILURES if is_sure else ALIKE_FAILURES + len(running)
    ended = tx.trials.first_ended(sweep.id, since=sweep.resumed_at or 0, limit=needed + len(running) + ALIKE_FAILURES)
    if len(ended) < needed or not all(_is_like(each.reason, trial.reason) for each in ended):
        return None
    longest = max((each.ended_at or 0) - each.started_at for each in ended)
    runs_longer = any(each.metrics and tx.now - each.started_at > 2 * longest for each in running)
    waits_further_on = tx.trials.has_any(sweep.id, ["paused"]) and not all(each.rungs for each in ended)
    return None if runs_longer or waits_further_on else f"{len(ended)} trials in a row"


def _finalists_failed(tx: Transaction, sweep: SweepRow, trial: TrialRow) -> str | None:
    """Pruned trials never meet an error that comes after the training, so one finalist after another would."""
    if trial.progress_in(sweep) != 1 or tx.trials.has_any(sweep.id, ["completed"]):
        return None
    latest = tx.trials.last_ended(sweep.id, states=FAILURES, limit=MAX_FAILURES_COMPARED)
    failed = (each for each in latest if not each.is_excused)
    count = sum(each.progress_in(sweep) == 1 and _is_like(each.reason, trial.reason) for each in failed)
    return f"all {count} trials that got to their end" if count >= ALIKE_FAILURES else None


def _is_like(reason: str | None, other: str | None) -> bool:
    return signature(reason) == signature(other)
