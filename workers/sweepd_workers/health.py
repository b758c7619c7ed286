"""Tells a broken machine from a broken trial, so that this worker takes no work that it could only spoil."""

import tempfile
import time
from pathlib import Path

from sweepd.protocol import Outcome
from sweepd.text import shortened
from sweepd_workers.launcher import Launcher

LEAST_ROOM = 2**20  # bytes
REST_SECONDS = 30  # after an error that no check can see


class Health:
    def __init__(self, home: Path, launcher: Launcher) -> None:
        self._folders = [home, Path(tempfile.gettempdir())]
        self._launcher = launcher
        self._problem: str | None = None
        self._rest_until = 0.0

    def problem(self) -> str | None:
        """Looks again only if there was one."""
        if self._problem and time.monotonic() >= self._rest_until:
            self._problem = self._check()
        return self._problem

    def check_after(self, outcome: Outcome) -> str | None:
        if outcome.state in ("failed", "crashed", "hung"):
            self._problem = self._check()
        return self._problem

    def note_error(self, error: OSError) -> str:
        self._problem = self._check()
        if not self._problem:
            self._problem = (
                f"The worker cannot run trials ({shortened(str(error), 500)}); check TMPDIR and SWEEPD_HOME."
            )
            self._rest_until = time.monotonic() + REST_SECONDS
        return self._problem

    def _check(self) -> str | None:
        for folder in self._folders:
            try:
                with tempfile.TemporaryFile(dir=folder) as file:
                    file.write(bytes(LEAST_ROOM))
            except OSError as error:
                return f"The worker cannot write to {folder} ({error.strerror}); free some room there."
        if self._launcher.gpu and (fault := self._launcher.probe()):
            return f"The worker cannot use {self._launcher.gpu} ({fault.rstrip('.')}); check `nvidia-smi`."
        return None
