"""The samplers that learn nothing from results, `search: grid` and `sobol`, and what all samplers share."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.stats import qmc

from sweepd.spec.space import MAX_ENUMERATED, Params
from sweepd_api.search.model import Cube
from sweepd_api.search.view import SweepView, TrialRecord

# Bounds on the effort of finding a configuration that is allowed and untried. They are guesses.
REDRAWS = 8
NEIGHBOURS = 200
MAX_SKIPPED_CELLS = 40 * MAX_ENUMERATED


class GridSearch:
    def sample(self, sweep: SweepView, count: int) -> list[Params]:
        space, first = sweep.spec.space, max(len(sweep.trials) - len(sweep.spec.start_with), 0)
        cells = space.cells or 0
        ahead = (space.cell((first + skip) % cells) for skip in range(min(cells, MAX_SKIPPED_CELLS)))
        return first_new(sweep, filter(sweep.fits_group, ahead))


class SobolSearch:
    """Evenly spread points (Sobol', 1967), scrambled by the sweep's seed."""

    def sample(self, sweep: SweepView, count: int) -> list[Params]:
        point = sobol_point(sweep)
        return first_new(sweep, neighbours(sweep, point) if sweep.trials.has_tried(point) else [point])


def first_new(sweep: SweepView, candidates: Iterable[Params]) -> list[Params]:
    return [*itertools.islice(filter(sweep.is_new, candidates), 1)]


def sobol_point(sweep: SweepView, reach: float = 1) -> Params:
    """The next point of the sequence, within the middle `reach` of each range."""
    sequence = qmc.Sobol(len(sweep.spec.space.axes), rng=sweep.spec.seed)
    if sweep.trials:
        sequence.fast_forward(len(sweep.trials))
    return sweep.spec.space.at((0.5 + (sequence.random(1)[0] - 0.5) * reach).tolist())


def neighbours(sweep: SweepView, params: Params) -> Iterator[Params]:
    """Random configurations around one, from near to far."""
    cube, generator = Cube(sweep.spec.space), np.random.default_rng(sweep.seed())
    centre = cube.positions([params])
    steps = generator.normal(size=(NEIGHBOURS, centre.size)) * np.geomspace(0.01, 1, NEIGHBOURS)[:, None]
    return map(cube.configuration, (centre + steps[np.linalg.norm(steps, axis=1).argsort()]).clip(0, 1))


def best_of_warm_start(sweep: SweepView) -> TrialRecord | None:
    completed = sweep.warm_start.in_state("completed")
    return min(completed, key=lambda trial: sweep.spec.metric.cost(trial.value or 0), default=None)


def warm_start_point(sweep: SweepView) -> list[Params]:
    """The earlier sweep's best configuration, as far as this space admits it. It follows those of `start_with`."""
    if len(sweep.trials) > len(sweep.spec.start_with) or not (best := best_of_warm_start(sweep)):
        return []
    space = sweep.spec.space
    kept = {name: it for name, it in best.params.items() if name in space.axes and space.parameters[name].admits(it)}
    return first_new(sweep, [space.filled(kept)])
