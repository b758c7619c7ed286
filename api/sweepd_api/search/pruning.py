"""Decides whether a running trial goes on. Trials are compared at rungs: equal shares of a full training."""

from collections.abc import Iterable, Mapping, Sequence

import optuna
from optuna.pruners import BasePruner, MedianPruner, SuccessiveHalvingPruner
from optuna.trial import FrozenTrial, TrialState, create_trial

from sweepd.divergence import DivergenceDetector
from sweepd.protocol import Verdict
from sweepd.spec import Metric, SweepSpec
from sweepd_api.search.history import PastTrial

REDUCTION = 3
LEAST_RIVALS = 3

_RUNGS: dict[str, list[float]] = {
    "none": [],
    "auto": [1 / REDUCTION**2, 1 / REDUCTION],
    "asha": [1 / REDUCTION**2, 1 / REDUCTION],
    "median": [tenth / 10 for tenth in range(1, 10)],
}
# A trial that led and then died would set a bar that no trial able to finish might clear.
_RIVALS = {"running": TrialState.RUNNING, "completed": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


def rungs_of(spec: SweepSpec) -> list[float]:
    return _RUNGS[spec.pruner]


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


def judge(
    spec: SweepSpec,
    rungs: Sequence[float],
    losses: Mapping[str, Iterable[float]],
    others: Iterable[PastTrial],
) -> Verdict | None:
    """The verdict on a trial with these rung values and loss curves; None lets it go on."""
    if spec.pruner == "none":
        return None
    detectors = [_replay(name, curve) for name, curve in losses.items()]
    rivals = [trial for trial in others if trial.state in _RIVALS and trial.rungs]
    study = optuna.create_study(direction=spec.metric.goal, pruner=DivergencePruner(_by_rank(spec), detectors))
    study.add_trials(_frozen(trial.rungs, _RIVALS[trial.state], trial.value) for trial in rivals)
    study.add_trial(_frozen(rungs, TrialState.RUNNING, judged=True))
    if not study.pruner.prune(study, study.get_trials(deepcopy=False)[-1]):
        return None
    for detector in detectors:
        if detector.blown_up:  # the better explanation, even when it was its rank that stopped it
            return Verdict(state="diverged", reason=detector.reason())
    return Verdict(state="pruned", reason=_outranked(spec.metric, rungs_of(spec), rungs, rivals))


class DivergencePruner(BasePruner):
    """Stops a trial whose loss has diverged, which needs no rival; leaves the rest to another pruner."""

    def __init__(self, by_rank: BasePruner, detectors: Sequence[DivergenceDetector]) -> None:
        self._by_rank = by_rank
        self._detectors = detectors

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return any(detector.diverged for detector in self._detectors) or self._by_rank.prune(study, trial)


class PatientHalvingPruner(SuccessiveHalvingPruner):
    """Successive halving that stops no trial for losing to only one or two others."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        arrived = sum(trial.last_step in other.intermediate_values for other in study.get_trials(deepcopy=False))
        return arrived > LEAST_RIVALS and super().prune(study, trial)


def _by_rank(spec: SweepSpec) -> BasePruner:
    if spec.pruner == "median":
        return MedianPruner()
    halving = PatientHalvingPruner if spec.pruner == "auto" else SuccessiveHalvingPruner
    return halving(min_resource=1, reduction_factor=REDUCTION)


def _replay(name: str, curve: Iterable[float]) -> DivergenceDetector:
    detector = DivergenceDetector(name)
    for value in curve:
        detector.add(value)
    return detector


def _frozen(
    rungs: Sequence[float], state: TrialState, value: float | None = None, *, judged: bool = False
) -> FrozenTrial:
    """Rung k is Optuna's step 3**k. Halving reads rivals only from the attributes that it leaves at each
    rung it has judged, so those are put back."""
    passed = rungs[:-1] if judged else rungs
    return create_trial(
        state=state,
        value=value if state == TrialState.COMPLETE else None,
        intermediate_values={REDUCTION**rung: reached for rung, reached in enumerate(rungs)},
        system_attrs={f"completed_rung_{rung}": reached for rung, reached in enumerate(passed)},
    )


def _outranked(metric: Metric, shares: Sequence[float], own: Sequence[float], rivals: Sequence[PastTrial]) -> str:
    rung = len(own) - 1
    theirs = {trial.number: trial.rungs[rung] for trial in rivals if len(trial.rungs) > rung}
    ahead = sum(metric.cost(value) < metric.cost(own[rung]) for value in theirs.values())
    leader = min(theirs, key=lambda number: metric.cost(theirs[number]))
    return (
        f"At {shares[rung]:.0%} of training its `{metric.name}` of {own[rung]:.4g} ranked {ahead + 1} of "
        f"{len(theirs) + 1}; try settings nearer those of trial {leader}, which had {theirs[leader]:.4g}."
    )
