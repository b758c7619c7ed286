"""Counts a training's progress, decides when figures are due, and passes them on."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from sweepd.divergence import DivergenceDetector
from sweepd.errors import TrainingError
from sweepd.training.losses import WeightedMean
from sweepd.training.update import Update

MAX_SKIPS_RUNNING = 20
ENTRIES_PER_TRAINING = 100
MAX_UPDATES_PER_ENTRY = 50

History = dict[str, list[tuple[int, float]]]


class Listener(Protocol):
    """Hears a training's figures, and may end it by raising."""

    rungs: Sequence[float]  # shares of the training at which it wants a validation
    metric: str | None

    def begin(self, total_samples: int) -> None: ...

    def hear(self, figures: Mapping[str, float], update: int, samples: int) -> None: ...


class _Alone:
    """Outside a sweep there is no pruner, so divergence is caught here."""

    rungs: Sequence[float] = ()
    metric: str | None = None

    def begin(self, total_samples: int) -> None:
        self._detector = DivergenceDetector("loss")

    def hear(self, figures: Mapping[str, float], update: int, samples: int) -> None:
        self._detector.add(figures.get("loss", math.nan))
        if self._detector.diverged:
            raise TrainingError(self._detector.reason(), "diverged", {"updates": update, "loss": figures["loss"]})


class Journal:
    def __init__(
        self,
        epoch_size: int,
        updates_per_epoch: int,
        epochs: int,
        validate_every: int | None,
        listener: Listener | None,
    ) -> None:
        self.total_samples = epoch_size * epochs
        self.total_updates = updates_per_epoch * epochs
        self.samples = 0
        self.updates = 0
        self.history: History = {}
        self._validate_every = validate_every or updates_per_epoch
        self._entry_every = min(max(self.total_updates // ENTRIES_PER_TRAINING, 1), MAX_UPDATES_PER_ENTRY)
        self._listener = listener or _Alone()
        self._rung_reached = False
        self._applied = self._skipped = self._skips_running = 0
        self._loss, self._grad_norm = WeightedMean(), WeightedMean()
        self._rate = 0.0
        self._listener.begin(self.total_samples)

    def count(self, update: Update, samples: int, rate: float) -> None:
        before = self.samples / self.total_samples
        self.samples += samples
        self.updates += 1
        self._rate = rate
        self._rung_reached = any(before < rung <= self.samples / self.total_samples for rung in self._listener.rungs)
        if update.applied:
            self._applied += 1
            self._skips_running = 0
            self._loss.add(update.loss, update.weight)
            self._grad_norm.add(update.grad_norm, 1)
        elif update.weight:
            self._skipped += 1
            self._skips_running += 1
        if self._skips_running >= MAX_SKIPS_RUNNING or (self._at_end and self._skipped and not self._applied):
            raise self._non_finite(update)

    def validation_due(self) -> bool:
        return self._rung_reached or self._at_end or self.updates % self._validate_every == 0

    def entry_due(self) -> bool:
        # The first loss stands alone: it is what a blow-up is measured against.
        return self.updates == 1 or self.updates % self._entry_every == 0

    def write(self, validation: Mapping[str, float]) -> None:
        """Record the means since the last entry, and a validation's figures if there was one."""
        figures = {"lr": self._rate}
        if self._loss.weight:
            figures |= {"loss": self._loss.value, "grad_norm": self._grad_norm.value}
        if self._skipped:
            figures["skipped_updates"] = self._skipped
        figures |= {self._validation_name(name): value for name, value in validation.items()}
        self._loss, self._grad_norm = WeightedMean(), WeightedMean()
        for name, value in figures.items():
            self.history.setdefault(name, []).append((self.updates, value))
        self._listener.hear(figures, self.updates, self.samples)

    @property
    def _at_end(self) -> bool:
        return self.updates == self.total_updates

    def _validation_name(self, name: str) -> str:
        is_sweeps_metric = name == self._listener.metric and name != "loss"
        return name if is_sweeps_metric or name.startswith("val_") else f"val_{name}"

    def _non_finite(self, update: Update) -> TrainingError:
        what = "gradient" if math.isfinite(update.loss) else "loss"
        if self._applied:
            reason = (
                f"The {what} was NaN or infinite for {self._skips_running} updates running, up to update "
                f"{self.updates}; try a lower learning rate, a warm-up or gradient clipping."
            )
        else:
            reason = f"The {what} was NaN or infinite from the first update; check the data and the loss function."
        return TrainingError(reason, "nan", {"updates": self.updates, "skipped": self._skipped, "non_finite": what})
