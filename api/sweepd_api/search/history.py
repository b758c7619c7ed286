"""What the search knows of a trial."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class PastTrial(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def state(self) -> str: ...

    @property
    def params(self) -> Mapping[str, Any]: ...

    @property
    def value(self) -> float | None: ...

    @property
    def rungs(self) -> Sequence[float]:
        """Its value at each rung that it has reached."""
