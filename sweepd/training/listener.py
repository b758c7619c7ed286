"""All that a training knows of the sweep around it."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from sweepd.divergence import BASELINE, DivergenceDetector
from sweepd.findings import Diagnosis, Findings
from sweepd.resuming import Stateful

HOPELESS = 1_000  # times the first loss
RECOVERY_UPDATES = 50  # for anything less; alone, no other trial is waiting for the device


class Listener(Protocol):
    """Hears a training's figures, and may end it by raising."""

    rungs: Sequence[float]  # shares of the training at which it wants a validation
    metric: str | None  # the figure that must stay finite

    def begin(self, length: int, parts: Mapping[str, Stateful]) -> None:
        """It may restore `parts` from a checkpoint."""

    def beat(self) -> None:
        """A batch is about to be run."""

    def is_save_due(self, *, at_rung: bool) -> bool: ...

    def save(self, update: int) -> None: ...

    def hear(self, figures: Mapping[str, float], update: int, position: int) -> None: ...

    def learn(self, findings: Findings) -> None: ...

    def divergence(self) -> str | None:
        """The reason, if it has ended the training for diverging."""

    def explain(self, diagnosis: Diagnosis) -> None:
        """The evidence for that."""


class Diverged(Exception):
    pass


class Alone:
    """Outside a sweep there is no pruner, so divergence is caught here."""

    rungs: Sequence[float] = ()
    metric: str | None = None

    def begin(self, length: int, parts: Mapping[str, Stateful]) -> None:
        self._detector = DivergenceDetector("loss")
        self._last_sound = 0

    def beat(self) -> None:
        pass

    def is_save_due(self, *, at_rung: bool) -> bool:
        return False

    def save(self, update: int) -> None:
        pass

    def hear(self, figures: Mapping[str, float], update: int, position: int) -> None:
        detector = self._detector
        if BASELINE in figures:
            detector.rebase(figures[BASELINE])
        detector.add(figures.get("loss", math.nan))
        if not detector.blown_up:
            self._last_sound = update
        detector.diverged &= detector.growth > HOPELESS or update - self._last_sound > RECOVERY_UPDATES
        if detector.diverged:
            raise Diverged

    def learn(self, findings: Findings) -> None:
        pass

    def divergence(self) -> str | None:
        return self._detector.reason() if self._detector.diverged else None

    def explain(self, diagnosis: Diagnosis) -> None:
        raise diagnosis.as_error("diverged") from None
