"""How much of a sweep's compute budget is spent and how much is left. Users are shown the sum that is enforced."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sweepd_api.search.view import ACTIVE, ALIVE, SweepView, TrialRecord

# These are guesses.
MIN_CHARGE = 0.01  # of a full training, so that trials that die at once cannot go on for ever
UNKNOWN_CHARGE = 0.1  # for a trial of unknown progress, while no trial's speed is known either
TIME_MARGIN = 1.1  # on measured speeds
TRIALS_TIMED = 5
LEADERS_REPEATED, MAX_HELD_SHARE = 2, 0.25
RELIABLE_PROGRESS = 1 / 3  # from here on, a trial's own speed counts in full
_ROUNDING = 1e-9


class BudgetUsage:
    """Amounts are in full trainings. A time budget is converted at the speed that trials have shown.

    `pause_points` are the shares of a training at which the scheduler can take a trial off its worker.
    """

    def __init__(self, sweep: SweepView, pause_points: Sequence[float] = ()) -> None:
        self._sweep, self._budget, self._pause_points = sweep, sweep.spec.budget, pause_points
        self._charged = sweep.originals  # a retry neither spends the budget nor refunds it
        self.seconds_left = (self._budget.time or math.inf) - sweep.timing.elapsed

    @cached_property
    def seconds_per_training(self) -> float | None:
        """The mean of the trials that have got furthest, since the next to finish will be like them."""
        return statistics.fmean(self._timed[0]) if self._timed else None

    @cached_property
    def _timed(self) -> list[Sequence[float]]:
        """What a full training cost each of those trials, and how long it took them by the clock."""
        trials = self._sweep.trials
        alive = np.flatnonzero(trials.are(*ALIVE))
        furthest = trials.at(alive[np.argsort(-np.nan_to_num(trials.progress[alive]), kind="stable")[:TRIALS_TIMED]])
        pairs = [(cost, cost * self._wall_factor(trial)) for trial in furthest if (cost := trial.seconds_per_training)]
        return [*zip(*pairs, strict=True)]

    def _wall_factor(self, trial: TrialRecord) -> float:
        """A pruner thins a fused group out, and its survivors speed up. The square root is near their speed alone."""
        return trial.wall_factor if self._sweep.spec.pruner == "none" else math.sqrt(trial.wall_factor)

    @cached_property
    def spent(self) -> float:
        trials, speed = self._charged, self.seconds_per_training
        guessed = np.minimum(trials.seconds / speed, 1) if speed else UNKNOWN_CHARGE
        charges = np.maximum(np.where(np.isnan(trials.progress), guessed, trials.progress), MIN_CHARGE)
        charges = np.where(trials.are(*ACTIVE), np.nan_to_num(trials.progress), charges)
        later = sum(run.progress or 0 for run in self._sweep.later_runs if run.state != "lost")
        inherited = sum(it.inherited for it in trials if it.state != "lost") if self._sweep.spec.population else 0
        return float(charges[~trials.are("lost")].sum()) + later - inherited

    @cached_property
    def total(self) -> float:
        by_time = self.spent + self._affordable_in_time if self._budget.time else math.inf
        return min(self._budget.full_trainings or math.inf, by_time)

    @cached_property
    def remaining(self) -> float:
        """Active trials are charged in advance up to their next pause, so that two cannot spend the same budget."""
        if not self._budget.limits_compute:
            return math.inf
        promised = sum(map(self.to_next_pause, self._charged.in_state(*ACTIVE)))
        promised += sum(1 - (run.progress or 0) for run in self._sweep.later_runs if run.state in ACTIVE)
        return self.total - self.spent - promised - self.held_for_repeats + _ROUNDING

    @cached_property
    def held_for_repeats(self) -> float:
        """What the search may not spend, so that its last leaders can still be run on all of their repeats."""
        repeat = self._sweep.spec.repeat
        return min(LEADERS_REPEATED * (len(repeat.runs) - 1), self.total * MAX_HELD_SHARE) if repeat else 0

    def to_next_pause(self, trial: TrialRecord) -> float:
        ahead = () if trial.progress is None else self._pause_points[len(trial.rungs) :]
        return max((ahead[0] if ahead else 1) - (trial.progress or 0), 0)

    def can_finish(self, trial: TrialRecord | None, reserve: float = 0) -> bool:
        """Whether `trial`, or a new one if it is None, could be trained to its end and leave `reserve` for others."""
        if not self._budget.limits_compute:
            return True
        done, seconds = (trial and trial.progress) or 0, statistics.fmean(self._timed[1]) if self._timed else 0
        if trial and trial.seconds_per_training:
            seconds += (trial.seconds_per_training * self._wall_factor(trial) - seconds) * min(
                done / RELIABLE_PROGRESS, 1
            )
        is_in_time = (1 - done) * seconds * TIME_MARGIN + self._sweep.timing.start < self.seconds_left
        return 1 - done + reserve <= self.remaining and is_in_time

    @property
    def _affordable_in_time(self) -> float:
        if self.seconds_left <= 0:
            return 0
        speed = self.seconds_per_training
        return self.seconds_left * self._sweep.workers / (speed * TIME_MARGIN) if speed else math.inf
