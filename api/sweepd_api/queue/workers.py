"""Which workers there are, what each can run, and which sweep it serves next."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

from sweepd.protocol import Capacity, ClaimRequest, Demand, Presence, SweepInfo, WorkerInfo
from sweepd.spec.sections import Resources
from sweepd.text import counted, in_words
from sweepd_api.store import AttemptRow, FileStore, Store, SweepRow, Transaction
from sweepd_api.store.workers import WorkerRow

MAX_DEMAND = 1_000  # trials at once, for a sweep that only its compute limits; a guess
FORGOTTEN_SECONDS = 24 * 3600


def in_serving_order(sweeps: list[SweepRow], running: Mapping[str, int]) -> list[SweepRow]:
    """The highest priority; then whichever holds the fewest devices; then whichever has waited longest."""

    def key(sweep: SweepRow) -> tuple[int, int, float]:
        held = running.get(sweep.id, 0) * (sweep.spec.resources.gpus or 1)
        return -sweep.spec.priority, held, sweep.served_at or 0

    return sorted(sweeps, key=key)


def lack(sweep: SweepRow, capacity: Capacity) -> str | None:
    """What a trial needs that this worker could never give it, in words."""
    resources = sweep.spec.resources
    if sweep.protocol > capacity.protocol:
        return "a newer version of sweepd"
    if (resources.gpus or 0) > capacity.gpus:
        return counted(resources.gpus or 0, "GPU")
    if (resources.host_memory or 0) > (capacity.host_memory or math.inf):
        return f"{in_words(resources.host_memory or 0)} of host memory"
    return None


def has_room(resources: Resources, capacity: Capacity, *, alone: bool = False) -> bool:
    """Whether the worker has enough free for a trial just now."""
    whole = resources.gpus if (resources.gpus or 0) > 1 else int(alone)
    return (whole or 0) <= capacity.free_devices and (resources.host_memory or 0) <= capacity.memory_left


def demand(store: Store, most_gpus: int | None = None) -> Demand:
    trials = gpus = 0
    with store.read() as tx:
        for sweep in tx.sweeps.running():
            if most_gpus is not None and (sweep.spec.resources.gpus or 0) > most_gpus:
                continue
            counts = tx.trials.counts(sweep.id)
            to_start = MAX_DEMAND if sweep.max_trials is None else sweep.max_trials - sum(counts.values())
            unended = sum(counts.get(state, 0) for state in ("queued", "running")) or int("paused" in counts)
            unended = unended or int(bool(sweep.spec.repeat))
            # More trials than that at once would use its compute up before any could finish.
            most = min(sweep.spec.concurrency or math.inf, math.ceil(sweep.spec.budget.full_trainings or MAX_DEMAND))
            if sweep.spec.population:
                most = min(most, sweep.spec.population.size)
            wanted = int(min(max(to_start, 0) + unended, most))
            trials += wanted
            gpus += wanted * (1 if sweep.spec.resources.gpus is None else sweep.spec.resources.gpus)
    return Demand(trials=trials, gpus=gpus)


def announce(store: Store, presence: Presence) -> None:
    with store.write() as tx:
        if presence.sweep and not presence.leaving:
            tx.sweeps.get(presence.sweep)
        device = presence.device.model_dump() if presence.device else None
        status = presence.sweep, presence.problem, tx.now, presence.leaving
        tx.workers.put(WorkerRow(presence.worker, *status, device, presence.capacity.model_dump()))


def is_stale(tx: Transaction, worker: str, lease: float) -> bool:
    """Whether the worker's row needs writing. An idle worker asks every second, so most of its calls write nothing."""
    known = tx.workers.get(worker)
    return not known or bool(known.problem or known.has_left) or tx.now - known.last_seen >= lease / 4


def note_claim(store: Store, request: ClaimRequest) -> None:
    announce(
        store, Presence(worker=request.worker, sweep=request.sweep, device=request.device, capacity=request.capacity)
    )


def forget_old_workers(store: Store) -> None:
    with store.write() as tx:
        tx.workers.forget(before=tx.now - FORGOTTEN_SECONDS)


