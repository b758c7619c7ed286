"""`search: auto`: Sobol points from the middle outward, and then Bayesian optimization of the trials' scores.

The acquisition function is expected improvement (Jones et al., 1998). It is weighted by the chance of surviving
(Gelbart et al., "Bayesian Optimization with Unknown Constraints", 2014) and by speed (Snoek et al., "Practical Bayesian
Optimization of Machine Learning Algorithms", 2012), and penalized near the trials so far (González et al., "Batch
Bayesian Optimization via Local Penalization", 2016).
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from optuna.samplers import TPESampler
from scipy.spatial.distance import cdist

from sweepd.spec.space import Params
from sweepd_api.search.forecast import forecast
from sweepd_api.search.model import (
    BATCH_FACTORS,
    Cube,
    GaussianProcess,
    Observations,
    cube_of,
    expected_improvement,
    fit_scales,
    normal_ranks,
    rank_scores,
    standardized,
    subsample,
)
from sweepd_api.search.samplers.basic import GridSearch, first_new, sobol_point, warm_start_point
from sweepd_api.search.samplers.optuna import OptunaSearch, RandomSearch, has_enough_survivors
from sweepd_api.search.samplers.tradeoffs import TradeoffSearch
from sweepd_api.search.schedulers import pauses, rungs_of
from sweepd_api.search.view import DEAD, Array, SweepView, TrialRecord

# Tuned with benchmarks/search.py, on the development tasks and on ranges of theirs that were moved off centre.
STARTUP_TRIALS, STARTUP_TRIALS_PER_AXIS = 5, 0.25
FIRST_REACH = 0.4  # the first point lies in this middle share of each range, where people put what they expect to work
REACH_PER_TRIAL = 1 / 12
CORNER_HANDICAP = 2  # the prior score of a corner, where the middle has 0; or the search would try corner after corner
LENGTH_STRETCH, RATE_STRETCH, LOG_LENGTH_STD = 1.15, 0.6, 1  # on the prior length scales
STD_INFLATION = 2  # early scores are less sure than the model believes
PENALTY_RADIUS = 0.3
RISK_BESIDE_A_DEATH = 0.8  # since a smooth model underrates a sharp edge
SURVIVAL_EXPONENT = 4
SPEED_EXPONENT = 0.5
GLOBAL_CANDIDATES, LOCAL_CANDIDATES = 50, 200
LOCAL_CENTRES, LOCAL_STEPS = 5, (0.05, 0.12, 0.22)

# Bounds that keep a suggestion to milliseconds however long the sweep. They are guesses.
MAX_FEATURES, TPE_STARTUP_TRIALS = 20, 20  # beyond so many features, TPE takes over
MAX_MODELLED, MAX_FITTED, MAX_PENALIZED = 128, 64, 256  # trials
REFIT_ALWAYS_UNTIL, REFIT_EVERY = 32, 8  # trials
FIT_ITERATIONS = 10


class AutoSearch:
    def sample(self, sweep: SweepView, count: int) -> list[Params]:
        spec = sweep.spec
        if start := warm_start_point(sweep):
            return start
        if spec.space.cells and spec.grid_size == spec.max_trials and not spec.budget.limits_compute:
            return GridSearch().sample(sweep, count)  # the budget covers every configuration
        if spec.has_tradeoffs:
            return TradeoffSearch().sample(sweep, count)
        cube, observed = cube_of(spec.space), _observations(sweep)
        if len(cube.feature_names) > MAX_FEATURES:
            if len(observed.trials) >= TPE_STARTUP_TRIALS and has_enough_survivors(observed):
                return first_new(sweep, OptunaSearch(TPESampler).suggestions(sweep, observed))
        elif observed.survivors and len(observed.trials) >= STARTUP_TRIALS + STARTUP_TRIALS_PER_AXIS * len(
            spec.space.axes
        ):
            best = [*itertools.islice(_best_candidates(sweep, cube, observed), count)]
            return best or RandomSearch().sample(sweep, count)
        point = sobol_point(sweep, min(FIRST_REACH + len(sweep.trials) * REACH_PER_TRIAL, 1))
        if not cube.splits:
            return first_new(sweep, [point])
        fastest = cube.configuration(_fastest_splits(sweep, cube, cube.positions([point]))[0])
        return first_new(sweep, [point | {name: fastest[name] for name in BATCH_FACTORS}, point])


def _observations(sweep: SweepView) -> Observations:
    """With the default pruner, each trial stands for the end that is forecast for it."""
    if not pauses(sweep.spec):
        return Observations.of(sweep)
    means = forecast(sweep, rungs_of(sweep.spec).shares).means
    is_known, old = ~np.isnan(means), rank_scores(sweep.spec.metric, sweep.warm_start)
    return Observations(sweep.trials.at(is_known) + old.trials, np.concatenate([means[is_known], old.scores]))


def _best_candidates(sweep: SweepView, cube: Cube, observed: Observations) -> Iterator[Params]:
    order = subsample(np.argsort(observed.scores, kind="stable"), MAX_MODELLED)
    trials = [observed.trials[index] for index in order]
    features, deaths = cube.features_of(trials), np.array([trial.state in DEAD for trial in trials], dtype=float)
    residuals = standardized(observed.scores[order]) - _prior_scores(features)
    model = GaussianProcess(features, _kernel_scales(cube, observed))

    fitted = model.mean(residuals, features) + _prior_scores(features)
    centres = cube.positions([trials[index].params for index in np.argsort(fitted)[:LOCAL_CENTRES]])
    candidates = _fastest_splits(sweep, cube, cube.snapped(_candidates(centres, sweep.seed())))
    if columns := [place for place, name in enumerate(sweep.spec.space.axes) if sweep.fixed.get(name) is not None]:
        candidates[:, columns] = cube.positions([sweep.spec.space.filled(sweep.fixed)])[0, columns]
    at = cube.features(candidates)
    means, std, nearest = model.predict(np.column_stack([residuals, deaths]), at)
    acquisition = expected_improvement(fitted.min() - means[:, 0] - _prior_scores(at), STD_INFLATION * std)
    survival = 1 - np.maximum(means[:, 1], RISK_BESIDE_A_DEATH * deaths[nearest]).clip(0, 0.99)
    acquisition *= survival**SURVIVAL_EXPONENT
    if sweep.spec.budget.time:
        acquisition /= _slowness(trials, features, at) ** SPEED_EXPONENT
    if tried := sweep.trials.records[-MAX_PENALIZED:]:
        acquisition *= _penalty(at, cube.features_of(tried))

    is_left = np.ones(len(candidates), dtype=bool)
    while is_left.any():
        best = int(np.where(is_left, acquisition, -1).argmax())
        is_left[best] = False
        if sweep.is_new(params := cube.configuration(candidates[best])):
            yield params
            penalty = _penalty(at, at[best : best + 1])
            acquisition, is_left = acquisition * penalty, is_left & (penalty > 0)


def _prior_scores(features: Array) -> Array:
    scores: Array = CORNER_HANDICAP * np.square(2 * features - 1).mean(axis=1)
    return scores


def _slowness(trials: Sequence[TrialRecord], features: Array, at: Array) -> Array:
    """How long each candidate would take, as a multiple of the usual, by ridge regression on the logarithms."""
    seconds = np.array([(trial.is_alive and trial.seconds_per_training) or math.nan for trial in trials])
    if not (is_timed := seconds > 0).any():
        return np.ones(len(at))
    centre, logs = features[is_timed].mean(axis=0), np.log(seconds[is_timed])
    x = features[is_timed] - centre
    slopes = np.linalg.solve(x.T @ x + 0.1 * np.eye(len(centre)), x.T @ (logs - logs.mean()))
    slowness: Array = np.exp((at - centre) @ slopes)
    return slowness


def _fastest_splits(sweep: SweepView, cube: Cube, positions: Array) -> Array:
    """Gives each position the largest `batch_size` that makes its effective batch and has not run out of memory.

    Splits of one effective batch have the same gradient, unless the model has batch statistics.
    """
    if not (splits := cube.splits):
        return positions
    failed = (trial.params.get("batch_size") for trial in sweep.trials.in_state("oom"))
    too_large = min((size for size in failed if isinstance(size, int | float)), default=math.inf)
    best_last = sorted(splits, key=lambda split: split[0] if split[0] < too_large else -split[0])
    preferred = {size * steps: splits[size, steps] for size, steps in best_last}
    columns = [[*sweep.spec.space.axes].index(name) for name in BATCH_FACTORS]
    nearest = cdist(positions[:, columns], [*splits.values()]).argmin(axis=1)
    positions[:, columns] = np.array([preferred[size * steps] for size, steps in splits])[nearest]
    return positions


def _kernel_scales(cube: Cube, observed: Observations) -> Array:
    """In a long sweep the scales settle. The latest few trials are then left out, so that one fit serves several."""
    count = len(observed.trials)
    scores = normal_ranks(observed.scores[: count if count < REFIT_ALWAYS_UNTIL else count - count % REFIT_EVERY])
    order = subsample(np.argsort(scores, kind="stable"), MAX_MODELLED)
    fitted = subsample(np.arange(len(order)), MAX_FITTED)
    features = cube.features_of([observed.trials[index] for index in order[fitted]])
    return _cached_fit(cube, features.tobytes(), standardized(scores[order])[fitted].tobytes())


@functools.lru_cache(32)
def _cached_fit(cube: Cube, features: bytes, scores: bytes) -> Array:
    """Scores are expected to change fastest along the learning rate, and along ranges that span many decades."""
    stretches = np.where(cube.is_rate, RATE_STRETCH, 1) / np.sqrt(np.maximum(cube.decades, 1))
    stretches *= LENGTH_STRETCH / np.exp(np.log(stretches).mean())
    observed = np.frombuffer(scores)
    points = np.frombuffer(features).reshape(len(observed), -1)
    return fit_scales(points, observed, FIT_ITERATIONS, LOG_LENGTH_STD, stretches=stretches)[0]


def _candidates(centres: Array, seed: int) -> Array:
    draw, width = np.random.default_rng(seed), centres.shape[1]
    steps = draw.normal(size=(LOCAL_CANDIDATES, width)) * draw.choice(LOCAL_STEPS, (LOCAL_CANDIDATES, 1))
    return np.vstack([draw.random((GLOBAL_CANDIDATES, width)), draw.choice(centres, LOCAL_CANDIDATES) + steps])


def _penalty(candidates: Array, taken: Array) -> Array:
    """0 at a point that is taken, and 1 far from all of them."""
    penalty: Array = -np.expm1(-cdist(candidates, taken, "sqeuclidean").min(axis=1) / PENALTY_RADIUS**2)
    return penalty
