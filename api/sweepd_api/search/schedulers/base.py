"""The scheduler's interface, and the rungs at which schedulers compare trials."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from sweepd.spec import Metric, SweepSpec
from sweepd_api.search.budget import BudgetUsage
from sweepd_api.search.view import ACTIVE, ALIVE, SweepView, TrialRecord

REDUCTION_FACTOR = 3  # Hyperband's default (Li et al., 2018)
HALVING_RUNGS = (1 / REDUCTION_FACTOR**2, 1 / REDUCTION_FACTOR)
# The fewest trials, the fewest results in their later half, and the most gain. They are guesses.
LEVELLING_TRIALS, LEVELLING_RESULTS, LEVELLING_GAIN = 50, 12, 0.005
SEE_THE_BEST = "`sweepd best` shows the sweep's best trial"


class Rungs(NamedTuple):
    """Where trials are compared: at shares of a full training, or else after so many reports of the metric."""

    shares: Sequence[float] = ()
    report_counts: Sequence[int] = ()

    @property
    def steps(self) -> list[int]:
        """As Optuna's steps, which count reports from 0. Shares of a training are given in thousandths."""
        return [count - 1 for count in self.report_counts] or [round(1_000 * share) for share in self.shares]

    def values(self, metric: Metric, curve: Iterable[tuple[float | None, float]]) -> list[float]:
        """A trial's value at each rung that it has reached, from its metric's `(progress, value)` points."""
        if self.report_counts:
            finite = [value for _, value in curve if math.isfinite(value)]
            return [finite[count - 1] for count in self.report_counts if count <= len(finite)]
        values: list[float] = []
        summary = None
        for progress, value in curve:
            if not progress:  # the untrained model, or a training of unknown length
                continue
            if (summary := metric.summarize(summary, value)) is None:
                break
            values += [summary for share in self.shares[len(values) :] if progress >= share]
        return values


class Action(NamedTuple):
    """What a free worker is to do. `rerun` trains a pruned trial again from its start."""

    kind: Literal["start", "resume", "rerun", "repeat", "fork"]
    number: int | None = None
    cost: float = 0
    place: int = 0  # of a `repeat`, among the sweep's
    params: Mapping[str, Any] = {}  # of a `fork`


class Decision(NamedTuple):
    """What becomes of a trial that has reached a rung."""

    action: Literal["continue", "pause", "stop"]
    reason: str = ""
    cost: float = 0
    optuna_state: Mapping[str, Any] | None = None  # to be stored with the trial


# Optuna's pruners see each of the first 100 reports, and then one for each 5% more, since each is a call to the server.
WHOLE_CURVE = Rungs(report_counts=(*range(1, 100), *(round(100 * 1.05**power) for power in range(190))))


