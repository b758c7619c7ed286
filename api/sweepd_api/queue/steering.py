"""What people do to a sweep."""

from collections.abc import Collection

from sweepd.errors import Refused
from sweepd.protocol import END_STATES
from sweepd.spec.mistakes import got
from sweepd_api.queue.transitions import end_sweep
from sweepd_api.store import FileStore, Store, SweepRow, Transaction, TrialRow


def cancel(store: Store, sweep_id: str) -> None:
    with store.write() as tx:
        sweep = tx.sweeps.get(sweep_id, lock=True)
        if sweep.state != "cancelled":
            _require_unended(sweep, "cancelled")
            end_sweep(tx, sweep, "cancelled")


def pause(store: Store, sweep_id: str) -> None:
    """A paused sweep hands out no trials; those that are running go on."""
    with store.write() as tx:
        sweep = tx.sweeps.get(sweep_id, lock=True)
        _require_unended(sweep, "paused")
        if sweep.state != "paused":
            tx.record(tx.sweeps.update(sweep_id, state="paused"), "paused", "")


def resume(store: Store, files: FileStore, sweep_id: str, code: str | None = None) -> None:
    """Also gives the workers that were set aside another chance."""
    with store.write() as tx:
        sweep = tx.sweeps.get(sweep_id, lock=True)
        _require_unended(sweep, "resumed")
        has_new_code = code not in (None, sweep.spec.code)
        if code and has_new_code:
            require_code(files, code)
            files.link_code(sweep_id, code)
            tx.sweeps.update(sweep_id, spec={**sweep.spec.stored(), "code": code})
        tx.workers.lift_bans(sweep_id)
        if sweep.reason:  # it paused itself, and the cause has been seen to
            _excuse_failures(tx, sweep)
        if sweep.state == "paused" or has_new_code:
            sweep = tx.sweeps.update(sweep_id, state="running", reason=None, resumed_at=tx.now)
            tx.record(sweep, "resumed", "With new code." if has_new_code else "")


def retry(store: Store, sweep_id: str, number: int, request_id: str | None = None) -> int:
    """Queues a new trial with the same parameters, beyond the budget, and returns its number."""
    with store.write() as tx:
        sweep = tx.sweeps.get(sweep_id, lock=True)
        if request_id and (made := tx.trials.of(sweep_id, request_id=request_id)):
            return made[0].number
        trial = tx.trials.numbered(sweep, number)
        if trial.state not in END_STATES:
            raise Refused(f"Trial {number} is still {trial.state}; only one that has ended can be retried.", 409)
        if sweep.state == "finished":
            sweep = tx.sweeps.update(sweep_id, state="running", ended_at=None, resumed_at=tx.now)
        _require_unended(sweep, "given more trials")
        return _run_again(tx, sweep, [trial], request_id)


def delete(store: Store, files: FileStore, sweep_id: str) -> None:
    with store.write() as tx:
        if tx.sweeps.get(sweep_id, lock=True).state == "running":
            raise Refused(f"Sweep {sweep_id} is running; cancel or pause it first.", 409)
        tx.attempts.lock_open(sweep_id)
        tx.sweeps.remove(sweep_id)
        code_in_use = tx.sweeps.code_ids()
    files.remove_sweep(sweep_id, code_in_use=code_in_use)


def require_code(files: FileStore, code: str) -> None:
    if files.find(code) is None:
        raise Refused(f"code: expected null, or the id that POST /api/v1/code gave for an archive, {got(code)}.", 422)


def _excuse_failures(tx: Transaction, sweep: SweepRow) -> None:
    """They said nothing of their parameters. A grid that is to be covered whole gets its cells again."""
    ended = tx.trials.of(sweep.id, states=["failed", "crashed", "hung"])
    failures = [trial for trial in ended if not trial.is_excused and (trial.ended_at or 0) >= (sweep.resumed_at or 0)]
    if sweep.spec.max_trials == sweep.spec.grid_size and sweep.spec.search in ("grid", "auto") and failures:
        _run_again(tx, sweep, failures, None)
    for trial in failures:
        tx.trials.update(trial.id, is_excused=True)


def _run_again(tx: Transaction, sweep: SweepRow, trials: Collection[TrialRow], request_id: str | None) -> int:
    first = sum(tx.trials.counts(sweep.id).values())
    for number, trial in enumerate(trials, first):
        again = tx.trials.add(sweep.id, number, trial.params, tx.now, retry_of=trial.number, request_id=request_id)
        tx.record(again, "queued", f"It runs trial {trial.number} again.")
    tx.sweeps.update(sweep.id, retries=sweep.retries + len(trials))
    return first


def _require_unended(sweep: SweepRow, wish: str) -> None:
    if sweep.ended_at is not None:
        raise Refused(f"Sweep {sweep.id} has ended as `{sweep.state}`, so it cannot be {wish}.", 409)