def untried_workers(tx: Transaction, sweep: SweepRow, trial_id: int, lease: float) -> set[str]:
    """The workers that could take this trial, now or after their own, and have not been set aside from it."""
    willing = (each for each in _alive(tx, lease) if each.sweep_id in (None, sweep.id))
    able = {each.name for each in willing if not (each.problem or _lack(sweep, each))}
    return able - tx.attempts.set_aside_from(trial_id) - {ban.worker for ban in tx.workers.bans(tx.now, sweep.id)}


def count_serving(tx: Transaction, sweep: SweepRow, lease: float) -> int:
    return len(untried_workers(tx, sweep, -1, lease))


def why_waiting(store: Store, files: FileStore, sweep: SweepInfo, lease: float) -> str | None:
    """Why nothing of a running sweep is training, unless a worker is about to take it up."""
    if sweep.state != "running" or sweep.counts.get("running"):
        return None
    if sweep.spec.code and not files.has_code(sweep.spec.code):
        return "This server lacks the sweep's code; check its SWEEPD_FILES."
    with store.read() as tx:
        alive, busy = _alive(tx, lease), {attempt.worker for attempt in tx.attempts.open()}
        bans = {ban.worker: ban.reason for ban in tx.workers.bans(tx.now, sweep.id)}
        row = tx.sweeps.get(sweep.id)
    willing = [each for each in alive if each.sweep_id in (None, sweep.id)]
    if willing and all(_lack(row, each) for each in willing):
        lacking = str(_lack(row, willing[0])).removeprefix("a ")
        return f"No connected worker has the {lacking} that a trial needs; start one that has."
    willing = [each for each in willing if not _lack(row, each)]
    able = [each for each in willing if not (each.problem or each.name in bans)]
    if any(each.name not in busy for each in able):
        return None
    if able:
        return "It waits behind other sweeps; it gets the next free worker, unless they have a higher `priority`."
    if willing:
        return f"Every worker is set aside. {willing[0].name}: {willing[0].problem or bans[willing[0].name]}"
    lack = "Every worker serves another sweep alone" if alive else "No worker is connected"
    return f"{lack}; start one with `sweepd worker`."


def describe(store: Store, lease: float) -> list[WorkerInfo]:
    with store.read() as tx:
        held: defaultdict[str, list[AttemptRow]] = defaultdict(list)
        for each in tx.attempts.open():
            held[each.worker].append(each)
        bans = {ban.worker: f"From sweep {ban.sweep_id}: {ban.reason}" for ban in tx.workers.bans(tx.now)}
        known = {each.name: each for each in tx.workers.all()}
        found = []
        for name in sorted({*known, *held}):
            worker, attempts = known.get(name) or WorkerRow(name, None, None, 0, False), held[name]
            reason = worker.problem or bans.get(name)
            seen = max([worker.last_seen, *(attempt.heard_at for attempt in attempts)])
            is_silent = tx.now - seen > lease
            at_work = "busy" if attempts else "set_aside" if reason else "idle"
            found.append(
                WorkerInfo.model_validate(
                    {
                        "name": name,
                        "state": "left" if worker.has_left else "silent" if is_silent else at_work,
                        "trials": [
                            {"sweep": it.sweep_id, "number": tx.trials.get(it.trial_id).number} for it in attempts
                        ],
                        "gpus": (worker.capacity or {}).get("gpus", 0),
                        "reason": reason,
                        "serves": worker.sweep_id,
                        "device": worker.device,
                        "last_seen": datetime.fromtimestamp(seen, UTC),
                    }
                )
            )
    return found


def _lack(sweep: SweepRow, worker: WorkerRow) -> str | None:
    return lack(sweep, Capacity(**worker.capacity or {}))


def _alive(tx: Transaction, lease: float) -> list[WorkerRow]:
    busy = {attempt.worker for attempt in tx.attempts.open()}
    return [it for it in tx.workers.all() if it.name in busy or (not it.has_left and tx.now - it.last_seen < lease)]
