"""Gives a worker a trial: one that is waiting, or else a new one from the search."""

import logging
import secrets
import threading
from typing import Any

from sweepd.errors import Refused
from sweepd.protocol import Assignment, Claim, ClaimRequest, Rules
from sweepd_api import search
from sweepd_api.queue.transitions import end_sweep
from sweepd_api.store import FileStore, Store, SweepRow, Transaction, TrialRow

log = logging.getLogger(__name__)

# Guards nothing in the database. It only saves this server's threads from all computing the same suggestion.
_taking_turns = threading.Lock()


class _Outdated(Exception):
    """Another server added a trial while the suggestion was being computed."""


def claim(store: Store, files: FileStore, request: ClaimRequest, lease: float) -> Claim:
    with store.read() as tx:
        wanted = [tx.sweeps.get(request.sweep)] if request.sweep else tx.sweeps.running()
        running = [sweep for sweep in wanted if sweep.state == "running"]
        if assignment := _repeated(tx, request, lease):
            return Claim(assignment=assignment, idle=False)
    # Another server on this database may keep its files elsewhere. Its sweeps' trials could only fail here.
    candidates = [sweep for sweep in running if not sweep.spec.code or files.find(sweep.spec.code)]
    if request.sweep and running and not candidates:
        raise Refused(f"This server lacks the code of sweep {request.sweep}; check its SWEEPD_FILES.", 409)
    for sweep in candidates:
        if assignment := _claim_from(store, sweep, request, lease):
            return Claim(assignment=assignment, idle=False)
    return Claim(assignment=None, idle=not candidates)


def _claim_from(store: Store, sweep: SweepRow, request: ClaimRequest, lease: float) -> Assignment | None:
    while True:  # each further round means that some other claim succeeded
        with _taking_turns:
            with store.read() as tx:
                counts = tx.trials.counts(sweep.id)
                needs_new = not counts.get("queued")
                if needs_new and sum(counts.values()) >= sweep.spec.max_trials:
                    return None
                past = tx.trials.of(sweep.id) if needs_new else []
            params = _suggest(store, sweep, past) if needs_new else None
            try:
                with store.write() as tx:
                    return _take(tx, sweep.id, request, lease, len(past), params)
            except _Outdated:
                continue


def _suggest(store: Store, sweep: SweepRow, past: list[TrialRow]) -> dict[str, Any] | None:
    try:
        return search.suggest(sweep.spec, past)
    except Exception as error:  # one sweep must not block the queue for the others
        log.exception("The search of sweep %s failed.", sweep.id)
        reason = f"The search could not choose a trial ({error!r:.200}); try another `search`, or narrower ranges."
        with store.write() as tx:
            end_sweep(tx, tx.sweeps.get(sweep.id, lock=True), "failed", reason)
        return None


def _take(
    tx: Transaction,
    sweep_id: str,
    request: ClaimRequest,
    lease: float,
    number: int,
    params: dict[str, Any] | None,
) -> Assignment | None:
    sweep = tx.sweeps.get(sweep_id, lock=True)
    if tx.attempts.by_claim(request.id):
        return _repeated(tx, request, lease)
    if sweep.state != "running":
        return None
    if waiting := tx.trials.of(sweep_id, states=["queued"], limit=1):
        trial = waiting[0]
    elif params is None or tx.trials.of(sweep_id, numbers=[number]):
        raise _Outdated
    else:
        trial = tx.trials.add(sweep_id, number, params, tx.now)

    token = secrets.token_hex(16)
    trial = tx.trials.update(
        trial.id, state="running", attempts=trial.attempts + 1, worker=request.worker, started_at=tx.now
    )
    tx.attempts.add(
        trial_id=trial.id,
        number=trial.attempts,
        token=token,
        claim_id=request.id,
        worker=request.worker,
        started_at=tx.now,
        expires_at=tx.now + lease,
    )
    return _assignment(sweep, trial, token, lease)


def _repeated(tx: Transaction, request: ClaimRequest, lease: float) -> Assignment | None:
    """The answer that this request got before, if that still holds."""
    attempt = tx.attempts.by_claim(request.id)
    if attempt is None or attempt.ending:
        return None
    return _assignment(tx.sweeps.get(attempt.sweep_id), tx.trials.get(attempt.trial_id), attempt.token, lease)


def _assignment(sweep: SweepRow, trial: TrialRow, token: str, lease: float) -> Assignment:
    spec = sweep.spec
    return Assignment(
        token=token,
        lease_seconds=lease,
        sweep=sweep.id,
        number=trial.number,
        params=trial.params,
        seed=spec.seed,
        run=spec.run,
        code=spec.code,
        data=spec.data,
        env=spec.env,
        rules=Rules(
            metric=spec.metric,
            rungs=search.rungs_of(spec),
            length=sweep.bare_length,
            stops_divergence=spec.pruner != "none",
        ),
    )
