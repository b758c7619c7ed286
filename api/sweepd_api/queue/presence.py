"""Which workers there are, and what each can do."""

from datetime import UTC, datetime

from sweepd.protocol import Presence, WorkerInfo
from sweepd_api.store import Store, Transaction
from sweepd_api.store.workers import WorkerRow

FORGOTTEN_SECONDS = 24 * 3600


def announce(store: Store, presence: Presence) -> None:
    with store.write() as tx:
        if presence.sweep and not presence.leaving:
            tx.sweeps.get(presence.sweep)
        tx.workers.put(WorkerRow(presence.worker, presence.sweep, presence.problem, tx.now, presence.leaving))


def note_call(store: Store, name: str, sweep_id: str | None, lease: float) -> None:
    """An idle worker asks every second, so most of its calls write nothing."""
    with store.read() as tx:
        known = tx.workers.get(name)
        if known and not (known.problem or known.has_left) and tx.now - known.last_seen < lease / 4:
            return
    announce(store, Presence(worker=name, sweep=sweep_id))


def forget_the_long_gone(store: Store) -> None:
    with store.write() as tx:
        tx.workers.forget(before=tx.now - FORGOTTEN_SECONDS)


def untried_workers(tx: Transaction, sweep_id: str, trial_id: int, lease: float) -> set[str]:
    """Those that could take this trial, now or after their own, and have not been set aside from it."""
    busy = {attempt.worker for attempt in tx.attempts.open()}
    alive = [each for each in tx.workers.all() if each.name in busy or _is_heard(tx, each, lease)]
    able = {each.name for each in alive if not each.problem and each.sweep_id in (None, sweep_id)}
    return able - tx.attempts.set_aside_from(trial_id) - {ban.worker for ban in tx.workers.bans(tx.now, sweep_id)}


def workers(store: Store, lease: float) -> list[WorkerInfo]:
    with store.read() as tx:
        held = {attempt.worker: attempt for attempt in tx.attempts.open()}
        bans = {ban.worker: f"From sweep {ban.sweep_id}: {ban.reason}" for ban in tx.workers.bans(tx.now)}
        known = {each.name: each for each in tx.workers.all()}
        found = []
        for name in sorted({*known, *held}):
            worker, attempt = known.get(name) or WorkerRow(name, None, None, 0, False), held.get(name)
            reason = worker.problem or bans.get(name)
            seen = max(worker.last_seen, attempt.expires_at - lease if attempt else 0)
            is_silent = tx.now - seen > lease
            at_work = "busy" if attempt else "set_aside" if reason else "idle"
            found.append(
                WorkerInfo.model_validate(
                    {
                        "name": name,
                        "state": "left" if worker.has_left else "silent" if is_silent else at_work,
                        "sweep": attempt and attempt.sweep_id,
                        "trial": attempt and tx.trials.get(attempt.trial_id).number,
                        "reason": reason,
                        "last_seen": datetime.fromtimestamp(seen, UTC),
                    }
                )
            )
    return found


def _is_heard(tx: Transaction, worker: WorkerRow, lease: float) -> bool:
    return not worker.has_left and tx.now - worker.last_seen < lease
