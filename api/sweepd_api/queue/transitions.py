"""How attempts, trials and sweeps end. Callers of the helpers hold the sweep's lock."""

from sweepd.errors import Refused
from sweepd.protocol import END_STATES, EndState, SweepState
from sweepd_api.store import AttemptRow, Store, SweepRow, Transaction
from sweepd_api.store.attempts import Ending
from sweepd_api.store.trials import NOTHING_REPORTED

MAX_LOST_WORKERS = 3


def cancel(store: Store, sweep_id: str) -> None:
    with store.write() as tx:
        sweep = tx.sweeps.get(sweep_id, lock=True)
        if sweep.state != "cancelled":
            _require_unended(sweep, "cancelled")
            end_sweep(tx, sweep, "cancelled")


def set_paused(store: Store, sweep_id: str, paused: bool) -> None:
    """A paused sweep hands out no trials; those that are running go on."""
    with store.write() as tx:
        _require_unended(tx.sweeps.get(sweep_id, lock=True), "paused" if paused else "resumed")
        tx.sweeps.update(sweep_id, state="paused" if paused else "running")


def requeue_expired(store: Store) -> None:
    """One pass over the leases. Any number of servers may run it at once."""
    with store.read() as tx:
        suspects = [attempt for attempt in tx.attempts.open() if attempt.is_overdue(tx.now)]
    for suspect in suspects:
        with store.write() as tx:
            sweep = tx.sweeps.get(suspect.sweep_id, lock=True)
            attempt = tx.attempts.by_token(suspect.token, lock=True)
            if attempt and attempt.is_overdue(tx.now):
                _expire(tx, sweep, attempt)


def extend_leases(store: Store, lease: float) -> None:
    """For a server that is back from an absence, during which workers could not renew."""
    with store.read() as tx:
        held = tx.attempts.open()
    for attempt in held:
        with store.write() as tx:
            tx.attempts.update(attempt.id, expires_at=max(attempt.expires_at, tx.now + lease))


def end_attempt(tx: Transaction, attempt: AttemptRow, ending: Ending) -> None:
    tx.attempts.update(attempt.id, ended_at=tx.now, ending=ending)


def requeue(tx: Transaction, attempt: AttemptRow, why: str) -> None:
    trial = tx.trials.get(attempt.trial_id)
    note = f"[sweepd] {why}, so the trial starts again.\n"
    tx.logs.add(trial.id, trial.log_size, note)
    tx.trials.update(trial.id, state="queued", worker=None, log_size=trial.log_size + len(note), **NOTHING_REPORTED)


def end_trial(tx: Transaction, sweep: SweepRow, trial_id: int, state: EndState, reason: str | None) -> None:
    tx.trials.update(trial_id, state=state, reason=reason, ended_at=tx.now)
    counts = tx.trials.counts(sweep.id)
    if sum(counts.get(state, 0) for state in END_STATES) >= sweep.spec.max_trials:
        end_sweep(tx, sweep, "finished")


def end_sweep(tx: Transaction, sweep: SweepRow, state: SweepState, reason: str | None = None) -> None:
    if sweep.ended_at is not None:
        return
    for attempt in tx.attempts.lock_open(sweep.id):
        end_attempt(tx, attempt, "cancelled")
    for trial in tx.trials.of(sweep.id, states=["queued", "running"]):
        why = f"Its sweep {'failed' if state == 'failed' else 'was cancelled'}; submit it again to start over."
        tx.trials.update(trial.id, state="cancelled", reason=why, ended_at=tx.now)
    tx.sweeps.update(sweep.id, state=state, reason=reason, ended_at=tx.now)


def _expire(tx: Transaction, sweep: SweepRow, attempt: AttemptRow) -> None:
    end_attempt(tx, attempt, "expired")
    if tx.attempts.expiries(attempt.trial_id) < MAX_LOST_WORKERS:
        requeue(tx, attempt, f"The worker {attempt.worker} stopped answering")
    else:
        reason = f"Its worker vanished {MAX_LOST_WORKERS} times, last {attempt.worker}; check that machine."
        end_trial(tx, sweep, attempt.trial_id, "lost", reason)


def _require_unended(sweep: SweepRow, wish: str) -> None:
    if sweep.ended_at is not None:
        raise Refused(f"Sweep {sweep.id} has ended as `{sweep.state}`, so it cannot be {wish}.", 409)
