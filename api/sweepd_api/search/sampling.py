"""Chooses the next trial's parameters."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial
from scipy.stats import qmc

from sweepd.spec import Metric, SweepSpec
from sweepd.spec.parameters import identity
from sweepd_api.search.history import PastTrial
from sweepd_api.search.space import Params, Space

STARTUP_TRIALS = 10
GOOD_SHARE = 0.1  # TPE imitates this share of the trials, so that many must have survived
REDRAWS = 8

_SCORED = ("completed", "pruned")
_DEAD = ("nan", "diverged", "oom", "hung", "crashed", "failed")
_UNDER_WAY = ("queued", "running", "paused")


def suggest(spec: SweepSpec, past: Sequence[PastTrial]) -> Params:
    """The parameters of trial number `len(past)`. The same sweep and past give the same answer."""
    space, number, size = Space(spec.parameters), len(past), spec.grid_size
    if spec.search == "grid" or (spec.search == "auto" and size == spec.max_trials):
        return space.cell(number)
    draws = _draws(spec, space, past)
    if spec.search != "auto" or size is None:
        return next(draws)

    # Every trial has the same seed, so running a setting again would teach nothing.
    taken = {identity(dict(trial.params)) for trial in past}
    for params in draws:
        if identity(params) not in taken:
            return params
    start = _seed(spec.seed, number, REDRAWS)
    cells = (space.cell((start + offset) % size) for offset in range(number + 1))
    return next(params for params in cells if identity(params) not in taken)


def _draws(spec: SweepSpec, space: Space, past: Sequence[PastTrial]) -> Iterator[Params]:
    """The search's first choice, then others in case that one is taken."""
    learns = spec.search in ("auto", "tpe") and _enough_to_learn_from(past)
    if spec.search == "sobol" or (spec.search == "auto" and not learns):
        yield _sobol_point(space, spec.seed, len(past))
    told = _as_told(space, spec.metric, past) if learns else []
    for draw in range(REDRAWS):
        seed = _seed(spec.seed, len(past), draw)
        sampler: BaseSampler = TPESampler(seed=seed, n_startup_trials=0) if learns else RandomSampler(seed)
        study = optuna.create_study(sampler=sampler)
        study.add_trials(told)
        yield space.decode(study.ask(space.distributions).params)


def _seed(*parts: int) -> int:
    """A rebuilt sampler with one fixed seed would draw the same point every time."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _sobol_point(space: Space, seed: int, number: int) -> Params:
    if not space.distributions:
        return space.decode({})
    sequence = qmc.Sobol(len(space.distributions), rng=seed)
    if number:
        sequence.fast_forward(number)
    return space.from_unit_cube(sequence.random(1)[0].tolist())


def _enough_to_learn_from(past: Sequence[PastTrial]) -> bool:
    scored = sum(trial.state in _SCORED for trial in past)
    ended = scored + sum(trial.state in _DEAD for trial in past)
    return ended >= STARTUP_TRIALS and scored >= GOOD_SHARE * ended


def _as_told(space: Space, metric: Metric, past: Sequence[PastTrial]) -> list[FrozenTrial]:
    """Every ended trial is told as complete, with its rank as its value.

    Told that a trial failed, TPE learns nothing and keeps sampling there; told that it completed with an
    infinite loss, TPE ranks it above the pruned ones. Trials under way are told too, to be kept away from.
    """
    ended = [trial for trial in past if trial.state in _SCORED or trial.state in _DEAD]
    standings = [_standing(metric, trial) for trial in ended]
    rank_of = {standing: rank for rank, standing in enumerate(sorted(set(standings)))}
    distributions = space.distributions
    return [
        create_trial(params=space.encode(trial.params), distributions=distributions, value=rank_of[standing])
        for trial, standing in zip(ended, standings, strict=True)
    ] + [
        create_trial(params=space.encode(trial.params), distributions=distributions, state=TrialState.RUNNING)
        for trial in past
        if trial.state in _UNDER_WAY
    ]


def _standing(metric: Metric, trial: PastTrial) -> tuple[float, float]:
    """Sorts the completed first, then the pruned by how far they got, then the dead."""
    if trial.state in _DEAD or trial.value is None:
        return math.inf, 0.0
    return -math.inf if trial.state == "completed" else -len(trial.rungs), metric.cost(trial.value)
