"""An in-memory cache of each sweep's trials and time used, from which the search's `SweepView` is made.

Each use rereads the changed rows, so restarts and replicas stay correct: a trial's `revision` rises with every change
that matters here. A database can also go back in time, after a restore or a failover. Events are only ever added, so
each use checks that the last one that the cache saw is still there.
"""

import itertools
import math
import statistics
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from sweepd import ranking
from sweepd.findings import GAVE_UP
from sweepd.spec import SweepSpec
from sweepd.spec.sections import MAX_TRIALS
from sweepd_api.queue import timekeeping
from sweepd_api.search.schedulers import scheduler_for
from sweepd_api.search.schedulers.racing import by_means
from sweepd_api.search.view import INFEASIBLE, SweepView, Timing, TrialRecord, TrialTable
from sweepd_api.store import AttemptRow, SweepRow, Transaction, TrialRow
from sweepd_api.store.events import EventMark

# These are guesses.
MAX_CACHED_SWEEPS = 128
FEW_RUNNING = 32  # with more running trials than this, only the periodic pass rereads their progress
PROGRESS_SECONDS = 5
ATTEMPTS_TIMED = 10  # the latest ones say what a start, a pause and a resume take

_caches: "weakref.WeakKeyDictionary[object, dict[str, TrialCache]]" = weakref.WeakKeyDictionary()  # by store and sweep
_caches_lock = threading.Lock()


class Entry(NamedTuple):
    revision: int
    trial: TrialRecord
    row: int | None  # in the table, which a retry shares with its original; None for one that the search ignores
    original: int  # the number of the trial that it retries, or else its own
    worker_seconds: float
    pausing_seconds: float


@dataclass(frozen=True)
class TrialCache:
    """Immutable, so that threads can share it."""

    bare_length: float | None = None
    constraints: Sequence[str] = ()  # on results
    revision: int = 0
    last_event: EventMark | None = None
    read_at: float = 0  # on this process's monotonic clock
    declares_length: bool = False
    progress_read_at: float = 0
    entries: Sequence[Entry] = ()  # by trial number
    table: TrialTable = field(default_factory=TrialTable)
    running: frozenset[int] = frozenset()
    extras: frozenset[int] = frozenset()  # the retries, and the trials that were added by hand
    added: frozenset[int] = frozenset()
    repeats: Mapping[int, Mapping[int, TrialRecord]] = field(default_factory=dict)  # as in `SweepView`
    overheads: Mapping[str, Mapping[int, float]] = field(default_factory=dict)  # seconds, by kind and by attempt
    worker_seconds: float = 0
    pausing_seconds: float = 0

    def charged_for(self, number: int) -> TrialRecord:
        """The trial that the budget counts in this one's place. An added trial is free, as a lost one is."""
        original = self.entries[self.entries[number].original].trial
        return replace(original, state="lost") if original.number in self.added else original

    def trials(self, spec: SweepSpec) -> TrialTable:
        return by_means(spec, self.table, self.repeats) if spec.repeat else self.table

    @cached_property
    def timing(self) -> Timing:
        medians = {kind: statistics.median(seconds.values()) for kind, seconds in self.overheads.items() if seconds}
        unmeasured = dict.fromkeys(("start", "pause", "resume"), medians.get("start", 0))
        return Timing(worked=self.worker_seconds, pausing=self.pausing_seconds, **unmeasured | medians)


class Outdated(Exception):
    """The sweep has changed too much since a decision was made, so it must be made again."""


class Snapshot(NamedTuple):
    """What a decision is made from. Its checks run under the sweep's lock, and raise `Outdated`."""

    sweep: SweepRow
    view: SweepView
    revision: int

    def check_spec(self, sweep: SweepRow) -> None:
        if (sweep.spec, sweep.max_trials) != (self.sweep.spec, self.sweep.max_trials):
            raise Outdated

    def check_trial(self, trial: TrialRow) -> None:
        if trial.revision > self.revision:
            raise Outdated

    def check_all_trials(self, tx: Transaction) -> None:
        if tx.trials.newest_revision(self.sweep.id) != self.revision:
            raise Outdated

    def check_budget(
        self, tx: Transaction, cost: float, adjust: Callable[[SweepView], SweepView] = lambda it: it
    ) -> None:
        """That `cost` still remains. `adjust` changes the new view as the scheduler's was changed."""
        if cost > 0 and self.sweep.spec.budget.limits_compute:
            now = snapshot(tx, tx.sweeps.get(self.sweep.id))
            view = replace(now.view, timing=self.view.timing)  # the time that the decision took does not outdate it
            if now.revision != self.revision and scheduler_for(adjust(view)).budget.remaining < cost:
                raise Outdated


