"""What the callbacks share. In a function's trial they can pause; in a `command` they report; elsewhere they idle."""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweepd import current
from sweepd.hook.frameworks import Sink
from sweepd.resuming import pack_folder, unpack_folder
from sweepd.trial.kept import Kept


class Bridge(Sink):
    def __init__(self) -> None:
        super().__init__(current.tell_runner)
        self.metric = current.metric()
        self._trial = current.trial
        self._files = _Files()
        self._last_look = 0.0  # the progress at which saving was last considered
        self._has_begun = False

    @property
    def rungs(self) -> list[float]:
        return self._trial._reporter.rules.rungs if self._trial else json.loads(os.environ.get("SWEEPD_RUNGS", "[]"))

    def begin(self, *, can_pause: bool) -> Path | None:
        """The framework's checkpoint, if the trial is resuming."""
        trial, is_first, self._has_begun = self._trial, not self._has_begun, True
        if trial and is_first:
            self.keeper = trial._keeper
            parts = {"framework": self._files, "generators": Kept([]), "reporter": trial._reporter}
            if trial._saver.begin(parts if can_pause else None):  # type: ignore[arg-type]
                return self._files.folder
        return None

    def start(self, length: float) -> None:
        if not self._trial:
            super().start(length)
            return
        self.length, reporter = int(length) if 0 < length < math.inf else None, self._trial._reporter
        if self.length and reporter.length is None:
            reporter.declare_length(self.length)
        self._last_look = reporter.position / (self.length or math.inf)
        reporter.trainings += 1
        reporter.link.announce_start()

    def report(self, values: dict[str, float], position: int, step: int) -> None:
        if not self._trial:
            super().report(values, position, step)
            return
        if self.length:
            self._trial._reporter.position = min(position, self.length)
        self._trial._reporter.report(current.as_figures(values, {}, ""), step)

    def note(self, kind: str, message: str) -> None:
        (self._trial._reporter.note if self._trial else super().note)(kind, message)

    def obey_stop(self) -> None:
        if self._trial:
            self._trial.heartbeat()

    def is_save_due(self, position: int) -> bool:
        if not (self._trial and self.length) or position >= self.length:
            return False
        before, self._last_look = self._last_look, position / self.length
        self._trial._reporter.position = position
        return self._trial._saver.is_due(at_rung=any(before < rung <= self._last_look for rung in self.rungs))

    def save(self, step: int, folder: Path) -> None:
        """Takes over the checkpoint in `folder`. Raises `TrialStopped` if the trial is to pause."""
        assert self._trial
        self._files.source = folder
        self._trial._saver.save(step)


class _Files:
    """A framework's checkpoint, as a part of ours."""

    source: Path
    folder: Path | None = None

    def state_dict(self) -> dict[str, Any]:
        return pack_folder(self.source)

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        self.folder = scratch_folder()
        unpack_folder(state, self.folder)


def scratch_folder() -> Path:
    """One that goes when the attempt ends, however it does."""
    return Path(tempfile.mkdtemp(dir=os.environ.get("SWEEPD_SCRATCH")))
