"""Which parameters mattered.

A search's trials are no fair sample, so a parameter can follow the score only because it followed another. One
matters if a model of the trials' results gets much less likely when that parameter alone is hidden from it. The
worst trials can dwarf an effect that decides among the best, so the best are then tested again by themselves.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from sweepd.protocol.report import Importance, Remark
from sweepd.text import brief, counted, listed
from sweepd_api.report.evidence import Evidence
from sweepd_api.search.coordinates import Cube
from sweepd_api.search.history import Array, History, PastTrial, ranked
from sweepd_api.search.surrogate import Surrogate, fit_scales, standardized

LEAST_TRIALS = 10
LEAST_TO_RULE_OUT = 20
MOST_TRIALS = 160
MOST_TESTED = 16  # parameters; those that the model leans on most
MOST_FEATURES = 256
UNCAPPED_SHARE = 0.95
LEADING_SHARES = (1 / 2, 1 / 5)
LEADERS = 5
STRONG_EVIDENCE = 7  # the logarithm of a Bayes factor
WEAK_EVIDENCE = 2
# A trend's chance is too low where the model fits noise, so it counts only in a good fit. These were tuned.
GOOD_FIT = 0.7
CLEAR_TREND, FAINT_TREND = 2e-4, 0.05
LONE_TREND = 0.002  # with one parameter there is no such model, and the chance is exact
LEAST_FIT = 0.5  # of the variance, before a parameter's absence from it means anything
SMALL_SHARE = 0.03
ITERATIONS = 40
DOUBT = 1.5


class _Fit(NamedTuple):
    scores: Array
    logs: Array
    likelihood: float
    explained: float  # the share of the variance, for trials left out

    @classmethod
    def of(cls, features: Array, scores: Array) -> "_Fit":
        logs, likelihood = fit_scales(features, scores, ITERATIONS, DOUBT)
        errors = Surrogate(features, logs).left_out_errors(scores)
        return cls(scores, logs, likelihood, float(scores.var() - np.square(errors).mean()))


class _Effect(NamedTuple):
    share: float
    gain: float  # the logarithm of a Bayes factor
    chance: float  # of so clear a trend, were there none
    fit: float  # how much of the variance the whole model explains


def weigh(evidence: Evidence, deadly: Collection[str]) -> tuple[list[Importance], list[Remark]]:
    """The dead are left out, since a cliff would drown all else. The `deadly` parameters are known to cause them."""
    axes, cube = list(evidence.spec.space.axes), Cube(evidence.spec.space)
    trials, scores = ranked(evidence.spec.metric, History([trial for trial in evidence.trials if trial.is_alive]))
    if not axes:
        return [], []
    if len(trials) < LEAST_TRIALS or len(cube.owners) > MOST_FEATURES:
        few = f"{counted(len(trials), 'trial')} with a result {'is' if len(trials) == 1 else 'are'} too few to tell"
        unclear = [Importance(parameter=name, verdict="unclear", share=None) for name in axes]
        return _with_the_deadly(unclear, deadly), [
            Remark(text=f"{few}; it takes {max(LEAST_TRIALS, len(cube.owners))} or more.")
        ]
    order = np.argsort(scores, kind="stable")
    trials, scores = [trials[index] for index in order], scores[order]
    owners = np.array([name for name in cube.owners if name in axes])
    features = cube.features(cube.positions([trial.params for trial in trials]))[:, : len(owners)]
    columns = {name: owners == name for name in axes}
    counts = sorted({max(int(share * len(trials)), LEAST_TRIALS) for share in LEADING_SHARES} - {len(trials)})
    overall, *leading = (
        _effects(features[:count], _readings(evidence, trials[:count], scores[:count]), columns)
        for count in (len(trials), *counts)
    )

    found, decisive = [], []
    for name, effect in overall.items():
        effects = [effect, *(each[name] for each in leading)]
        if _is_strong(effect, len(axes)):
            found.append(Importance(parameter=name, verdict="matters", share=effect.share))
        elif _is_decisive(effects, len(axes)):
            found.append(Importance(parameter=name, verdict="matters", share=effect.share))
            decisive.append(name)
        elif _is_absent(effects) and _has_varied(features[:, columns[name]]):
            found.append(Importance(parameter=name, verdict="does_not_matter", share=effect.share))
        else:
            found.append(Importance(parameter=name, verdict="unclear", share=None))
    found = _with_the_deadly(found, deadly)
    return found, list(_remarks(found, decisive, trials))


def _is_strong(effect: _Effect, parameters: int) -> bool:
    return effect.fit > 0 and (effect.gain >= STRONG_EVIDENCE or (parameters == 1 and effect.chance < LONE_TREND))


def _is_decisive(effects: Sequence[_Effect], parameters: int) -> bool:
    """`effects` are among all of the trials, and then among the best."""
    return effects[0].fit >= LEAST_FIT and any(
        each.fit >= GOOD_FIT and (each.gain >= STRONG_EVIDENCE or each.chance * parameters < CLEAR_TREND)
        for each in effects
    )


def _is_absent(effects: Sequence[_Effect]) -> bool:
    shows = (each.gain >= WEAK_EVIDENCE or each.chance < FAINT_TREND for each in effects if each.fit >= LEAST_FIT)
    return effects[0].fit >= LEAST_FIT and effects[0].share < SMALL_SHARE and not any(shows)


def _has_varied(features: Array) -> bool:
    """The best come first. What they agree on, or was only tried where all is bad, has not been shown harmless."""
    if len(features) < LEAST_TO_RULE_OUT:
        return False
    return bool(
        np.ptp(features[: len(features) // 2], axis=0).min() >= 0.5 and np.ptp(features[:LEADERS], axis=0).any()
    )


def _readings(evidence: Evidence, trials: Sequence[PastTrial], ranks: Array) -> Iterator[Array]:
    """Ranks can always be compared. Values are often smoother, at a point that all of the trials have reached."""
    yield ranks
    if all(trial.state == "completed" for trial in trials):
        values = [trial.value or 0 for trial in trials]
    elif level := min(len(trial.rungs) for trial in trials):
        values = [trial.rungs[level - 1] for trial in trials]
    else:
        return
    costs = (evidence.spec.metric.cost(1) * np.array(values)).clip(-1e100, 1e100)
    yield np.minimum(costs, np.quantile(costs, UNCAPPED_SHARE))


def _with_the_deadly(found: list[Importance], deadly: Collection[str]) -> list[Importance]:
    return [
        Importance(parameter=each.parameter, verdict="matters", share=None)
        if each.parameter in deadly and each.verdict != "matters"
        else each
        for each in found
    ]


def _effects(features: Array, readings: Iterator[Array], columns: dict[str, Array]) -> dict[str, _Effect]:
    """By the reading that the parameters explain best. The largest effect comes first."""
    kept = np.linspace(0, len(features) - 1, min(len(features), MOST_TRIALS)).round().astype(int)
    features = features[kept]
    fits = (_Fit.of(features, standardized(each[kept])) for each in readings)
    scores, logs, whole, explained = max(fits, key=lambda fit: fit.explained)
    model = Surrogate(features, logs)
    believed, shuffled = model.mean(scores, features), np.random.default_rng(0).permutation(features)
    moves = {
        name: float(np.square(model.mean(scores, np.where(own, shuffled, features)) - believed).mean())
        for name, own in columns.items()
    }
    effects = {}
    for place, name in enumerate(sorted(moves, key=moves.__getitem__, reverse=True)):
        hidden = np.where(columns[name], 0, features)
        # From two starts, since a poor fit without the parameter would pass for evidence of it.
        without = (fit_scales(hidden, scores, ITERATIONS, DOUBT, start)[1] for start in (None, logs))
        gain = whole - max(without) if place < MOST_TESTED else 0
        own = features[:, columns[name]]
        trend = Surrogate(hidden, logs).trend_statistics(scores, own - own.mean(axis=0)).max()
        chance = 2 * own.shape[1] * float(stdtr(len(scores) - 2, -trend))
        effects[name] = _Effect(moves[name] / (sum(moves.values()) or 1), gain, chance, explained)
    return effects


def _remarks(found: list[Importance], decisive: list[str], trials: Sequence[PastTrial]) -> Iterator[Remark]:
    mattering = [f"`{each.parameter}` ({_percent(each.share)})" for each in found if each.verdict == "matters"]
    idle, unclear = (
        [f"`{it.parameter}`" for it in found if it.verdict == kind] for kind in ("does_not_matter", "unclear")
    )
    if mattering:
        yield Remark(text=f"What matters, by its share of the differences between trials: {listed(mattering)}.")
    if decisive:
        yield Remark(text=f"Among the best trials, the order depends on {listed(f'`{name}`' for name in decisive)}.")
    if idle:
        yield Remark(text=f"{listed(idle)} made no difference that shows, within the ranges tried.")
    if unclear and len(found) == 1:
        values = [trial.value for trial in trials if trial.value is not None] or [0]
        yield Remark(
            text=f"Only {unclear[0]} differs between these {len(trials)} trials, whose values run from "
            f"{brief(min(values))} to {brief(max(values))}, but they show no trend in it beyond what chance can give."
        )
    elif unclear:
        yield Remark(text=f"{len(trials)} trials are too few, or too noisy, to tell about {listed(unclear)}.")


def _percent(share: float | None) -> str:
    if share is None:
        return "by killing trials"
    return "under 1%" if share < 0.005 else f"{share:.0%}"
