"""Where trials are compared: at equal shares of a full training, whatever their batch sizes."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from sweepd.spec import Bands, SweepSpec
from sweepd_api.search.history import ALIVE, PastTrial, Places, Situation

REDUCTION = 3
SCREENING_SHARE = 1 / 4  # go on from the lowest of three rungs, where trials are cheapest
LEAST_PAIRS = 8  # to judge by whether one rung predicts the next

_THIRDS = [1 / REDUCTION**2, 1 / REDUCTION]


def rungs_of(spec: SweepSpec) -> list[float]:
    if spec.pruner == "none" or isinstance(spec.pruner, Bands):
        return []
    if spec.pruner == "median":
        return [tenth / 10 for tenth in range(1, 10)]
    # An earlier look buys more trials, which is no gain where the budget counts them. It also favours small batches,
    # which is a loss where the budget counts seconds.
    budget = spec.budget
    screens = spec.pruner == "auto" and budget.full_trainings and not (budget.trials or budget.time)
    return [1 / REDUCTION**3, *_THIRDS] if screens else _THIRDS


def rung_values(spec: SweepSpec, curve: Iterable[tuple[float, float]]) -> list[float]:
    """A trial's value as it reached each rung, from its metric's `(progress, value)` points."""
    rungs = rungs_of(spec)
    values: list[float] = []
    so_far = None
    for progress, value in curve:
        if (so_far := spec.metric.summarize(so_far, value)) is None:
            break
        values += [so_far for rung in rungs[len(values) :] if progress >= rung]
    return values


class Rung:
    """The living trials that have reached one rung, the best first."""

    def __init__(self, situation: Situation, level: int) -> None:
        self.level = level
        self._spec, history = situation.spec, situation.history
        self._history = history
        self._costs = self._spec.metric.cost(1) * history.values_at(level)
        self._waits_here = history.are("paused") & (history.reached == level + 1)
        arrived = np.flatnonzero(history.are(*ALIVE) & (history.reached > level))
        arrived = arrived[np.lexsort((-history.reached[arrived], self._costs[arrived]))]
        is_twin = np.zeros(len(arrived), dtype=bool)
        if self._has_twins:
            is_twin[1:] = self._costs[arrived[1:]] == self._costs[arrived[:-1]]
        self._twins, self._order = arrived[is_twin], arrived[~is_twin]
        self._sorted_costs = self._costs[self._order]

    def __len__(self) -> int:
        return len(self._order)

    @cached_property
    def share(self) -> float:
        """Of its trials, how many deserve to go on. More do if its order has been the reverse of the next rung's."""
        usual = SCREENING_SHARE if self.level == 0 and len(rungs_of(self._spec)) > len(_THIRDS) else 1 / REDUCTION
        history = self._history
        final = np.where(history.are("completed"), history.values, np.nan)
        later = np.where(history.reached > self.level + 1, history.values_at(self.level + 1), final)[self._order]
        later = later[~np.isnan(later)]
        if len(later) < LEAST_PAIRS:
            return usual
        by_later = np.argsort(self._spec.metric.cost(1) * later, kind="stable")
        agreement = float(np.corrcoef(np.arange(len(later)), by_later)[0, 1])
        chance = len(later) ** -0.5  # the standard error of a rank correlation
        return usual + (1 - usual) * max(-agreement - chance, 0)

    def waiting(self, among: int | None = None) -> list[PastTrial]:
        """Those that are paused here, `among` the best so many."""
        return self._paused(self._order[:among])

    def waiting_behind(self, count: float) -> list[PastTrial]:
        """Those that are paused here with at least so many ahead of them, or with a twin ahead."""
        is_behind = self._sorted_costs.searchsorted(self._sorted_costs) >= count
        return self._paused(np.concatenate([self._order[is_behind], self._twins]))

    def is_twin(self, trial: PastTrial) -> bool:
        return trial.number in self._history.numbers[self._twins]

    def place_of(self, trial: PastTrial) -> int:
        """How many are ahead of it."""
        return int(self._sorted_costs.searchsorted(self._spec.metric.cost(trial.rungs[self.level])))

    def why_stopped(self, trial: PastTrial) -> str:
        where = f"At {rungs_of(self._spec)[self.level]:.0%} of training"
        own = f"its `{self._spec.metric.name}` of {trial.rungs[self.level]:.4g}"
        leader, place = self._history.trials[self._order[0]], self.place_of(trial)
        if self.is_twin(trial):
            first = self._history.trials[self._order[place]]
            return f"{where} {own} was trial {first.number}'s to the last digit; see how that one did."
        if leader.number == trial.number:
            return f"{where} {own} was the best, but the budget could not finish it; `sweepd retry` runs it in full."
        if place == 0:
            return f"{where} {own} tied with trial {leader.number}, which came first; `sweepd retry` runs it in full."
        # No trial is named, since the one that leads here may yet turn out the worst.
        best = f"the best there had {leader.rungs[self.level]:.4g}"
        return f"{where} {own} ranked {place + 1} of {len(self)}; {best}, and `sweepd best` shows the sweep's leader."

    def _paused(self, places: Places) -> list[PastTrial]:
        return self._history.at(places[self._waits_here[places]])

    @property
    def _has_twins(self) -> bool:
        """Trials share a seed, so equal losses mean that what differs has made no difference, like a clip norm
        that is never reached. When compute is short, one of them stands for all. Accuracies tie by chance."""
        spec = self._spec
        return spec.pruner == spec.search == "auto" and spec.budget.limits_compute and "loss" in spec.metric.name
