"""Which parameters mattered.

A search's trials are no fair sample, so a parameter can follow the score only because it followed another. One
matters if a model of the trials' ranks gets much less likely when that parameter alone is hidden from it.
"""

from collections.abc import Iterator

import numpy as np

from sweepd.protocol.report import Importance, Remark
from sweepd.text import counted, listed
from sweepd_api.report.evidence import Evidence
from sweepd_api.search.coordinates import Cube
from sweepd_api.search.history import Array, ranked
from sweepd_api.search.surrogate import Surrogate, fit_scales, standardized

LEAST_TRIALS = 10
LEAST_TO_RULE_OUT = 20
MOST_TRIALS = 160
MOST_TESTED = 16  # parameters; those that the model leans on most
MOST_FEATURES = 256
STRONG_EVIDENCE = 6  # the logarithm of a Bayes factor
WEAK_EVIDENCE = 2
LEAST_FIT = 0.5  # of the variance, before a parameter's absence from it means anything
SMALL_SHARE = 0.03
ITERATIONS = 40
DOUBT = 1.5


def weigh(evidence: Evidence) -> tuple[list[Importance], list[Remark]]:
    axes, cube = list(evidence.spec.space.axes), Cube(evidence.spec.space)
    trials, scores = ranked(evidence.spec.metric, evidence.trials)
    if not axes:
        return [], []
    if len(trials) < LEAST_TRIALS or len(cube.owners) > MOST_FEATURES:
        few = f"{counted(len(trials), 'trial')} with a result {'is' if len(trials) == 1 else 'are'} too few to tell"
        unclear = [Importance(parameter=name, verdict="unclear", share=None) for name in axes]
        return unclear, [Remark(text=f"{few}; it takes {max(LEAST_TRIALS, len(cube.owners))} or more.")]
    kept = np.linspace(0, len(trials) - 1, min(len(trials), MOST_TRIALS)).round().astype(int)
    owners = np.array([name for name in cube.owners if name in axes])
    features = cube.features(cube.positions([trials[index].params for index in kept]))[:, : len(owners)]
    found = list(_test(features, standardized(scores[kept]), {name: owners == name for name in axes}))
    return found, list(_remarks(found, len(trials)))


def _test(features: Array, scores: Array, columns: dict[str, Array]) -> Iterator[Importance]:
    logs, whole = fit_scales(features, scores, ITERATIONS, DOUBT)
    model = Surrogate(features, logs)
    fit = 1 - float(np.square(model.left_out_errors(scores)).mean())
    believed, shuffled = model.mean(scores, features), np.random.default_rng(0).permutation(features)
    effects = {
        name: float(np.square(model.mean(scores, np.where(own, shuffled, features)) - believed).mean())
        for name, own in columns.items()
    }
    for place, name in enumerate(sorted(effects, key=effects.__getitem__, reverse=True)):
        share, own = effects[name] / (sum(effects.values()) or 1), columns[name]
        gain = (
            whole - fit_scales(np.where(own, 0, features), scores, ITERATIONS, DOUBT)[1]
            if place < MOST_TESTED
            else None
        )
        has_varied = len(scores) >= LEAST_TO_RULE_OUT and np.ptp(np.where(own, features, 0), axis=0).max() >= 0.5
        if gain is not None and gain >= STRONG_EVIDENCE and fit > 0:
            yield Importance(parameter=name, verdict="matters", share=share)
        elif has_varied and fit >= LEAST_FIT and (gain or 0) < WEAK_EVIDENCE and share < SMALL_SHARE:
            yield Importance(parameter=name, verdict="does_not_matter", share=share)
        else:
            yield Importance(parameter=name, verdict="unclear", share=None)


def _remarks(found: list[Importance], trials: int) -> Iterator[Remark]:
    mattering = [f"`{each.parameter}` ({_percent(each.share or 0)})" for each in found if each.verdict == "matters"]
    idle, unclear = (
        [f"`{it.parameter}`" for it in found if it.verdict == kind] for kind in ("does_not_matter", "unclear")
    )
    if mattering:
        yield Remark(text=f"The trials' ranks depend on {listed(mattering)}.")
    if idle:
        yield Remark(text=f"{listed(idle)} made no difference that shows, within the ranges tried.")
    if unclear:
        yield Remark(text=f"{trials} trials are too few, or too noisy, to tell about {listed(unclear)}.")


def _percent(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"
