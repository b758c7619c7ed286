"""Gives a worker a trial: one that is waiting, or else a new one from the search."""

import contextlib
import logging
import secrets
import threading
from dataclasses import replace
from typing import Any

from sweepd.errors import Refused
from sweepd.protocol import Assignment, Claim, ClaimRequest, Rules
from sweepd_api import search
from sweepd_api.queue import presence
from sweepd_api.queue.transitions import end_sweep
from sweepd_api.store import FileStore, Store, SweepRow, Transaction, TrialRow

log = logging.getLogger(__name__)

# Guards nothing in the database. It only saves this server's threads from all computing the same suggestion.
_taking_turns = threading.Lock()


class _Outdated(Exception):
    """Another server added a trial while the suggestion was being computed."""


def claim(store: Store, files: FileStore, request: ClaimRequest, lease: float) -> Claim:
    presence.note_call(store, request.worker, request.sweep, lease)
    with store.read() as tx:
        wanted = [tx.sweeps.get(request.sweep)] if request.sweep else tx.sweeps.running()
        running = [sweep for sweep in wanted if sweep.state == "running"]
        if assignment := _repeated(tx, request, lease):
            return Claim(assignment=assignment, idle=False)
        bans = {ban.sweep_id: ban.reason for ban in tx.workers.bans(tx.now) if ban.worker == request.worker}
    # Another server on this database may keep its files elsewhere. Its sweeps' trials could only fail here.
    candidates = [sweep for sweep in running if not sweep.spec.code or files.find(sweep.spec.code)]
    if request.sweep and running and not candidates:
        raise Refused(f"This server lacks the code of sweep {request.sweep}; check its SWEEPD_FILES.", 409)
    for sweep in candidates:
        with contextlib.suppress(Refused):  # it has just been deleted
            if sweep.id not in bans and (assignment := _claim_from(store, sweep, request, lease)):
                return Claim(assignment=assignment, idle=False)
    reasons = (f"Set aside from sweep {sweep.id}: {bans[sweep.id]}" for sweep in candidates if sweep.id in bans)
    return Claim(assignment=None, idle=not candidates, set_aside=next(reasons, None))


def _claim_from(store: Store, sweep: SweepRow, request: ClaimRequest, lease: float) -> Assignment | None:
    while True:  # each further round means that some other claim succeeded
        with _taking_turns:
            with store.read() as tx:
                needs_new = not _waiting(tx, sweep.id, request.worker, lease)
                if needs_new and sum(tx.trials.counts(sweep.id).values()) >= tx.sweeps.get(sweep.id).max_trials:
                    return None
                past = tx.trials.of(sweep.id) if needs_new else []
            params = _suggest(store, sweep, _as_heard(past)) if needs_new else None
            try:
                with store.write() as tx:
                    return _take(tx, sweep.id, request, lease, len(past), params)
            except _Outdated:
                continue


def _waiting(tx: Transaction, sweep_id: str, worker: str, lease: float) -> TrialRow | None:
    """One that this worker was set aside for is left to another, while there is another."""
    for trial in tx.trials.of(sweep_id, states=["queued"]):
        was_set_aside = worker in tx.attempts.set_aside_from(trial.id)
        if not (was_set_aside and presence.untried_workers(tx, sweep_id, trial.id, lease)):
            return trial
    return None


def _as_heard(trials: list[TrialRow]) -> list[TrialRow]:
    """The trials that the search chose, each as its latest retry left it. An excused one tells it nothing."""
    heard: dict[int, TrialRow] = {}
    origins: dict[int, int] = {}
    for trial in trials:
        origins[trial.number] = trial.number if trial.retry_of is None else origins[trial.retry_of]
        heard[origins[trial.number]] = replace(trial, state="lost") if trial.is_excused else trial
    return list(heard.values())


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
    if waiting := _waiting(tx, sweep_id, request.worker, lease):
        trial = waiting
    elif params is None or tx.trials.of(sweep_id, numbers=[number]):
        raise _Outdated
    else:
        trial = tx.trials.add(sweep_id, number, params, tx.now)

    token = secrets.token_hex(16)
    trial = tx.trials.update(
        trial.id, state="running", attempts=trial.attempts + 1, worker=request.worker, started_at=tx.now
    )
    checkpoint = next(iter(tx.outputs.checkpoints(trial.id)), None)
    origin = f", from step {checkpoint.step:,}" if checkpoint else ""
    tx.record(trial, "started", f"Attempt {trial.attempts}, on {request.worker}{origin}.")
    tx.attempts.add(
        trial_id=trial.id,
        number=trial.attempts,
        token=token,
        claim_id=request.id,
        worker=request.worker,
        started_at=tx.now,
        expires_at=tx.now + lease,
        resumed_from=checkpoint.step if checkpoint else None,
    )
    return _assignment(tx, sweep, trial, token, lease)


def _repeated(tx: Transaction, request: ClaimRequest, lease: float) -> Assignment | None:
    """The answer that this request got before, if that still holds."""
    attempt = tx.attempts.by_claim(request.id)
    if attempt is None or attempt.ending:
        return None
    return _assignment(tx, tx.sweeps.get(attempt.sweep_id), tx.trials.get(attempt.trial_id), attempt.token, lease)


def _assignment(tx: Transaction, sweep: SweepRow, trial: TrialRow, token: str, lease: float) -> Assignment:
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
        attempt=trial.attempts,
        checkpoint=next(iter(tx.outputs.checkpoints(trial.id)), None),
        checkpoints=spec.checkpoints,
        resources=spec.resources,
        stall_timeout=spec.stall_timeout,
        rules=Rules(
            metric=spec.metric,
            rungs=search.rungs_of(spec),
            length=sweep.bare_length,
            stops_divergence=spec.pruner != "none",
        ),
    )
