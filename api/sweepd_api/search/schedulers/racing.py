"""`repeat`: decides which configurations get their further runs, and estimates their means from the runs so far.

It is racing (Maron and Moore, "Hoeffding Races", 1993) with blocks, as in irace (López-Ibáñez et al., 2016). All
configurations meet the folds in the same order, and what a fold does to every value is taken out before they are
compared. A configuration's first run is an ordinary trial, which the sweep's own pruner may stop.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import scipy

from sweepd.spec import SweepSpec
from sweepd_api.search.schedulers.base import Action, Scheduler
from sweepd_api.search.view import ACTIVE, DEAD, Array, TrialRecord, TrialTable

CONFIDENCE = 0.95  # that a configuration which gets no more runs is behind; the conventional level
MIN_ENTRANTS = 8  # before that, a lead says too little to spend runs on while the search goes on; a guess

Groups = Mapping[int, Mapping[int, TrialRecord]]


class Race:
    """The configurations whose first run has completed, and none of whose runs has died. Lower is better."""

    def __init__(self, spec: SweepSpec, groups: Groups) -> None:
        self.size = size = len(spec.repeat.runs) if spec.repeat else 1
        self.groups = {
            first: runs for first, runs in groups.items() if runs[0].state == "completed" and not _death(runs)
        }
        costs = np.full((len(self.groups), size), math.nan)
        for row, runs in zip(costs, self.groups.values(), strict=True):
            for place, run in runs.items():
                row[place] = spec.metric.cost(run.value or 0) if run.state == "completed" else math.nan
        is_known = ~np.isnan(costs)
        self.counts = is_known.sum(axis=1)
        gaps = [(column - costs[:, 0])[known] for column, known in zip(costs.T, is_known.T, strict=True)]
        effects = np.array([np.median(gap) if len(gap) else 0 for gap in gaps])
        adjusted = costs - (effects - effects.mean())
        self.means: Array = np.nansum(adjusted, axis=1) / self.counts
        self._squares = float(np.nansum(np.square(adjusted - self.means[:, None])))
        self._freedom = int((self.counts - 1).sum() - max(is_known.any(axis=0).sum() - 1, 0))

    @property
    def to_beat(self) -> float:
        """The best mean of a configuration that has had all of its runs."""
        return float(self.means[self.counts == self.size].min(initial=math.inf))

    @property
    def margins(self) -> Array:
        """How much better than its estimate each mean could still turn out."""
        if self._freedom < 1:
            return np.full(len(self.means), math.inf)
        deviation = scipy.special.stdtrit(self._freedom, CONFIDENCE) * math.sqrt(self._squares / self._freedom)
        margins: Array = deviation * np.sqrt(1 / self.counts - 1 / self.size)
        return margins


def by_means(spec: SweepSpec, trials: TrialTable, groups: Groups) -> TrialTable:
    """Gives each completed first run its configuration's estimated mean, or the death of one of its other runs."""
    race = Race(spec, groups)
    means = dict(zip(race.groups, race.means.tolist(), strict=True))
    changes = {}
    for first, runs in groups.items():
        if runs[0].state == "completed" and (index := trials.index_of(runs[0].number)) is not None:
            value = spec.metric.cost(means[first]) if first in means else None
            changes[index] = replace(runs[0], state=_death(runs) or "completed", value=value)
    return trials.updated(changes)


def _death(runs: Mapping[int, TrialRecord]) -> str | None:
    return next((run.state for run in runs.values() if run.state in DEAD), None)


class _Racing(Scheduler):
    def next_member(self, first: TrialRecord, fits: Callable[[TrialRecord], bool]) -> Action | None:
        action = self.next_action()
        return action if action and action.kind == "repeat" else super().next_member(first, fits)

    def next_action(self) -> Action | None:
        """While the search goes on, only a new leader is repeated. After it, so is any that might still win."""
        race, searching = Race(self.spec, self.sweep.repeats), super().next_action()
        if searching and len(race.groups) < MIN_ENTRANTS:
            return searching
        to_beat, groups = race.to_beat, [*race.groups.items()]
        hopes = race.means - (0 if searching else race.margins)
        affordable = self.budget.remaining + self.budget.held_for_repeats
        for index in np.argsort(race.means, kind="stable").tolist():
            first, runs = groups[index]
            states, missing = {run.state for run in runs.values()}, [*{*range(race.size)} - runs.keys()]
            if hopes[index] >= to_beat or not states <= {"completed", *ACTIVE}:
                continue
            is_first_result = math.isinf(to_beat)  # which a sweep goes beyond its budget for, if it must
            if missing and (len(missing) <= affordable or (is_first_result and not searching)):
                if states == {"completed"} or race.means[index] < to_beat:
                    return Action("repeat", first, place=min(missing))
            elif missing:
                continue
            if race.means[index] < to_beat:  # the others wait for its result
                break
        return searching


@functools.cache
def with_racing(kind: type) -> type[Scheduler]:
    return type(kind.__name__, (_Racing, kind), {})
