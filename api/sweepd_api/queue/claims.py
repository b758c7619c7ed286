"""Gives a worker a trial: one that is queued, or else a paused or a new one, as the scheduler decides."""

import contextlib
import functools
import math
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sweepd.errors import Refused
from sweepd.protocol import Assignment, Checkpoint, Claim, ClaimRequest, Rules
from sweepd.protocol.workers import Fusion
from sweepd.spec import SweepSpec
from sweepd.spec.space import Params
from sweepd_api.queue import forks, fusion, scheduling, splits, timekeeping, workers
from sweepd_api.queue.transitions import add_extra, find_attempt, open_attempt, repeat_origin
from sweepd_api.queue.trial_cache import MAX_CACHED_SWEEPS, Outdated, Snapshot, snapshot, warm_start_trials
from sweepd_api.search import samplers
from sweepd_api.search.schedulers import Action, rungs_of, scheduler_for, wants_previews
from sweepd_api.search.view import SweepView, TrialRecord
from sweepd_api.store import FileStore, Store, SweepRow, Transaction, TrialCounts, TrialRow

# With many workers, one call to the sampler serves several. These are guesses.
RUNNING_PER_SUGGESTION = 16  # so that a suggestion misses only a sixteenth more results than are on their way anyhow
MAX_SUGGESTIONS = 32

MAX_PREVIEW_BYTES = 2**30  # of host memory, and at most a tenth of the trial's limit; a guess


class _NoRoom(Exception):
    """The sweep's next trial needs more than the worker has free. Taking smaller ones meanwhile could starve it."""


class _Choice(NamedTuple):
    snapshot: Snapshot
    trial_count: int
    action: Action
    params: Params | None  # for a start; None if the search space is used up


