"""Samplers, by the sweep file's `search`. To add one, put it in `SAMPLERS`, and its name in `sweepd/spec/model.py`."""

from collections.abc import Iterator
from typing import Protocol

from optuna.samplers import GPSampler, TPESampler

from sweepd.spec.model import LEARNING_SEARCHES
from sweepd.spec.space import Params
from sweepd_api.search.samplers.basic import REDRAWS, GridSearch, SobolSearch, best_of_warm_start, first_new
from sweepd_api.search.samplers.gp import AutoSearch
from sweepd_api.search.samplers.optuna import OptunaClassSearch, OptunaSearch, RandomSearch
from sweepd_api.search.view import SweepView


class Sampler(Protocol):
    def sample(self, sweep: SweepView, count: int) -> list[Params]:
        """Up to `count` configurations for which `sweep.is_new` holds, best first. The same view gives the same list.

        One is enough, unless more cost no more. With none, `suggest` looks through the search space itself.
        """


SAMPLERS: dict[str, Sampler] = {
    "auto": AutoSearch(),
    "grid": GridSearch(),
    "random": RandomSearch(),
    "sobol": SobolSearch(),
    "tpe": OptunaSearch(TPESampler),
    "gp": OptunaSearch(GPSampler),
    "optuna": OptunaClassSearch(),
}
_CONFINED = ("GridSampler", "PartialFixedSampler")  # they are asked to keep to a part of the search space


def suggest(sweep: SweepView, count: int = 1) -> list[Params]:
    """The hyperparameters of the next trials, starting with `start_with`. There are none once the space is used up."""
    space, search = sweep.spec.space, sweep.spec.search
    name, is_confined = (search, False) if isinstance(search, str) else ("optuna", search.optuna in _CONFINED)
    sampler = SAMPLERS[
        "grid" if space.cells == 1 else "sobol" if sweep.spec.population else name
    ]  # the others need something to vary
    if sweep.spec.objective:
        return _proposals(sweep, sampler, count)
    if sweep.fixed:
        return _for_group(sweep, sampler, count)
    return (
        first_new(sweep, _first_points(sweep))
        or sampler.sample(sweep, count)
        or first_new(sweep, () if is_confined else space.survey(sweep.seed(REDRAWS)))
    )


def _for_group(sweep: SweepView, sampler: Sampler, count: int) -> list[Params]:
    """Samplers that do not look at `sweep.fixed` have its values laid over their suggestions."""
    space = sweep.spec.space
    if first := first_new(sweep, _first_points(sweep)):
        return first
    found = sampler.sample(sweep, count)
    laid_over = (
        it if sweep.fits_group(it) else space.at([0.5] * len(space.axes), it | {**sweep.fixed}) for it in found
    )
    return [each for each in laid_over if sweep.is_new(each)]


def _proposals(sweep: SweepView, sampler: Sampler, count: int) -> list[Params]:
    """An objective draws whatever it is not given, so its space is never used up."""
    spec, done = sweep.spec, len(sweep.trials)
    if done < len(spec.start_with):
        return [spec.start_with[done]]
    if done == len(spec.start_with) and spec.search in LEARNING_SEARCHES and (best := best_of_warm_start(sweep)):
        return [dict(best.params)]
    return sampler.sample(sweep, count) or [{}]


def _first_points(sweep: SweepView) -> Iterator[Params]:
    for index, point in enumerate(sweep.spec.start_with):
        # After an edit, a point that has run would be filled in differently.
        has_run = index < len(sweep.trials) and any(point.items() <= trial.params.items() for trial in sweep.trials)
        if not (has_run or sweep.trials.has_tried(params := sweep.spec.space.filled(point))):
            yield params