def snapshot(tx: Transaction, sweep: SweepRow, *, is_periodic: bool = False) -> Snapshot:
    spec, cache = sweep.spec, load(tx, sweep, is_periodic=is_periodic)
    count, timing = len(cache.entries), cache.timing
    workers = tx.attempts.open_by_sweep(as_slots=True).get(sweep.id, 0) if spec.fuse else len(cache.running)
    most = math.inf if sweep.max_trials is None and count < MAX_TRIALS else sweep.max_trials or 0
    if spec.budget.time:
        timing = replace(timing, elapsed=timekeeping.elapsed(tx, sweep))
        if workers <= FEW_RUNNING:
            workers = max(tx.attempts.recent_workers(sweep.id, tx.now), workers)
    view = SweepView(
        spec=spec,
        trials=cache.trials(spec),
        repeats=cache.repeats,
        trials_left=max(most - count, 0),
        timing=timing,
        workers=min(workers or 1, spec.concurrency or MAX_TRIALS),
        retried={number: cache.charged_for(number) for number in cache.extras},
    )
    return Snapshot(sweep, replace(view, trials_left=0) if first_on_target(view) else view, cache.revision)


def first_on_target(view: SweepView) -> TrialRecord | None:
    spec = view.spec
    if spec.metric.target is None:
        return None
    candidates = view.trials.in_state("completed", *["running"] * (not (spec.repeat or spec.has_tradeoffs)))
    if spec.repeat:
        groups = ([run for run in runs.values() if run.state == "completed"] for runs in view.repeats.values())
        whole = {run.number for runs in groups if len(runs) == len(spec.repeat.runs) for run in runs}
        candidates = [trial for trial in candidates if trial.number in whole]
    return next((trial for trial in candidates if spec.metric.is_on_target(trial.value)), None)


def warm_start_trials(tx: Transaction, sweep: SweepRow) -> TrialTable:
    old = tx.sweeps.find(sweep.spec.warm_start) if sweep.spec.warm_start else None  # it may have been deleted
    trials = load(tx, old).trials(old.spec) if old else TrialTable()
    return TrialTable([it for it in trials if not it.inherited_rungs]) if old and old.spec.population else trials


def load(tx: Transaction, sweep: SweepRow, *, is_periodic: bool = False) -> TrialCache:
    empty = TrialCache(sweep.bare_length, (*sweep.spec.result_constraints,))
    if (cache := _refresh(tx, sweep, _caches.get(tx.store, {}).get(sweep.id, empty), is_periodic)) is None:
        with _caches_lock:
            _caches[tx.store].pop(sweep.id, None)
        cache = _refresh(tx, sweep, empty, is_periodic) or empty
    if not tx.writes:  # a writer's rows might yet be rolled back
        with _caches_lock:
            caches = _caches.setdefault(tx.store, {})
            caches[sweep.id] = max(cache, caches.pop(sweep.id, cache), key=lambda each: each.revision)
            for oldest in list(caches)[:-MAX_CACHED_SWEEPS]:
                del caches[oldest]
    return cache


def _refresh(tx: Transaction, sweep: SweepRow, cache: TrialCache, is_periodic: bool) -> TrialCache | None:
    """None if the cache is invalid, and all rows must be read again."""
    events = tx.events.marks_from(sweep.id, cache.last_event)
    if cache.last_event and events[:1] != [cache.last_event]:
        return cache if not tx.writes and tx.began < cache.read_at else None  # `tx` may only be older than the cache
    if (cache.bare_length, cache.constraints) != (sweep.bare_length, (*sweep.spec.result_constraints,)):
        return None
    is_due = is_periodic and abs(tx.now - cache.progress_read_at) > PROGRESS_SECONDS
    reads_progress = is_due or len(cache.running) <= FEW_RUNNING
    rows, attempts = tx.trials.revised(sweep.id, cache.revision, or_running=reads_progress)
    if cache.last_event and {event.trial for event in events[1:]} - {None, *(row.number for row in rows)}:
        return None  # the database went back by less than one event, and has used its revisions again
    if events and events[-1] != cache.last_event:
        cache = replace(cache, last_event=events[-1], read_at=time.monotonic())
    if not cache.declares_length and any(row.length for row in rows):
        if cache.entries:  # it changes what an unknown progress means for the other trials
            return None
        cache = replace(cache, declares_length=True)
    if not rows:
        return cache
    return _with_rows(sweep, replace(cache, progress_read_at=tx.now) if reads_progress else cache, rows, attempts)