@dataclass
class _Suggestions:
    """A sweep's unused suggestions, which a restart may lose. The lock only keeps threads from repeating work."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    _spec: SweepSpec | None = None
    _ready: deque[Params] = field(default_factory=deque)

    def clear(self) -> None:
        self._ready.clear()

    def take(self, sweep: SweepView, count: int) -> Params | None:
        """If none is ready, the sampler is asked for `count`."""
        while self._ready and self._spec == sweep.spec:
            params = self._ready.popleft()
            if sweep.fits_group(params) and not sweep.trials.has_tried(params):  # another server may have started it
                return params
        self._spec, self._ready = sweep.spec, deque(samplers.suggest(sweep, min(max(count, 1), MAX_SUGGESTIONS)))
        return self._ready.popleft() if self._ready else None


_suggestions: weakref.WeakKeyDictionary[Store, Callable[[str], _Suggestions]] = weakref.WeakKeyDictionary()


def claim(store: Store, files: FileStore, request: ClaimRequest, lease: float) -> Claim:
    with store.read(snapshot=False) as tx:  # all of this is checked again under the lock, or only orders the sweeps
        is_stale = workers.is_stale(tx, request.worker, lease)
        only = find_attempt(tx, request.joins.token).sweep_id if request.joins else request.sweep
        wanted = [tx.sweeps.get(only)] if only else tx.sweeps.running()
        if assignment := _repeated(tx, request, lease):
            return Claim(assignment=assignment, idle=False)
        running = [sweep for sweep in wanted if sweep.state == "running"]
        running = workers.in_serving_order(running, tx.attempts.open_by_sweep(as_slots=True) if running[1:] else {})
        bans = {ban.sweep_id: ban.reason for ban in tx.workers.bans(tx.now) if ban.worker == request.worker}
    if is_stale:
        workers.note_claim(store, request)
    # Another server on this database may keep its files elsewhere. Its sweeps' trials could only fail here.
    with_code = [sweep for sweep in running if not sweep.spec.code or files.has_code(sweep.spec.code)]
    if request.sweep and running and not with_code:
        raise Refused(f"This server lacks the code of sweep {request.sweep}; check its SWEEPD_FILES.", 409)
    lacks = {sweep.id: lack for sweep in with_code if (lack := workers.lack(sweep, request.capacity))}
    fitting = [sweep for sweep in with_code if sweep.id not in lacks]
    with contextlib.suppress(_NoRoom):
        for sweep in fitting:
            if sweep.id not in bans and (assignment := _claim_from(store, sweep.id, request, lease)):
                return Claim(assignment=assignment, idle=False)
    reasons = [f"Set aside from sweep {sweep.id}: {bans[sweep.id]}" for sweep in fitting if sweep.id in bans]
    reasons += [f"Sweep {name} needs {lack} for a trial, which this worker lacks." for name, lack in lacks.items()]
    return Claim(assignment=None, idle=not fitting, set_aside=next(iter(reasons), None))


def put_off(store: Store, request: ClaimRequest, lease: float) -> Claim:
    """Answers for a server that is too busy to choose a trial. The worker asks again later."""
    with store.read() as tx:
        return Claim(assignment=_repeated(tx, request, lease), idle=False)


def for_rerun(store: Store, sweep_id: str, number: int) -> Assignment:
    """An assignment with no lease, for running a trial from its start outside its sweep."""
    with store.read() as tx:
        sweep = tx.sweeps.get(sweep_id)
        if (trial := tx.trials.numbered(sweep, number)).fork or trial.schedule:
            raise Refused(f"Trial {number} is one stage of a longer training, so it cannot be run alone.", 409)
        return _assignment(sweep, trial._replace(attempts=1, runs_alone=False))


def _claim_from(store: Store, sweep_id: str, request: ClaimRequest, lease: float) -> Assignment | None:
    suggestions = _suggestions.setdefault(store, functools.lru_cache(MAX_CACHED_SWEEPS)(lambda _: _Suggestions()))(
        sweep_id
    )
    try:
        while True:  # each further round means that something else has changed the sweep
            with contextlib.suppress(Outdated), suggestions.lock:
                return _try_claim(store, sweep_id, request, lease, suggestions)
    except scheduling.SearchError as error:
        scheduling.pause_for(store, sweep_id, error)
    except Refused:  # the sweep has just been deleted
        pass
    return None


def _try_claim(
    store: Store, sweep_id: str, request: ClaimRequest, lease: float, suggestions: _Suggestions
) -> Assignment | None:
    with store.read() as tx:
        sweep, counts = tx.sweeps.get(sweep_id), tx.trials.active_counts(sweep_id)
        if not _takes_a_worker(sweep, counts):
            return None
        group = request.joins and fusion.Group.of(tx, request.joins)
        before = None if _queued(tx, sweep, counts, request, lease) else snapshot(tx, sweep)
        warm_start = warm_start_trials(tx, sweep)
        paused = tx.trials.of(sweep_id, states=["paused"]) if before and group and group.attempt.resumed_from else []
        admitted = {trial.number for trial in paused if group and group.admits(tx, trial)}
    choice = None
    if before and group:
        with scheduling.calling_search():
            chosen = _choose_member(replace(before.view, warm_start=warm_start), group, admitted, suggestions)
        if chosen is None:
            return None
        choice = _Choice(before, counts.total, *chosen)
    elif before:
        with scheduling.calling_search():
            action = scheduler_for(before.view).next_action()
        if action is None:
            if not counts.is_busy:
                scheduling.advance(store, sweep_id)
            return None
        if not workers.has_room(sweep.spec.resources, request.capacity):
            raise _NoRoom
        with scheduling.calling_search():
            view = replace(before.view, warm_start=warm_start)
            if sweep.spec.fuse:  # or it would have to agree with the last group
                suggestions.clear()
            params = (
                suggestions.take(view, counts.running // RUNNING_PER_SUGGESTION) if action.kind == "start" else None
            )
        choice = _Choice(before, counts.total, action, params)
    with store.write() as tx:
        assignment = _take(tx, sweep_id, request, lease, choice)
    if assignment is None:
        scheduling.advance(store, sweep_id)
    return assignment


def _choose_member(
    view: SweepView, group: fusion.Group, admitted: set[int], suggestions: _Suggestions
) -> tuple[Action, Params | None] | None:
    """`admitted` has the numbers of the paused trials that could join."""
    first, spec = TrialRecord(group.first.number, "running", group.first.params, rungs=group.first.rungs), view.spec
    action = scheduler_for(view).next_member(first, lambda trial: trial.number in admitted)
    if action is None or action.kind == "resume" or not group.takes_new_trials:
        return (action, None) if action and action.number in admitted else None
    if action.kind == "start":
        params = suggestions.take(replace(view, fixed=group.fixed), group.joining.size)
    else:
        params = {**view.repeats[action.number or 0][0].params} if action.kind == "repeat" else None
    seed = repeat_origin(spec, 0, action.place).get("seed")
    is_fit = params is not None and group.fits(fusion.values_of(spec, params, action.place, seed))
    return (action, params) if is_fit else None


def _takes_a_worker(sweep: SweepRow, counts: TrialCounts) -> bool:
    return sweep.state == "running" and counts.running < (sweep.spec.concurrency or math.inf)


def _queued(
    tx: Transaction, sweep: SweepRow, counts: TrialCounts, request: ClaimRequest, lease: float
) -> TrialRow | None:
    """The first queued trial. One that this worker was set aside from is left to another, while there is another."""
    group = request.joins and fusion.Group.of(tx, request.joins)
    for trial in tx.trials.of(sweep.id, states=["queued"]) if counts.has_queued else ():
        if group and not group.admits(tx, trial):
            continue
        was_set_aside = request.worker in tx.attempts.set_aside_from(trial.id)
        if not (was_set_aside and workers.untried_workers(tx, sweep, trial.id, lease)):
            return trial
    return None


def _take(
    tx: Transaction, sweep_id: str, request: ClaimRequest, lease: float, choice: _Choice | None
) -> Assignment | None:
    sweep, counts = tx.sweeps.get(sweep_id, lock=True), tx.trials.active_counts(sweep_id)
    if tx.attempts.by_claim(request.id):
        return _repeated(tx, request, lease)
    if not _takes_a_worker(sweep, counts) or workers.lack(sweep, request.capacity):
        return None
    if (trial := _queued(tx, sweep, counts, request, lease)) is None:
        if choice is None or choice.trial_count != counts.total:
            raise Outdated
        trial = _carry_out(tx, sweep, choice)
    if (
        trial
        and not request.joins
        and not workers.has_room(sweep.spec.resources, request.capacity, alone=trial.runs_alone)
    ):
        raise _NoRoom
    return _start_attempt(tx, sweep, trial, request, lease) if trial else None


def _carry_out(tx: Transaction, sweep: SweepRow, choice: _Choice) -> TrialRow | None:
    before, action = choice.snapshot, choice.action
    before.check_spec(sweep)
    before.check_budget(tx, action.cost)
    if action.number is not None:
        trial = tx.trials.numbered(sweep, action.number)
        if action.kind == "resume":
            before.check_trial(trial)
            return trial
        if action.kind == "fork":
            before.check_trial(trial)
            return forks.fork(tx, sweep, trial, action.params)
        if action.kind == "repeat":
            why = f"It is run {action.place + 1} of the configuration of trial {trial.number}."
            run = repeat_origin(sweep.spec, trial.number, action.place)
            return add_extra(tx, sweep.id, trial.params, why, space_version=trial.space_version, **run)
        before.check_all_trials(tx)
        why = f"No trial has completed, so it runs trial {trial.number} again, in full."
        return add_extra(tx, sweep.id, trial.params, why, retry_of=trial.number)
    if choice.params is None:
        tx.sweeps.update(sweep.id, distinct_trials=choice.trial_count - sweep.retries)
        return None
    origin = {"space_version": sweep.space_version, "optuna_state": getattr(choice.params, "optuna_state", None)}
    origin |= repeat_origin(sweep.spec, choice.trial_count)
    return tx.trials.add(sweep.id, choice.trial_count, choice.params, tx.now, **origin)


def _start_attempt(
    tx: Transaction, sweep: SweepRow, trial: TrialRow, request: ClaimRequest, lease: float
) -> Assignment:
    token, has_past = secrets.token_hex(16), trial.attempts or trial.fork
    checkpoint = tx.outputs.newest_checkpoint(trial.id) if has_past else None
    plan = trial.split_plan if has_past else splits.first_plan(tx, sweep, trial)
    changes = {"attempts": trial.attempts + 1, "worker": request.worker, "started_at": tx.now, "split_plan": plan}
    trial = tx.trials.update(trial.id, state="running", **changes)
    tx.sweeps.update(sweep.id, served_at=tx.now)
    origin = f", from step {checkpoint.step:,}" if checkpoint else ""
    first = request.joins and open_attempt(tx, request.joins.token)
    origin += f", fused with trial {first.trial_number}" if first else ""
    tx.record(trial, "started", f"Attempt {trial.attempts}, on {request.worker}{origin}.")
    tx.attempts.add(
        trial_id=trial.id,
        number=trial.attempts,
        token=token,
        claim_id=request.id,
        worker=request.worker,
        started_at=tx.now,
        heard_at=tx.now,
        expires_at=tx.now + lease,
        elapsed=timekeeping.at_start(tx, sweep, trial),
        resumed_from=checkpoint.step if checkpoint else None,
        joined=first.id if first else None,
    )
    offer = fusion.offer(tx, sweep, trial, lease, is_joining=bool(first))
    return _assignment(sweep, trial, token, lease, checkpoint, offer)


def _repeated(tx: Transaction, request: ClaimRequest, lease: float) -> Assignment | None:
    """The answer that this request got before, if that attempt is still open."""
    attempt = tx.attempts.by_claim(request.id)
    if attempt is None or attempt.ending:
        return None
    sweep, trial = tx.sweeps.get(attempt.sweep_id), tx.trials.get(attempt.trial_id)
    offer = fusion.offer(tx, sweep, trial, lease, is_joining=attempt.joined is not None)
    return _assignment(sweep, trial, attempt.token, lease, tx.outputs.newest_checkpoint(trial.id), offer)


def _assignment(
    sweep: SweepRow,
    trial: TrialRow,
    token: str = "",
    lease: float = 0,
    checkpoint: Checkpoint | None = None,
    offer: Fusion | None = None,
) -> Assignment:
    """Any key of the sweep that `Assignment` has a field for is passed on to the worker."""
    spec, rungs = sweep.spec, rungs_of(sweep.spec)
    preview_bytes = min(MAX_PREVIEW_BYTES, (spec.resources.host_memory or 2**62) // 10)
    keys = {name: getattr(spec, name) for name in Assignment.model_fields.keys() & SweepSpec.model_fields.keys()}
    keys |= {"run": spec.function, "seed": spec.seed if trial.seed is None else trial.seed}
    if sweep.resume_error and not checkpoint:
        keys["resume"] = False
    split, plan = splits.to_run_with(sweep, trial), splits.SplitPlan.of(trial)
    given = [trial.params] if trial.is_extra else spec.start_with
    repeated = spec.repeat.runs[trial.repeat or 0][0] if spec.repeat else {}
    return Assignment(
        **keys,
        is_objective=bool(spec.objective),
        fixed=next(([*it] for it in given if spec.objective and it.items() <= trial.params.items()), []),
        split=split,
        is_split=bool(split and plan.batch_size),
        split_obstacle=plan.obstacle,
        token=token,
        lease_seconds=lease,
        sweep=sweep.id,
        number=trial.number,
        params=spec.space.nested(trial.params | repeated | (split.as_params() if split else {})),
        attempt=trial.attempts,
        runs_alone=trial.runs_alone,
        checkpoint=checkpoint,
        fusion=offer,
        saves_last=bool(spec.checkpoints.keep) and trial.confirms is None,
        changed=trial.changed or [],
        by_hand=[name for name in trial.params if name not in spec.parameters and not spec.objective],
        objectives=[each.name for each in spec.metric.objectives] if spec.metric.others else [],
        rules=Rules(
            metric=spec.metric.model_copy(update={"others": ()}),
            rungs=[*rungs.shares],
            bands=[*rungs.report_counts],
            length=None if trial.unlike and trial.schedule is None else sweep.bare_length,
            stops_divergence=spec.pruner != "none",
            preview_bytes=preview_bytes if wants_previews(spec) and trial.is_searched else 0,
        ),
    )
