"""Decides whether a running trial goes on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import optuna
from optuna.pruners import BasePruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.trial import FrozenTrial, TrialState, create_trial

from sweepd.divergence import DivergenceDetector
from sweepd.protocol import Verdict
from sweepd.spec import Bands
from sweepd.text import counted
from sweepd_api.search.history import PastTrial, Situation
from sweepd_api.search.plan import Plan
from sweepd_api.search.rungs import REDUCTION

# The rung at which each of 17 trials in turn is first judged: Hyperband's 9, 5 and 3 for two rungs, interleaved.
_BRACKETS = (0, 1, 0, 2, 0, 1, 0, 0, 1, 0, 2, 0, 1, 0, 0, 1, 2)


def judge(
    situation: Situation,
    trial: PastTrial,
    losses: Mapping[str, Iterable[float]],
    *,
    can_pause: bool = False,
    by_rank: bool = True,
) -> Verdict | None:
    """The verdict on a trial with these loss curves; None lets it go on. `situation` has the other trials."""
    spec = situation.spec
    if spec.pruner == "none":
        return None
    trial = replace(trial, state="paused")
    plan = Plan(replace(situation, history=situation.history.updated({len(situation.history): trial})))
    study = optuna.create_study(direction=spec.metric.goal)
    pruner: BasePruner = NopPruner()
    if by_rank and trial.rungs and isinstance(spec.pruner, Bands):
        pruner = BandPruner(situation, spec.pruner, trial)
    elif by_rank and trial.rungs and spec.pruner == "auto":
        pruner = PausingPruner(plan, trial, can_pause)
    elif by_rank and trial.rungs and not plan.is_last_hope(trial):
        pruner = MedianPruner() if spec.pruner == "median" else SuccessiveHalvingPruner(1, REDUCTION)
    study.add_trials(_as_told(situation, trial))

    detectors = [_replay(name, curve) for name, curve in losses.items()]
    if not DivergencePruner(pruner, detectors).prune(study, study.get_trials(deepcopy=False)[-1]):
        return None
    for detector in detectors:
        if detector.blown_up:  # the better explanation, even when it was its rank that stopped it
            return Verdict(state="diverged", reason=detector.reason())
    if isinstance(pruner, PausingPruner) and pruner.fate == "pause":
        return Verdict(state="paused", reason="It waits to see how other trials do.")
    return Verdict(state="pruned", reason=pruner.reason if isinstance(pruner, BandPruner) else plan.why_stopped(trial))


class DivergencePruner(BasePruner):
    """Stops a trial whose loss has diverged, which needs no rival; leaves the rest to another pruner."""

    def __init__(self, by_rank: BasePruner, detectors: Sequence[DivergenceDetector]) -> None:
        self._by_rank = by_rank
        self._detectors = detectors

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return any(detector.diverged for detector in self._detectors) or self._by_rank.prune(study, trial)


class PausingPruner(BasePruner):
    """Halts a trial that the plan has no use for just now. A study knows no pauses or budgets, so it asks the plan."""

    def __init__(self, plan: Plan, trial: PastTrial, can_pause: bool) -> None:
        self.fate = plan.fate(trial, can_pause=can_pause)

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return self.fate != "go_on"


class BandPruner(BasePruner):
    """W&B's rule. Unlike ours it counts reports, and counts the dead as rivals."""

    def __init__(self, situation: Situation, rule: Bands, trial: PastTrial) -> None:
        metric, level = situation.spec.metric, len(trial.rungs) - 1
        values = sorted((it.rungs[level] for it in (*situation.history, trial) if it.rungs[level:]), key=metric.cost)
        bar = values[int(len(values) / rule.eta)]
        own = trial.rungs[level] if rule.strict or trial.best is None else trial.best
        self._is_behind = metric.cost(own) > metric.cost(bar)
        self.reason = (
            f"After {counted(rule.bands[level], 'report')} its `{metric.name}` of {own:.4g} was behind the {bar:.4g} "
            f"that the best 1 in {rule.eta:g} of {len(values)} trials had; `sweepd best` shows the sweep's leader."
        )

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return self._is_behind


def _replay(name: str, curve: Iterable[float]) -> DivergenceDetector:
    detector = DivergenceDetector(name)
    for value in curve:
        detector.add(value)
    return detector


def _as_told(situation: Situation, trial: PastTrial) -> list[FrozenTrial]:
    """The rivals that Optuna's own pruners compare it with, and last the trial itself."""
    is_optunas = situation.spec.pruner in ("median", "asha", "hyperband")
    rivals = [other for other in situation.history if other.is_alive] if is_optunas else []
    first = 0
    if situation.spec.pruner == "hyperband":
        first = _BRACKETS[trial.number % len(_BRACKETS)]
        rivals = [other for other in rivals if _BRACKETS[other.number % len(_BRACKETS)] == first]
    told = [_frozen(other, other.rungs[first:], other.rungs[first:]) for other in rivals if other.rungs[first:]]
    return [*told, _frozen(trial, trial.rungs[first:], trial.rungs[first:-1])]


def _frozen(trial: PastTrial, reached: Sequence[float], passed: Sequence[float]) -> FrozenTrial:
    """Rung k is Optuna's step 3**k. Halving reads rivals only from the attributes that it leaves at each
    rung it has judged, so those are put back."""
    is_complete = trial.state == "completed"
    return create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.RUNNING,
        value=trial.value if is_complete else None,
        intermediate_values={REDUCTION**rung: value for rung, value in enumerate(reached)},
        system_attrs={f"completed_rung_{rung}": value for rung, value in enumerate(passed)},
    )
