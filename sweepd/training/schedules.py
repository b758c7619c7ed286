"""The learning rate over time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import optim

from sweepd.errors import InputError
from sweepd.training.arguments import one_of
from sweepd.training.plan import Plan, Window

_DECAYS: dict[str, Callable[[float], float] | None] = {
    "constant": None,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "plateau": None,
}
PLATEAU_PATIENCE = 3  # rounds
PLATEAU_FACTOR = 0.5
LEAST_GAIN = 1e-3  # relative


class Schedule:
    """Scales each parameter group's rate by the progress made, so its shape is the same for every batch size."""

    def __init__(self, optimizer: optim.Optimizer, name: str | None, warmup: float, plan: Plan) -> None:
        name = one_of("schedule", name or "constant", _DECAYS)
        self._decay = _DECAYS[name]
        if plan.updates is None and (self._decay or 0 < warmup < 1):
            raise InputError(
                f"`data` has no length, which {f'a {name} schedule' if self._decay else 'a share of warm-up'} needs; "
                "pass `max_steps`."
            )
        self._watches_plateaus = name == "plateau"
        self._warmup = warmup
        self._length = plan.length
        self._optimizer = optimizer
        self._peaks = [group.get("lr") for group in optimizer.param_groups]  # some optimizers choose their own
        self._warm_until = 0.0  # as a position
        self._is_warming = False
        self._reduction = 1.0
        self._best, self._rounds_since_best = math.inf, 0

    def apply(self, window: Window) -> float:
        """Set the rates for this update, and return the first group's."""
        factor = self._reduction * self._shape(window)
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=False):
            if peak is not None:
                group["lr"] = peak * factor
        return float(self._peaks[0] or 0) * factor

    def end_round(self, figures: Mapping[str, float]) -> None:
        if not self._watches_plateaus or self._is_warming:
            return
        loss = figures.get("val_loss", figures.get("epoch_loss", math.nan))
        self._rounds_since_best += 1
        if loss + LEAST_GAIN * abs(loss) < self._best:
            self._best, self._rounds_since_best = loss, 0
        elif self._rounds_since_best == PLATEAU_PATIENCE:
            self._reduction, self._rounds_since_best = self._reduction * PLATEAU_FACTOR, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "warm_until": self._warm_until,
            "reduction": self._reduction,
            "best": self._best,
            "rounds_since_best": self._rounds_since_best,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._warm_until = state["warm_until"]
        self._reduction = state["reduction"]
        self._best = state["best"]
        self._rounds_since_best = state["rounds_since_best"]

    def _shape(self, window: Window) -> float:
        """Never zero, so that no update is wasted: the decay reaches zero as the last one ends."""
        in_updates = self._warmup >= 1
        before, after = (window.update - 1, window.update) if in_updates else (window.start, window.end)
        warmup = self._warmup if in_updates else self._warmup * self._length
        self._is_warming = before < warmup
        if self._is_warming:
            self._warm_until = window.end if in_updates else warmup
            return min(after / warmup, 1.0)
        return self._decay((window.start - self._warm_until) / (self._length - self._warm_until)) if self._decay else 1
