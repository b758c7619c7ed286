"""`pruner: auto`: gives each free worker the trial that is worth most for its cost, and pauses or stops the others.

The choice is among the paused trials, the trial that has just reached a rung, and a new one. A trial's worth is its
knowledge gradient (Frazier et al., "A Knowledge-Gradient Policy for Sequential Information Collection", 2008): how
much better a winner the sweep can expect once it knows how that trial ends. It comes from `forecast.py`.

Costs are in full trainings. Arrays follow the order of the sweep's trials.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from sweepd.spec import SweepSpec
from sweepd.text import counted
from sweepd_api.search.forecast import Forecast, forecast
from sweepd_api.search.model import expected_improvement
from sweepd_api.search.schedulers.base import (
    HALVING_RUNGS,
    REDUCTION_FACTOR,
    SEE_THE_BEST,
    Action,
    Decision,
    Rungs,
    Scheduler,
)
from sweepd_api.search.view import ACTIVE, Array, Indices, Mask, TrialRecord

# Tuned on the development tasks, with benchmarks/search.py.
OPTIMISM = 0.8  # how far the trials still to come will move the best score, at the start of a sweep
# A new trial also teaches the sampler, which counts for most early on. So its worth is weighted, by a factor that has
# fallen half of the way from the first to the second once so many full trainings are spent.
FIRST_WEIGHT, LAST_WEIGHT, HALFWAY_TRAININGS = 2, 0.4, 2.5
STOPPING_DISCOUNT = 0.6  # on the alternatives to a trial that cannot pause, and so gets no second chance
FINALISTS = 2  # the best trials, for whose end a compute budget is held back

# These are guesses.
SURVIVAL = 0.4  # the chance of going on from a rung
RECENT_TRIALS, PRIOR_TRIALS = 12, 3  # a new trial is expected to do as the recent ones, and a few random ones, did
HOPELESS = 0.1  # of a new trial's worth
MIN_KEPT = 4  # the best trials are never hopeless
TRAININGS_PER_TRIAL = 0.3  # what a budget of trials may spend, which is about what successive halving would
MIN_COMPLETED = 3  # under a budget of trials

# Pausing is promised to take at most 3% of the workers' time. The margins on that are guesses.
PAUSING_SHARE = 0.026  # since the pauses that are under way have not been measured yet
FUTURE_DISCOUNT = 0.7  # on the work still to come, since trials die and sweeps are cut short


class FreezeThawScheduler(Scheduler):
    pauses = wants_previews = True

    @classmethod
    def rungs(cls, spec: SweepSpec) -> Rungs:
        # An earlier rung buys more trials. That is no gain where the budget counts them, or the time to start them.
        screens = spec.budget.full_trainings and not (spec.budget.trials or spec.budget.time)
        return Rungs((1 / REDUCTION_FACTOR**3, *HALVING_RUNGS) if screens else HALVING_RUNGS)

    def next_action(self) -> Action | None:
        best = self._best_paused
        if self.can_start and (best is None or self._worth[best] < self._worth_of_new):
            return Action("start", cost=self.cost_to_finish(None, self._reserves[-1]))
        if best is None:
            return self.last_resort()
        trial = self.trials.records[best]
        return Action("resume", trial.number, self.cost_to_finish(trial, self._reserves[best]))

    def next_member(self, first: TrialRecord, fits: Callable[[TrialRecord], bool]) -> Action | None:
        """A place in a group costs little, so any new trial or any paused one that is not hopeless is worth it."""
        if not first.rungs:
            return Action("start", cost=self.cost_to_finish(None, self._reserves[-1])) if self.can_start else None
        for index in self._resumable:
            if not self._is_hopeless[index] and fits(trial := self.trials.records[index]):
                return Action("resume", trial.number, self.cost_to_finish(trial, self._reserves[index]))
        return None

    def on_report(self, trial: TrialRecord, values: Sequence[float], *, can_pause: bool) -> Decision:
        own, best, timing = len(self.trials) - 1, self._best_paused, self.sweep.timing
        can_pause = can_pause and self._spare_seconds >= timing.pause + timing.resume * (own not in self._finalists)
        alternative = max(self._worth_of_new * self.can_start, 0 if best is None else self._worth[best])
        if can_pause:
            goes_on = self._gains[own] >= alternative * self._costs[own]
        else:  # stopping it would lose its lead as well as the knowledge
            gain = expected_improvement(self._bars[own] - self._forecast.means[own], self._forecast.stds[own])
            goes_on = gain >= STOPPING_DISCOUNT * alternative * self._costs[own] or own in self._must_complete
        is_possible = self._is_affordable[own] and self.budget.can_finish(trial)
        if (goes_on and is_possible) or (self.is_last_survivor(trial) and not (can_pause and self.can_start)):
            return Decision("continue", cost=self.cost_to_finish(trial, self._reserves[own]))
        if can_pause and not self._is_hopeless[own]:
            return Decision("pause", "It waits to see how other trials do.")
        return Decision("stop", self.why_stopped(trial))

    def unneeded(self) -> list[TrialRecord]:
        is_paused = self.trials.are("paused")
        return self.trials.at(is_paused & self._is_hopeless) if is_paused.any() else []

    def why_stopped(self, trial: TrialRecord) -> str:
        if not trial.rungs:
            return super().why_stopped(trial)
        means, index = self._forecast.means, self.trials.index_of(trial.number)
        ahead, rung = np.count_nonzero(means[self._contenders] < means[index]), self.rung_of(trial)
        standing = f"{rung.value_of(trial)} ranked {rung.rank(trial) + 1} of {len(rung)}"
        if ahead:
            return f"{standing}, and it was expected to end behind {counted(int(ahead), 'trial')}; {SEE_THE_BEST}."
        is_tied = np.count_nonzero(means[self._contenders] == means[index]) > 1
        why = "an earlier trial was expected to do as well" if is_tied else "the budget could not finish it"
        return f"{standing}, and it might have won, but {why}; `sweepd retry` runs it in full."

    @property
    def has_levelled_off(self) -> bool:
        return super().has_levelled_off and self.trials.records[self._contenders[0]].state == "completed"

    @property
    def can_start(self) -> bool:
        """Whether a new trial could be finished as well as the finalists."""
        limits_compute = self.spec.budget.limits_compute
        return super().can_start and (not limits_compute or self.budget.remaining >= 1 + self._reserves[-1])

    @cached_property
    def _best_paused(self) -> int | None:
        return next(self._resumable, None)

    @property
    def _resumable(self) -> Iterator[int]:
        """The paused trials that could go on, by their worth."""
        if not (is_paused := self.trials.are("paused")).any():
            return iter(())
        can_resume = np.full(len(self.trials), self._spare_seconds >= self.sweep.timing.resume)
        can_resume[self._finalists] = True
        possible = np.flatnonzero(is_paused & can_resume & self._is_affordable)
        by_worth: list[int] = possible[np.argsort(-self._worth[possible], kind="stable")].tolist()
        return (index for index in by_worth if self.budget.can_finish(self.trials.records[index]))

    # What each trial is worth

    @cached_property
    def _forecast(self) -> Forecast:
        return forecast(self.sweep, self.shares)

    @cached_property
    def _contenders(self) -> Indices:
        """The trials that could still win, best first."""
        means = self._forecast.means
        found = np.flatnonzero(self.trials.are(*ACTIVE, "paused", "completed") & ~np.isnan(means))
        return found[np.argsort(means[found], kind="stable")]

    @cached_property
    def _bars(self) -> Array:
        """The score that each trial has to beat, and last the one for a new trial."""
        best, second, *_ = *self._forecast.means[self._contenders[:2]], 0.0, 0.0
        bars: Array = np.full(len(self.trials) + 1, best)
        bars[self._contenders[:1]] = second
        by_count = 1 - len(self.trials) / max(len(self.trials) + self.sweep.trials_left, 1)
        by_compute = self.budget.remaining / self.budget.total if 0 < self.budget.total < math.inf else 1
        return bars - OPTIMISM * max(min(by_count, by_compute), 0)

    @cached_property
    def _gains(self) -> Array:
        means, stds = self._forecast
        is_blank = np.isnan(means)  # it is as unknown as a random configuration
        distances = np.abs(self._bars[:-1] - np.where(is_blank, 0, means))
        return expected_improvement(-distances, np.where(is_blank, 1, np.maximum(stds, 1e-6)))

    @cached_property
    def _worth(self) -> Array:
        return self._gains / (self._costs + self._in_trainings(self.sweep.timing.resume))

    @cached_property
    def _worth_of_new(self) -> float:
        means, stds = self._forecast
        recent = np.flatnonzero(~np.isnan(means))[-RECENT_TRIALS:]
        count = len(recent) + PRIOR_TRIALS
        mean = means[recent].sum() / count
        variance = (np.square(means[recent] - mean).sum() + np.square(stds[recent]).sum() + PRIOR_TRIALS) / count
        gain = float(expected_improvement(self._bars[-1] - mean, math.sqrt(variance)))
        weight = LAST_WEIGHT + (FIRST_WEIGHT - LAST_WEIGHT) / (1 + self.budget.spent / HALFWAY_TRAININGS)
        return weight * gain / (self._costs_by_rung[0] + self._in_trainings(self.sweep.timing.start))

    @cached_property
    def _is_hopeless(self) -> Mask:
        """Nothing is given up if the leaders could yet die and leave the sweep with no result."""
        is_hopeless: Mask = (self._worth < HOPELESS * self._worth_of_new) & (self.has_result or self.can_rerun)
        is_hopeless[self._contenders[: max(MIN_KEPT, len(self._finalists))]] = False
        return is_hopeless

    # What each trial costs

    @cached_property
    def _costs_by_rung(self) -> list[float]:
        """The expected cost of going on, from the start and from each rung."""
        costs = [0.0]
        for stage in np.diff([0, *self.shares, 1])[::-1].tolist():
            costs.append(stage + SURVIVAL * costs[-1])
        return costs[:0:-1]

    @cached_property
    def _levels(self) -> Indices:
        levels: Indices = np.minimum(self.trials.rungs_reached, len(self.shares)).astype(np.intp)
        return levels

    @cached_property
    def _slowness(self) -> Array:
        """Under a time budget, each trial's own speed counts."""
        usual, trials = self.budget.seconds_per_training, self.trials
        if not (self.spec.budget.time and usual):
            return np.ones(len(trials))
        is_timed = (trials.progress > 0) & (trials.seconds > 0)
        slowness: Array = np.divide(trials.seconds, trials.progress * usual, out=np.ones(len(trials)), where=is_timed)
        return slowness

    @cached_property
    def _costs(self) -> Array:
        shares: Array = np.take(self._costs_by_rung, self._levels)
        return shares * self._slowness

    def _in_trainings(self, seconds: float) -> float:
        return seconds / (self.budget.seconds_per_training or math.inf)

    # What the budget allows

    @cached_property
    def _finalists(self) -> Indices:
        usual = FINALISTS if self.spec.budget.limits_compute else MIN_COMPLETED
        return self._contenders[: max(usual, self.spec.confirm.top if self.spec.confirm else 0)]

    @property
    def _must_complete(self) -> Indices:
        """Among a sweep's first few trials a lead says little, so under a budget of trials they all go on."""
        is_early = not self.spec.budget.limits_compute and len(self._contenders) <= MIN_COMPLETED
        return self._contenders[: MIN_COMPLETED if is_early else 1]

    @cached_property
    def _to_finish(self) -> Array:
        """An active trial has been charged up to its next rung already."""
        charged = np.array([*self.shares, 1])[self._levels]
        done = np.where(self.trials.are(*ACTIVE), charged, np.nan_to_num(self.trials.progress))
        left: Array = np.maximum(1 - done, 0)
        return left * self._slowness

    @cached_property
    def _reserves(self) -> Array:
        """What it would take to finish the finalists that are ahead of each trial, and last ahead of a new one."""
        reserves = np.zeros(len(self.trials) + 1)
        for index in self._finalists[::-1]:
            reserves += self._to_finish[index]
            reserves[index] = 0
        return reserves

    @cached_property
    def _remaining_by_count(self) -> float:
        """A limit on trials stands for an amount of compute. Each trial still to start needs its first rung of that."""
        if math.isinf(left := self.sweep.trials_left):
            return math.inf
        count, charged = len(self.trials) + left, np.array([*self.shares, 1])[self._levels] - self.trials.progress
        under_way = float(np.nansum(charged[self.trials.are(*ACTIVE)].clip(0)))
        total = max(count * TRAININGS_PER_TRIAL, min(count, MIN_COMPLETED))
        return total - self.budget.spent - under_way - left * self.shares[0]

    @cached_property
    def _is_affordable(self) -> Mask:
        needs = self._to_finish + self._reserves[:-1]
        is_affordable: Mask = needs <= self._remaining_by_count
        is_affordable[self._finalists] = True
        return is_affordable & (needs <= self.budget.remaining)

    @cached_property
    def _spare_seconds(self) -> float:
        """What is left for pausing and resuming, less what it will take to resume the finalists."""
        timing, speed = self.sweep.timing, self.budget.seconds_per_training
        by_count = max(self._remaining_by_count, 0) + self.sweep.trials_left * self.shares[0]
        to_come = max(min(by_count, self.budget.remaining), 0) * speed if speed else 0
        waiting = np.count_nonzero(self.trials.are("paused")[self._finalists])
        return PAUSING_SHARE * (timing.worked + FUTURE_DISCOUNT * to_come) - timing.pausing - waiting * timing.resume
