"""`SweepView`: the immutable snapshot of a sweep from which the search makes each decision."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweepd.findings import GAVE_UP
from sweepd.protocol import TRIAL_STATES
from sweepd.spec import SweepSpec
from sweepd.spec.values import identity

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

INFEASIBLE = "infeasible"  # it has completed, and breaks a constraint on its results
STATES = (*TRIAL_STATES, GAVE_UP, INFEASIBLE)  # the search tells a trial that pruned itself from one that it pruned
DEAD = ("nan", "diverged", "oom", "hung", "crashed", "failed", GAVE_UP, INFEASIBLE)
ACTIVE = ("queued", "running")
ALIVE = (*ACTIVE, "paused", "pruned", "completed")
_FIXED_COLUMNS = 7  # followed by a value, a preview and a training loss for each rung


@dataclass(frozen=True)
class TrialRecord:
    number: int
    state: str
    params: Mapping[str, Any]
    value: float | None = None
    rungs: Sequence[float] = ()  # its value at each rung that it has reached
    progress: float | None = None  # the share of a full training that it has done, where that is known
    seconds: float = 0  # spent training
    previews: Sequence[float | None] = ()  # at each rung, its value with averaged weights, where `fit` measured that
    train_losses: Sequence[float | None] = ()  # at each rung
    optuna_state: Mapping[str, Any] | None = None  # what Optuna's sampler and pruner have noted, by "trial" and "study"
    metrics: Mapping[str, float] = field(default_factory=dict)  # the latest of the sweep's `result_names`
    rung_metrics: Sequence[Mapping[str, float]] = ()  # its other objectives, at each rung
    inherited_rungs: int = 0  # of a fork, which has its parent's values there
    inherited: float = 0  # the part of `progress` that its parent trained
    shared_seconds: float = 0  # of training in a fused group, beside its own part, which is `seconds`

    @cached_property
    def identity(self) -> str:
        return identity(dict(self.params))

    @property
    def is_alive(self) -> bool:
        """The dead are left out of comparisons, since one that led could set a bar that no survivor clears."""
        return self.state in ALIVE

    @property
    def seconds_per_training(self) -> float | None:
        own = (self.progress or 0) - self.inherited
        return self.seconds / own if own > 0 and self.seconds else None

    @property
    def wall_factor(self) -> float:
        """How many times longer it took by the clock than it cost, since it was fused with others."""
        return 1 + self.shared_seconds / (self.seconds or 1)

    @cached_property
    def _row(self) -> tuple[float | None, ...]:
        status = STATES.index(self.state), len(self.rungs), self.progress, self.seconds, self.value
        by_rung = [*itertools.zip_longest(self.rungs, self.previews, self.train_losses)][: len(self.rungs)]
        return self.number, _fingerprint(self.identity), *status, *itertools.chain.from_iterable(by_rung)


class TrialTable:
    """An immutable list of trials that also holds their numbers as NumPy columns, with NaN for None.

    Each decision looks at all of a sweep's trials, and there may be many thousands.
    """

    def __init__(self, records: Sequence[TrialRecord] = (), columns: Array | None = None) -> None:
        self.records = records
        self._columns = _to_columns(records) if columns is None else columns
        fixed, by_rung = self._columns[:_FIXED_COLUMNS], self._columns[_FIXED_COLUMNS:]
        self.rungs, self.previews, self.train_losses = by_rung[::3], by_rung[1::3], by_rung[2::3]
        self.numbers, self._fingerprints, states, self.rungs_reached, self.progress, self.seconds, self.values = fixed
        self._states = states.astype(int)

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[TrialRecord]:
        return iter(self.records)

    def are(self, *states: str) -> Mask:
        mask: Mask = np.array([state in states for state in STATES])[self._states]
        return mask

    def at(self, where: Indices | Mask) -> list[TrialRecord]:
        return [self.records[index] for index in (np.flatnonzero(where) if where.dtype == bool else where).tolist()]

    def in_state(self, *states: str) -> list[TrialRecord]:
        return self.at(self.are(*states))

    def values_at(self, rung: int) -> Array:
        return self.rungs[rung] if rung < len(self.rungs) else np.full(len(self), math.nan)

    def has_tried(self, params: Mapping[str, Any]) -> bool:
        wanted = identity(dict(params))
        return any(trial.identity == wanted for trial in self.at(self._fingerprints == _fingerprint(wanted)))

    def index_of(self, number: int) -> int | None:
        return next(iter(np.flatnonzero(self.numbers == number).tolist()), None)

    def without(self, number: int) -> "TrialTable":
        if (index := self.index_of(number)) is None:
            return self
        return TrialTable([*self.records[:index], *self.records[index + 1 :]], np.delete(self._columns, index, axis=1))

    def updated(self, changes: Mapping[int, TrialRecord]) -> "TrialTable":
        """A copy with these trials at these indices. Indices beyond the end add trials, and must come in order."""
        if not changes:
            return self
        records, changed = [*self.records], _to_columns([*changes.values()])
        for index, trial in changes.items():
            records[index : index + 1] = [trial]
        columns = np.full((max(len(self._columns), len(changed)), len(records)), math.nan)
        columns[: len(self._columns), : len(self)] = self._columns
        columns[:, [*changes]] = math.nan
        columns[: len(changed), [*changes]] = changed
        return TrialTable(records, columns)


@dataclass(frozen=True)
class Timing:
    """Where a sweep's time has gone, in seconds."""

    elapsed: float = 0  # while at least one trial ran, not counting retries and the runs of `confirm`
    worked: float = 0  # by all workers together
    pausing: float = 0  # the part of `worked` that went on pausing and resuming
    start: float = 0  # the median from a claim to the first step
    pause: float = 0  # the median from the order to pause until the worker is free
    resume: float = 0  # like `start`, with a checkpoint to fetch and load


