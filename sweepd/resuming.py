"""What `fit` and `steps` need in order to be saved and carried on."""

from collections.abc import Mapping
from typing import Any, Protocol


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Saver(Protocol):
    """Keeps a training's checkpoints. The worker supplies it."""

    def begin(self, parts: Mapping[str, Stateful] | None) -> int:
        """Restore `parts` if the trial is resuming, and return the steps done. None says it cannot be saved."""

    def is_due(self, *, at_rung: bool) -> bool: ...

    def save(self, step: int) -> None:
        """Raises `TrialStopped` afterwards if the worker is stopping."""

    def turn_off(self, why: str) -> None: ...
