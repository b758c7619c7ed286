"""What a sweep does next: start a trial, resume a paused one, or nothing.

With `pruner: auto` a sweep is *open* at first. It starts trials, and promotes the best share from each rung to the
next. It holds back enough of its budget to finish a few *finalists*, and chooses most of them only at the end, when
it knows the most.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from sweepd_api.search.allowance import Allowance
from sweepd_api.search.history import UNDER_WAY, PastTrial, Situation
from sweepd_api.search.rungs import REDUCTION, Rung, rungs_of
from sweepd_api.timing import USUAL_FINALISTS

FINALISTS_PER_TRAINING = 0.5  # of a compute budget
LEAST_RIVALS = 3
PAUSING_SHARE = 0.03
PLANNED_PAUSING_SHARE = 0.024  # less, since the pauses that are under way have not been measured yet

Fate = Literal["go_on", "pause", "stop"]


class Step(NamedTuple):
    kind: Literal["start", "resume", "rerun"]
    number: int | None = None


class Plan:
    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._spec, self._history, self._timing = situation.spec, situation.history, situation.timing
        self._shares = rungs_of(self._spec)
        self._allowance = Allowance(situation)
        self._paused, self._completed = (int(self._history.are(state).sum()) for state in ("paused", "completed"))
        self._under_way = self._history.reached[self._history.are(*UNDER_WAY)]  # how many rungs each has reached
        self.has_result = self._completed > 0

    def next_step(self) -> Step | None:
        """None while trials are under way means to wait, and otherwise that the search is over."""
        if promoted := next(self._promotions(), None):
            return Step("resume", promoted.number)
        if self.is_open:
            return Step("start")
        if promoted := next(self._last_promotions(), None):
            return Step("resume", promoted.number)
        return None if self.has_result or len(self._under_way) else self._last_resort()

    def fate(self, trial: PastTrial, *, can_pause: bool) -> Fate:
        """For a trial that has just reached a rung, and is in the situation as if it were paused there."""
        if len(trial.rungs) <= self._entry_level or any(each is trial for each in self._promotions(at_hand=trial)):
            return "go_on"
        if self.next_step() == Step("resume", trial.number):
            return "go_on"
        if self._is_hopeless(trial):
            return "stop"
        if can_pause and self._spare_seconds >= self._timing.pause:
            return "pause"
        return "go_on" if self._leads(trial) or self.is_last_hope(trial) else "stop"

    def is_last_hope(self, trial: PastTrial) -> bool:
        """Those that outranked it have died, or were stopped themselves."""
        rivals = self._history.are(*UNDER_WAY, "paused") & (self._history.numbers != trial.number)
        return not (self.has_result or rivals.any())

    def hopeless(self) -> list[PastTrial]:
        """The paused trials that need not keep their checkpoints."""
        rungs = self._rungs if self._paused and self._may_give_up else []
        found = (trial for rung in rungs for trial in rung.waiting_behind(self._chances(rung)))
        return sorted(found, key=lambda trial: trial.number)

    def overdue(self) -> list[PastTrial]:
        """Those to stop because time is up. The leader goes on until there is a result."""
        if self._allowance.seconds_left > 0:
            return []
        return self._by_promise(*UNDER_WAY)[0 if self.has_result or self.endless() else 1 :]

    def endless(self) -> list[PastTrial]:
        """Those to complete as they stand because time is up, and there is no telling when they would end."""
        if self._allowance.seconds_left > 0:
            return []

        def is_endless(trial: PastTrial) -> bool:
            if not 0 < (trial.progress or 0) < 1:
                return trial.progress != 0
            # A script's total may be a number that it was never meant to reach.
            seconds_left = (trial.pace or 0) - trial.seconds
            return bool(self._spec.command) and not self.has_result and seconds_left > (self._spec.budget.time or 0)

        return [trial for trial in self._by_promise("running") if trial.value is not None and is_endless(trial)]

    def why_stopped(self, trial: PastTrial) -> str:
        if not trial.rungs:
            return "The sweep ended while it was paused; `sweepd retry` runs it in full."
        return self._rung_of(trial).why_stopped(trial)

    @cached_property
    def is_open(self) -> bool:
        """Whether a new trial could still become a finalist."""
        if self._situation.room <= 0 or not self._allowance.can_finish(None):
            return False
        return self._spec.pruner != "auto" or self._free >= self._shares[-1]

    def _promotions(self, at_hand: PastTrial | None = None) -> Iterator[PastTrial]:
        """The paused trials that are among the best at their rungs, the highest rung first."""
        for rung in reversed(self._rungs) if self._paused else ():
            is_top = rung is self._rungs[-1]
            if is_top and not (self.is_open and self._finishing < self._early_finalists):
                continue
            for trial in rung.waiting(among=int(len(rung) * rung.share)):
                if self._can_promote(trial) and (trial is at_hand or self._spare_seconds >= self._timing.resume):
                    yield trial

    def _last_promotions(self) -> Iterator[PastTrial]:
        """Once no trial will start: fill the highest rung, and then finish its leaders."""
        if not self._paused:
            return
        among = self._finalists if self._situation.room <= 0 else None  # else, all that the budget holds
        for rung in reversed(self._rungs[:-1]):
            if self._spare_seconds >= self._timing.resume:
                yield from filter(self._can_promote, rung.waiting(among))
        is_filling = (self._under_way < len(self._shares)).any()
        if (is_filling and not self._spec.budget.time) or self._pausing_seconds(PAUSING_SHARE) < self._timing.resume:
            return
        for rung in reversed(self._rungs):
            yield from filter(self._allowance.can_finish, rung.waiting(among))

    def _last_resort(self) -> Step | None:
        """Beyond the budget if need be, so that the sweep has a result."""
        if self._paused:
            return Step("resume", self._by_promise("paused")[0].number)
        if self._can_rerun and (pruned := self._by_promise("pruned")):
            return Step("rerun", pruned[0].number)
        return Step("start") if self._situation.room > 0 and self._allowance.left > 1e-6 else None

    def _can_promote(self, trial: PastTrial) -> bool:
        to_the_top = max(self._shares[-1] - (trial.progress or 0), 0)
        cost = self._allowance.next_stretch(trial) if self.is_open else to_the_top
        return cost <= self._free and self._allowance.can_finish(trial)

    def _leads(self, trial: PastTrial) -> bool:
        """For one that cannot wait to see who else comes."""
        rung = self._rung_of(trial)
        if not self._spec.budget.limits_compute and len(rung) <= LEAST_RIVALS:
            return True
        is_among_best = rung.place_of(trial) < max(int(len(rung) * rung.share), 1)
        top = self._rungs[-1]
        ahead = top.waiting(among=top.place_of(trial) if rung is top else min(self._finalists, USUAL_FINALISTS))
        owed = sum(1 - (other.progress or 0) for other in ahead[: self._finalists])  # their budget is not for this one
        return is_among_best and self._allowance.can_finish(trial, beside=owed)

    def _is_hopeless(self, trial: PastTrial) -> bool:
        rung = self._rung_of(trial)
        return self._may_give_up and (rung.is_twin(trial) or rung.place_of(trial) >= self._chances(rung))

    def _chances(self, rung: Rung) -> float:
        """How many of its trials might yet go on."""
        return max(len(rung) * max(1.5 * rung.share, 0.5), self._finalists, LEAST_RIVALS)

    def _by_promise(self, *states: str) -> list[PastTrial]:
        def promise(trial: PastTrial) -> tuple[float, float]:
            return (-len(trial.rungs), self._spec.metric.cost(trial.rungs[-1])) if trial.rungs else (0, -trial.seconds)

        return sorted(self._history.at(self._history.are(*states)), key=promise)

    def _rung_of(self, trial: PastTrial) -> Rung:
        return self._rungs[len(trial.rungs) - 1]

    @cached_property
    def _rungs(self) -> list[Rung]:
        return [Rung(self._situation, level) for level in range(len(self._shares))]

    @property
    def _may_give_up(self) -> bool:
        return self.has_result or self._can_rerun

    @property
    def _can_rerun(self) -> bool:
        return len(self._history) < (self._spec.budgeted_trials or math.inf)

    @property
    def _entry_level(self) -> int:
        """A rung is passed over while a trial takes longer to start than to get there."""
        if not self._spec.budget.limits_compute:
            return 0
        return sum(share * (self._allowance.pace or 0) < self._timing.start for share in self._shares[:-1])

    @cached_property
    def _finalists(self) -> int:
        count = len(self._history) + self._situation.room
        to_confirm = self._spec.confirm.top if self._spec.confirm else 0
        by_count = max(min(USUAL_FINALISTS, count / REDUCTION), count / REDUCTION**2, to_confirm)
        fewest = min(by_count, self._allowance.total * FINALISTS_PER_TRAINING)
        return max(round(fewest), 1) if math.isfinite(fewest) else USUAL_FINALISTS

    @property
    def _early_finalists(self) -> int:
        """Some finish as the sweep goes, so that there is a best trial and the sampler sees how trainings end."""
        by_count = len(self._history) / (len(self._history) + self._situation.room)
        total = self._allowance.total
        by_compute = 1 - self._allowance.left / total if 0 < total < math.inf else 0
        return max(int(self._finalists * max(by_count, by_compute) / 2), by_count >= 1 / REDUCTION)

    @cached_property
    def _finishing(self) -> int:
        return int((self._under_way == len(self._shares)).sum()) + self._completed

    @cached_property
    def _finalists_to_come(self) -> int:
        leaders = self._rungs[-1].waiting(among=min(self._finalists, USUAL_FINALISTS)) if self._paused else []
        return max(min(self._finalists - self._finishing, self._paused), len(leaders), 1)

    @property
    def _free(self) -> float:
        return self._allowance.left - self._finalists_to_come * (1 - self._shares[-1])

    def _pausing_seconds(self, share: float) -> float:
        finals = max(self._finalists - self._finishing, 1) * (1 - self._shares[-1])
        return self._allowance.pausing_seconds(share, to_come=self._situation.room * self._shares[0] + finals)

    @cached_property
    def _spare_seconds(self) -> float:
        """For pausing, once the finalists' resumes have been put by."""
        return self._pausing_seconds(PLANNED_PAUSING_SHARE) - self._finalists_to_come * self._timing.resume