@dataclass(frozen=True)
class SweepView:
    spec: SweepSpec
    trials: TrialTable = field(default_factory=TrialTable)  # a retry stands in for the trial that it repeats
    trials_left: float = math.inf  # how many more may be started
    timing: Timing = field(default_factory=Timing)
    workers: int = 1
    retried: Mapping[int, TrialRecord] = field(default_factory=dict)  # each original, by its retry's number
    warm_start: TrialTable = field(default_factory=TrialTable)  # an earlier sweep's trials, for the sampler
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what the next trial must share with a fused group
    # With `repeat`: each configuration's runs by their places, under the number of the trial that began them. Only its
    # first run is in `trials`, with an estimate of the mean as its value.
    repeats: Mapping[int, Mapping[int, TrialRecord]] = field(default_factory=dict)

    @cached_property
    def originals(self) -> TrialTable:
        """The trials, with each original in place of its retry."""
        trials, retried = self.trials, self.retried
        indices = np.flatnonzero(np.isin(trials.numbers, [*retried])).tolist() if retried else []
        return trials.updated({index: retried[trials.records[index].number] for index in indices})

    @cached_property
    def later_runs(self) -> list[TrialRecord]:
        """The runs after each configuration's first, as far as the budget pays for them."""
        runs = (run for group in self.repeats.values() for place, run in group.items() if place)
        return [self.retried.get(run.number, run) for run in runs]

    def is_new(self, params: dict[str, Any]) -> bool:
        """Whether a trial may run with `params`. All trials share a seed, so a repeat would teach nothing."""
        is_repeat = self.spec.search != "random" and self.trials.has_tried(params)
        return not is_repeat and self.spec.space.allows(params)

    def fits_group(self, params: Mapping[str, Any]) -> bool:
        return all(params.get(name) == value for name, value in self.fixed.items())

    def seed(self, draw: int = 0) -> int:
        """Differs from trial to trial, since a rebuilt sampler with one fixed seed would repeat its first point."""
        return int(np.random.SeedSequence([self.spec.seed, len(self.trials), draw]).generate_state(1)[0])


def _to_columns(records: Sequence[TrialRecord]) -> Array:
    columns = list(itertools.zip_longest(*(trial._row for trial in records)))
    return np.array(columns or [()] * _FIXED_COLUMNS, dtype=float)


def _fingerprint(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