class Scheduler:
    """Decides which trials train, and for how long. This base class trains each to its end, as `pruner: none` does.

    A scheduler is made from one view of a sweep and asked outside any lock, so other workers may act meanwhile. The
    `cost` of its answer is the budget, in full trainings, that must still remain for the answer to stand. If less
    remains, the queue asks again with a new view. The interface follows Syne Tune's (Salinas et al., 2022).
    """

    pauses: ClassVar[bool] = False
    wants_previews: ClassVar[bool] = False

    def __init__(self, sweep: SweepView) -> None:
        self.sweep, self.spec, self.trials = sweep, sweep.spec, sweep.trials
        self.shares = self.rungs(sweep.spec).shares
        self.budget = BudgetUsage(sweep, self.shares if self.pauses else ())
        self.has_result = bool(self.trials.are("completed").any())

    @classmethod
    def rungs(cls, spec: SweepSpec) -> Rungs:
        return Rungs()

    def next_action(self) -> Action | None:
        """None means to wait if trials are active, and otherwise that the search is over."""
        return Action("start", cost=self.cost_to_finish(None)) if self.can_start else self.last_resort()

    def next_member(self, first: TrialRecord, fits: Callable[[TrialRecord], bool]) -> Action | None:
        """What could train in a fused group with `first`. `fits` says whether a paused trial could."""
        return self.next_action()

    def on_report(self, trial: TrialRecord, values: Sequence[float], *, can_pause: bool) -> Decision:
        """`trial` has just reached a rung, and is in the view as if paused there. `values` is its metric's curve."""
        return Decision("continue")

    def unneeded(self) -> list[TrialRecord]:
        """The paused trials that will never be resumed, so that their checkpoints can go."""
        return []

    def why_stopped(self, trial: TrialRecord) -> str:
        if not trial.rungs:
            return "The sweep ended while it was paused; `sweepd retry` runs it in full."
        return self.rung_of(trial).why_stopped(trial)

    def out_of_time(self) -> dict[int, Literal["pruned", "completed"]]:
        """How each active trial is to end once `budget.time` is up. The best goes on until there is a result."""
        if self.budget.seconds_left > 0 or self.spec.objective:  # Optuna's `timeout` lets running trials finish
            return {}
        endless = {trial.number for trial in self.trials.in_state("running") if self._is_endless(trial)}
        late = self.most_promising(*ACTIVE)[0 if self.has_result or endless else 1 :]
        return {trial.number: "completed" if trial.number in endless else "pruned" for trial in late}

    @property
    def has_levelled_off(self) -> bool:
        """Whether the later half of the trials has hardly improved on the earlier half."""
        trials, half = self.trials, len(self.trials) // 2
        costs = np.where(trials.are("completed"), self.spec.metric.cost(1) * trials.values, math.inf)
        if not self.can_start or len(trials) < LEVELLING_TRIALS or np.isfinite(costs[half:]).sum() < LEVELLING_RESULTS:
            return False
        best = costs.min()
        scale = min(abs(best), 1 + best) if -1 <= best < 0 else abs(best)  # for an accuracy, the error
        return bool(costs[:half].min() - best <= LEVELLING_GAIN * scale)

    # The rest is for subclasses to build on.

    def rung_of(self, trial: TrialRecord) -> "Rung":
        return self._rungs[len(trial.rungs) - 1]

    @cached_property
    def _rungs(self) -> list["Rung"]:
        return [Rung(self, level) for level in range(len(self.shares))]

    @property
    def can_start(self) -> bool:
        return self.sweep.trials_left > 0 and self.budget.can_finish(None)

    @property
    def can_rerun(self) -> bool:
        return len(self.trials) < (self.spec.budgeted_trials or math.inf)

    def cost_to_finish(self, trial: TrialRecord | None, reserve: float = 0) -> float:
        return min(1 - ((trial and trial.progress) or 0) + reserve, self.budget.remaining)

    def last_resort(self) -> Action | None:
        """A sweep with no completed trial goes beyond its budget if it must, so that it has a result."""
        if self.has_result or self.trials.are(*ACTIVE).any():
            return None
        if paused := self.most_promising("paused"):
            return Action("resume", paused[0].number)
        if self.can_rerun and (pruned := self.most_promising("pruned")):
            return Action("rerun", pruned[0].number)
        return Action("start") if self.sweep.trials_left > 0 and self.budget.remaining > 1e-6 else None

    def is_last_survivor(self, trial: TrialRecord) -> bool:
        """Whether all the trials that outranked this one have since died or been stopped."""
        others = self.trials.are(*ACTIVE, "paused") & (self.trials.numbers != trial.number)
        return not (self.has_result or others.any())

    def most_promising(self, *states: str) -> list[TrialRecord]:
        """The trials in these states by their highest rung, and then by their value there."""

        def key(trial: TrialRecord) -> tuple[float, float]:
            return (-len(trial.rungs), self.spec.metric.cost(trial.rungs[-1])) if trial.rungs else (0, -trial.seconds)

        return sorted(self.trials.in_state(*states), key=key)

    def _is_endless(self, trial: TrialRecord) -> bool:
        """Whether it has a value, and there is no telling when it would end."""
        if trial.value is None or not 0 < (trial.progress or 0) < 1:
            return trial.value is not None and trial.progress != 0
        # A script's total may be a number that it was never meant to reach.
        seconds_left = (trial.seconds_per_training or 0) - trial.seconds
        return bool(self.spec.command) and not self.has_result and seconds_left > (self.spec.budget.time or 0)


class Rung:
    """The values of the living trials that have reached one rung."""

    def __init__(self, scheduler: Scheduler, level: int) -> None:
        self._level, self._share, self._metric = level, scheduler.shares[level], scheduler.spec.metric
        trials = scheduler.trials
        has_arrived = trials.are(*ALIVE) & (trials.rungs_reached > level)
        self._sorted_costs = np.sort(self._metric.cost(1) * trials.values_at(level)[has_arrived])

    def __len__(self) -> int:
        return len(self._sorted_costs)

    def rank(self, trial: TrialRecord) -> int:
        """How many trials are ahead of it."""
        return int(self._sorted_costs.searchsorted(self._metric.cost(trial.rungs[self._level])))

    def value_of(self, trial: TrialRecord) -> str:
        return f"At {self._share:.0%} of training its `{self._metric.name}` of {trial.rungs[self._level]:.4g}"

    def why_stopped(self, trial: TrialRecord) -> str:
        # No trial is named, since the best one here may yet turn out the worst.
        best = f"the best there had {self._metric.cost(self._sorted_costs[0]):.4g}"
        return f"{self.value_of(trial)} ranked {self.rank(trial) + 1} of {len(self)}; {best}, and {SEE_THE_BEST}."
