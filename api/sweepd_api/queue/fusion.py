"""Decides how large a fused group may be, and which trials may join it. The worker finds out whether they can."""

import math
from dataclasses import dataclass
from typing import Any

from sweepd.protocol.workers import Fusion, Joining
from sweepd.spec import SweepSpec
from sweepd.spec.model import LEARNING_SEARCHES, MAX_GROUP
from sweepd.spec.parameters import Axis, Choice
from sweepd_api.queue import workers
from sweepd_api.queue.transitions import open_attempt
from sweepd_api.store import AttemptRow, SweepRow, Transaction, TrialRow

SEED = "(seed)"  # among a trial's values, under a name that no hyperparameter can have

# A group's members are all chosen before any of them has a result, so a sampler that learns gets smaller groups.
# A group also tries only one batch size or width, so the first few trials try several, singly. These are guesses.
MIN_LEARNING_GROUP, MIN_ROUNDS, SINGLE_TRIALS = 8, 4, 6
_SCHEDULE_NAMES = ("schedule", "warmup", "optimizer", "lr", "weight_decay", "clip_norm")


@dataclass(frozen=True)
class Group:
    """The group that a claim asks to add to."""

    attempt: AttemptRow
    first: TrialRow
    spec: SweepSpec
    joining: Joining

    @classmethod
    def of(cls, tx: Transaction, joining: Joining) -> "Group":
        attempt = open_attempt(tx, joining.token)
        return cls(attempt, tx.trials.get(attempt.trial_id), tx.sweeps.get(attempt.sweep_id).spec, joining)

    @property
    def fixed(self) -> dict[str, Any]:
        return {name: self.first.params.get(name) for name in self.joining.same if name in self.spec.parameters}

    @property
    def takes_new_trials(self) -> bool:
        """A group that is looking for the cause of a failure draws no others into it."""
        return self.first.max_group in (None, MAX_GROUP) and self.attempt.resumed_from is None

    def fits(self, values: dict[str, Any]) -> bool:
        own = values_of(self.spec, self.first.params, self.first.repeat, self.first.seed)
        return all(values.get(name) == own.get(name) for name in self.joining.same)

    def admits(self, tx: Transaction, trial: TrialRow) -> bool:
        """Members must start from the same step. One that the group has turned away is not offered again."""
        if any(each.joined == self.attempt.id for each in tx.attempts.of(trial.id)):
            return False
        checkpoint = tx.outputs.newest_checkpoint(trial.id)
        is_free = not trial.runs_alone and (trial.max_group or MAX_GROUP) >= self.joining.size
        is_level = (checkpoint and checkpoint.step) == self.attempt.resumed_from
        return is_free and is_level and self.fits(values_of(self.spec, trial.params, trial.repeat, trial.seed))


def values_of(spec: SweepSpec, params: dict[str, Any], repeat: int | None, seed: int | None) -> dict[str, Any]:
    return (
        params | (spec.repeat.runs[repeat or 0][0] if spec.repeat else {}) | {SEED: spec.seed if seed is None else seed}
    )


def offer(tx: Transaction, sweep: SweepRow, trial: TrialRow, lease: float, *, is_joining: bool) -> Fusion | None:
    """Call it once the trial's attempt is open."""
    spec = sweep.spec
    if not spec.fuse or trial.runs_alone:
        return None
    most = MAX_GROUP if is_joining else _most(tx, sweep, trial, lease)
    values = values_of(spec, trial.params, trial.repeat, trial.seed)
    return Fusion(most=most, measures=spec.fuse == "auto", values=values, same=_likely_same(spec)) if most > 1 else None


def _most(tx: Transaction, sweep: SweepRow, trial: TrialRow, lease: float) -> int:
    """Leaves the sweep's other workers their share of the trials."""
    spec, counts = sweep.spec, tx.trials.counts(sweep.id)
    total, active = sum(counts.values()), sum(counts.get(state, 0) for state in ("queued", "running", "paused"))
    left = MAX_GROUP**2 if sweep.max_trials is None else max(sweep.max_trials - total, 0)
    left += (len(spec.repeat.runs) - 1) * total if spec.repeat else 0
    slots = max(tx.attempts.open_by_sweep(as_slots=True).get(sweep.id, 1), workers.count_serving(tx, sweep, lease))
    limits = [math.ceil((left + active) / slots), trial.max_group or MAX_GROUP, spec.concurrency or MAX_GROUP]
    learns = not isinstance(spec.search, str) or spec.search in LEARNING_SEARCHES
    if spec.fuse != "auto":
        limits.append(spec.fuse)
    elif learns and not (spec.grid_size and spec.grid_size == spec.max_trials):
        limits.append(max(MIN_LEARNING_GROUP, (sweep.max_trials or 2 * total) // MIN_ROUNDS))
        limits += [1] if total <= SINGLE_TRIALS and _likely_same(spec) else []
    return min(limits)


def _likely_same(spec: SweepSpec) -> list[str]:
    return [name for name, axis in spec.space.axes.items() if not _is_likely_free(name, axis)]


def _is_likely_free(name: str, axis: Axis) -> bool:
    """Sizes are whole numbers, and kinds of layer are text. Rates, decays and betas are neither."""
    values = axis.values if isinstance(axis, Choice) else [axis.quantile(0.5)]
    numbers = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return name in _SCHEDULE_NAMES or name.endswith("seed") or any(type(each) is float for each in numbers)