def _with_rows(sweep: SweepRow, cache: TrialCache, rows: list[TrialRow], attempts: list[AttemptRow]) -> TrialCache:
    attempts_of = defaultdict(list)
    for attempt in attempts:
        attempts_of[attempt.trial_id].append(attempt)
    entries, running, new_rows = [*cache.entries], {*cache.running}, itertools.count(len(cache.table))
    overheads = defaultdict(dict, {kind: {**seconds} for kind, seconds in cache.overheads.items()})
    worked, pausing = cache.worker_seconds, cache.pausing_seconds
    changes: dict[int, TrialRecord] = {}
    repeats = {**cache.repeats}
    for row in rows:
        old = entries[row.number] if row.number < len(entries) else None
        if old and old.revision > row.revision:  # this transaction began before the cache was last refreshed
            continue
        progress = row.progress_in(sweep)
        training_seconds, own_seconds, pausing_seconds = _split_time(attempts_of[row.id], overheads)
        trial = TrialRecord(
            number=row.number,
            state=_state_of(sweep.spec, row),
            params=row.params,
            value=row.value,
            rungs=row.rungs,
            progress=0 if progress is None and cache.declares_length else progress,
            seconds=own_seconds,
            shared_seconds=training_seconds - own_seconds,
            previews=row.previews or (),
            train_losses=row.train_losses or (),
            optuna_state=row.optuna_state,
            metrics={name: row.metrics[name] for name in sweep.spec.result_names if name in row.metrics},
            rung_metrics=row.rung_metrics or (),
            inherited_rungs=len(row.fork.rungs) if row.fork else 0,
            inherited=row.inherited_in(sweep),
        )
        earlier = old or (None if row.retry_of is None else entries[row.retry_of])
        is_ignored = row.confirms is not None or row.unlike or row.repeat or (row.is_added and sweep.spec.population)
        index = earlier.row if earlier else None if is_ignored else next(new_rows)
        seconds = sum(attempt.seconds - attempt.shared_seconds for attempt in attempts_of[row.id])
        original = earlier.original if earlier else row.number
        entries[row.number : row.number + 1] = [Entry(row.revision, trial, index, original, seconds, pausing_seconds)]
        worked += seconds - (old.worker_seconds if old else 0)
        pausing += pausing_seconds - (old.pausing_seconds if old else 0)
        (running.add if row.state == "running" else running.discard)(row.number)
        if index is not None:  # a retry takes its original's place, unless that would undo a result
            before = changes.get(index) or (cache.table.records[index] if earlier else trial)
            changes[index] = max(trial, before, key=_precedence)
        if row.repeat_of is not None and not row.unlike:
            runs, place = repeats.get(row.repeat_of, {}), row.repeat or 0
            repeats[row.repeat_of] = {**runs, place: max(trial, runs.get(place, trial), key=_precedence)}
    return replace(
        cache,
        revision=max(cache.revision, *(row.revision for row in rows)),
        entries=entries,
        table=cache.table.updated(changes),
        repeats=repeats,
        running=frozenset(running),
        extras=cache.extras | {row.number for row in rows if row.retry_of is not None or row.is_added},
        added=cache.added | {row.number for row in rows if row.is_added},
        overheads={kind: dict(sorted(seconds.items())[-ATTEMPTS_TIMED:]) for kind, seconds in overheads.items()},
        worker_seconds=worked,
        pausing_seconds=pausing,
    )


def _state_of(spec: SweepSpec, row: TrialRow) -> str:
    if row.is_excused:
        return "lost"
    if row.state == "pruned" and (row.diagnosis or {}).get("cause") == GAVE_UP:
        return GAVE_UP
    return INFEASIBLE if row.state == "completed" and ranking.broken_constraints(spec, row) else row.state


def _precedence(trial: TrialRecord) -> tuple[bool, int]:
    return trial.state == "completed", trial.number


def _split_time(attempts: Sequence[AttemptRow], overheads: Mapping[str, dict[int, float]]) -> tuple[float, ...]:
    """The seconds that a trial spent training, its own part of them, and its seconds of pausing.

    Adds its starts, pauses and resumes to `overheads`. A member of a fused group bears only its share of each.
    """
    training = own = pausing = 0.0
    was_paused = False
    for attempt in attempts:
        share = 1 - attempt.shared_seconds / (attempt.seconds or 1)
        stopping = attempt.heard_at - attempt.paused_at if attempt.ending == "paused" and attempt.paused_at else 0
        stopping = min(max(stopping, 0), attempt.seconds)  # the clock may have jumped as it was told to pause
        if attempt.ending in (None, "finished", "paused") or attempt.kept_until:  # or else its work was done again
            seconds = max(attempt.seconds - stopping - (attempt.start_seconds or 0), 0)
            training, own = training + seconds, own + seconds * share
        if attempt.start_seconds is not None:
            overheads["resume" if was_paused else "start"][attempt.id] = attempt.start_seconds * share
            pausing += attempt.start_seconds * share * was_paused
        if was_paused := attempt.ending == "paused":
            overheads["pause"][attempt.id] = stopping * share
            pausing += stopping * share
    return training, own, pausing
