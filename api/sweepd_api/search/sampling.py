"""Chooses the next trial's parameters."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState
from scipy.stats import qmc

from sweepd.spec import SweepSpec
from sweepd.spec.space import MOST_ENUMERATED, Params
from sweepd_api.search.coordinates import Cube
from sweepd_api.search.distributions import Distributions
from sweepd_api.search.guided import RankSampler, thinned
from sweepd_api.search.history import DEAD, UNDER_WAY, History, PastTrial, ranked

STARTUP_TRIALS = 10  # for Optuna's samplers
OWN_STARTUP_TRIALS = 6  # and one more for each axis, up to a third of a small budget
FIRST_REACH = 0.3  # the first point lies in this middle share of each range
REACH_PER_TRIAL = 1 / 8
MOST_FEATURES = 20  # beyond these, TPE does the work of the Gaussian process
GOOD_SHARE = 0.1  # TPE imitates this share of the trials, so that many must have survived
REDRAWS = 8
NEIGHBOURS = 200
MOST_AVOIDED = 256  # the latest; by then the earlier ones are everywhere
MOST_TOLD = 512  # to Optuna's samplers, whose studies are slow to build
MOST_SKIPPED_CELLS = 40 * MOST_ENUMERATED
_NONE = History()


def suggest(spec: SweepSpec, past: History, earlier: History = _NONE) -> Params | None:
    """The parameters of the next trial, or None if none are left. `earlier` are the trials of a warm start.

    The same sweep and trials give the same answer.
    """
    return _Choosing(spec, past, earlier).choose()


def suggest_several(spec: SweepSpec, past: History, earlier: History, count: int) -> list[Params]:
    """Up to `count`, where one model can give several; else just one."""
    choosing = _Choosing(spec, past, earlier)
    first = choosing.choose()
    return [] if first is None else [first, *itertools.islice(choosing.runners_up, count - 1)]


class _Choosing:
    def __init__(self, spec: SweepSpec, past: History, earlier: History) -> None:
        self._spec, self._space, self._past = spec, spec.space, past
        self._earlier = earlier if spec.search in ("auto", "tpe", "gp") else _NONE
        self._distributions = Distributions(spec.space)
        self.runners_up: Iterator[Params] = iter(())

    def choose(self) -> Params | None:
        fresh_starts = (params for params in self._starts() if not self._past.has_tried(params))
        for source in (fresh_starts, self._proposals(), self._space.survey(self._seed(REDRAWS))):
            for params in filter(self._is_wanted, source):
                return params
        return None

    def _is_wanted(self, params: Params) -> bool:
        """Every trial has the same seed, so running a setting again would teach nothing."""
        is_repeat = self._spec.search != "random" and self._past.has_tried(params)
        return not is_repeat and self._space.allows(params)

    def _starts(self) -> Iterator[Params]:
        for place, point in enumerate(self._spec.start_with):
            # After an edit, a point that has run would be filled in differently.
            if place >= len(self._past) or not any(point.items() <= trial.params.items() for trial in self._past):
                yield self._space.filled(point)
        is_early = len(self._past) <= len(self._spec.start_with)
        if is_early and (finished := self._earlier.at(self._earlier.are("completed"))):
            best, space = min(finished, key=lambda trial: self._spec.metric.cost(trial.value or 0)), self._space
            yield space.filled(
                {
                    name: it
                    for name, it in best.params.items()
                    if name in space.axes and space.parameters[name].admits(it)
                }
            )

    def _proposals(self) -> Iterator[Params]:
        """The search's first choice, then others in case that one is not wanted."""
        spec, cells, number = self._spec, self._space.cells, len(self._past)
        is_covered = spec.search == "auto" and spec.grid_size == spec.max_trials and not spec.budget.limits_compute
        if cells and (spec.search == "grid" or is_covered or cells == 1):
            first = max(number - len(spec.start_with), 0)
            yield from (self._space.cell((first + skip) % cells) for skip in range(min(cells, MOST_SKIPPED_CELLS)))
        elif spec.search in ("auto", "tpe", "gp") and (evidence := self._evidence()):
            yield from self._learned(*evidence)
        elif spec.search in ("auto", "sobol"):
            yield from self._spread_out()
        elif self._space.is_weighted:
            yield self._space.at(np.random.default_rng(self._seed(0)).random(len(self._space.axes)).tolist())
        else:
            yield from (self._ask(RandomSampler(self._seed(draw))) for draw in range(REDRAWS))

    def _evidence(self) -> tuple[list[PastTrial], np.ndarray] | None:
        """Each sweep's trials are ranked among themselves, since their code or their data may differ."""
        (own, own_scores), (old, old_scores) = (ranked(self._spec.metric, it) for it in (self._past, self._earlier))
        told, needed = own + old, STARTUP_TRIALS
        if self._spec.search == "auto":
            small_budget = max((self._spec.max_trials or 10**6) // 3, OWN_STARTUP_TRIALS)
            needed = min(OWN_STARTUP_TRIALS + len(self._space.axes), small_budget, 2 * STARTUP_TRIALS)
        survivors = len(told) - self._past.are(*DEAD).sum() - self._earlier.are(*DEAD).sum()
        has_enough = len(told) >= needed and survivors >= (1 if self._is_guided else GOOD_SHARE * len(told))
        return (told, np.concatenate([own_scores, old_scores])) if has_enough else None

    @cached_property
    def _cube(self) -> Cube:
        return Cube(self._space)

    @property
    def _is_guided(self) -> bool:
        return self._spec.search == "auto" and len(self._cube.owners) <= MOST_FEATURES

    def _learned(self, told: list[PastTrial], scores: np.ndarray) -> Iterator[Params]:
        distributions = self._distributions
        if self._is_guided:
            tried = [trial.params for trial in self._past.trials[-MOST_AVOIDED:]]
            guide = RankSampler(self._cube, distributions, told, scores, tried, self._is_wanted, self._seed(0))
            self.runners_up = guide.choices
            yield self._ask(guide)
            return
        # All are told as complete, with their ranks. Told that a trial failed, TPE learns nothing and keeps sampling
        # there; told of an infinite loss, it ranks that above the pruned. Those under way are to be kept away from.
        kept = np.sort(thinned(np.argsort(scores, kind="stable"), MOST_TOLD, best_share=GOOD_SHARE))
        scored = [(told[index], float(scores[index])) for index in kept]
        unscored = (trial for trial in self._past if trial.state in UNDER_WAY and not trial.rungs)
        fields: list[tuple[PastTrial, dict[str, Any]]] = [(trial, {"value": score}) for trial, score in scored]
        fields += [(trial, {"state": TrialState.RUNNING}) for trial in unscored]
        trials = [
            distributions.frozen(trial.params, **each) for trial, each in fields if distributions.holds(trial.params)
        ]
        sampler = GPSampler if self._spec.search == "gp" else TPESampler
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            samplers = [sampler(seed=self._seed(draw), n_startup_trials=1) for draw in range(REDRAWS)]
        for each in samplers:
            yield (params := self._ask(each, trials))
            if self._past.has_tried(params):  # asked again, it would mostly say the same
                yield from self._around(params)

    def _around(self, params: Params) -> Iterator[Params]:
        """Random neighbours, from near to far."""
        generator, centre = np.random.default_rng(self._seed(0)), self._cube.positions([params])
        steps = generator.normal(size=(NEIGHBOURS, centre.size)) * np.geomspace(0.01, 1, NEIGHBOURS)[:, None]
        return map(self._cube.settings, (centre + steps[np.linalg.norm(steps, axis=1).argsort()]).clip(0, 1))

    def _spread_out(self) -> Iterator[Params]:
        """Sobol points. With `auto` the first keep near the middle, where people put what they expect to work."""
        number = len(self._past)
        reach = min(FIRST_REACH + number * REACH_PER_TRIAL, 1) if self._spec.search == "auto" else 1
        sequence = qmc.Sobol(len(self._space.axes), rng=self._spec.seed)
        if number:
            sequence.fast_forward(number)
        yield (params := self._space.at((0.5 + (sequence.random(1)[0] - 0.5) * reach).tolist()))
        if self._spec.search == "sobol" and self._past.has_tried(params):
            yield from self._around(params)

    def _ask(self, sampler: BaseSampler, trials: Sequence[FrozenTrial] = ()) -> Params:
        study = optuna.create_study(sampler=sampler)
        study.add_trials(trials)
        return self._distributions.decode(study.ask(self._distributions.by_name).params)

    def _seed(self, draw: int) -> int:
        """A rebuilt sampler with one fixed seed would draw the same point every time."""
        return int(np.random.SeedSequence([self._spec.seed, len(self._past), draw]).generate_state(1)[0])
