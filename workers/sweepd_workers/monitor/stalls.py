"""Notices a trial that has stopped making progress, and finds where it hangs."""

import time
from pathlib import Path

from sweepd.findings import Diagnosis
from sweepd.text import duration
from sweepd_workers.outcomes import RANK_HEADING, parse_frames

# These times are guesses.
AUTO_STALL_SECONDS = 30 * 60  # the least default `stall_timeout`
AUTO_STALL_FACTOR = 5  # the default grows to this many times the trial's longest gap so far
FROZEN_SECONDS = 2  # a longer gap between two checks means that the worker itself was suspended

_RUNTIME = Path(__file__).parents[1] / "runtime"


class StallDetector:
    """Time in which the worker was suspended does not count."""

    def __init__(self, timeout: float | str | None) -> None:
        self._timeout = timeout
        self._longest_gap = self.frozen_seconds = 0.0
        self._last_progress = self._last_check = time.monotonic()

    def record_progress(self) -> None:
        now = time.monotonic()
        self._longest_gap = max(self._longest_gap, now - self._last_progress)
        self._last_progress = now

    def has_stalled(self) -> bool:
        now = time.monotonic()
        if now - self._last_check > FROZEN_SECONDS:  # the worker was suspended, and perhaps the trial with it
            self._last_progress += now - self._last_check
            self.frozen_seconds += now - self._last_check
        self._last_check = now
        return self._timeout is not None and now - self._last_progress > self._limit

    def awake_since(self, start: float) -> float:
        """Returns the seconds from `start` to the last check, less those in which the worker was suspended."""
        return self._last_check - start - self.frozen_seconds

    def diagnose(self, dump: str, working_folder: Path) -> Diagnosis:
        """Finds where the trial hangs. `dump` is faulthandler's: innermost call first, and the main thread last.

        With several ranks, the one to blame is a rank that is not merely waiting for the others.
        """
        stacks = [rank.rpartition("hread 0x")[2] for rank in dump.split(RANK_HEADING)]
        culprit = max(reversed(stacks), key=lambda it: bool(parse_frames(it)) and "torch/distributed/distr" not in it)
        frames = [it for it in parse_frames(culprit) if Path(it.path).parent != _RUNTIME and "<frozen" not in it.path]
        own = [frame for frame in frames if Path(frame.path).is_relative_to(working_folder)]
        stack = [f"{it.path.removeprefix(f'{working_folder}/')}:{it.line} in {it.function}" for it in frames]
        place = f", at {stack[frames.index((own or frames)[0])]}" if frames else ""
        return Diagnosis(
            "stall",
            f"It made no progress for {duration(self._limit)}{place}",
            "look for a deadlock in the stack in its log, or raise `stall_timeout`, or call `trial.heartbeat()`",
            {"seconds": self._limit, "stack": stack},
        )

    @property
    def _limit(self) -> float:
        default = max(AUTO_STALL_SECONDS, AUTO_STALL_FACTOR * self._longest_gap)
        return self._timeout if isinstance(self._timeout, float) else default
