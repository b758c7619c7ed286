"""`--slots auto`: finds how many trials one device should hold, by adding one for as long as its throughput rises."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sweepd.memory import MIB
from sweepd.protocol import Report

# These are guesses.
WINDOW_SECONDS = 4  # the least time over which speeds are measured
TRIALS_COUNTED = 4  # for each slot, where trials are too short to be timed while they run
MIN_GAIN = 0.3  # of what one more slot would add if the trials did not slow each other at all
FIRST_RETRY_SECONDS = 60  # and twice as long after each further failure
IDLE_SECONDS = 2  # a slot that is empty for longer has no work, and spoils the measurement
MEMORY_MARGIN = 1.5  # on the largest trial
MAX_MARKS = 1_000
MARK_SECONDS = 0.2


class Progress:
    """When a trial reached which position, and the most memory that it has reported, in bytes."""

    def __init__(self, sweep: str = "") -> None:
        self.sweep = sweep
        self.host_bytes = self.gpu_bytes = 0.0
        self.marks: deque[tuple[float, float]] = deque(maxlen=MAX_MARKS)

    def record(self, report: Report) -> None:
        now, (then, position) = time.monotonic(), self.marks[-1] if self.marks else (-math.inf, 0)
        if report.position > position and now - then >= MARK_SECONDS:
            self.marks.append((now, report.position))
        self.host_bytes = max(self.host_bytes, report.values.get("host_memory_mib", (0, 0))[1] * MIB)
        self.gpu_bytes = max(self.gpu_bytes, report.values.get("gpu_peak_mib", (0, 0))[1] * MIB)

    def speed_since(self, start: float) -> float | None:
        marks = [each for each in self.marks.copy() if each[0] >= start]
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]) if marks[1:] else None


class _Window(NamedTuple):
    slots: int
    speeds: dict[Progress, float]
    ends_per_second: float | None

    def throughput_over(self, before: "_Window") -> float | None:
        """Trials differ in speed, so each is compared with itself where that is possible."""
        if both := self.speeds.keys() & before.speeds.keys():
            speed = statistics.geometric_mean(self.speeds[each] / before.speeds[each] for each in both)
        elif self.ends_per_second and before.ends_per_second:
            return self.ends_per_second / before.ends_per_second
        elif self.speeds and before.speeds:
            speed = statistics.median(self.speeds.values()) / statistics.median(before.speeds.values())
        else:
            return None
        return speed * self.slots / before.slots


class SlotTuner:
    def __init__(self, most: int, has_memory: Callable[[Sequence[Progress]], bool]) -> None:
        """`has_memory` says whether there is room for one more trial like those that it is given."""
        self._most, self._has_memory = most, has_memory
        self._sweeps: set[str] = set()
        self._begin_again()

    def _begin_again(self) -> None:
        self.slots, self._ceiling = 1, self._most
        self._before: _Window | None = None  # with one slot fewer, while one more is being tried
        self._start: float | None = None
        self._seen: dict[Progress, None] = {}
        self._full_at = self._retry_at = -math.inf
        self._pause: float = FIRST_RETRY_SECONDS

    def update(self, running: Sequence[Progress], now: float) -> str | None:
        """Call it about once a second, and whenever a trial starts or ends. Says why, if `slots` has changed."""
        if not {each.sweep for each in running} <= self._sweeps:  # whose trials may be of another kind
            self._sweeps |= {each.sweep for each in running}
            self._begin_again()
        self._full_at = now if len(running) >= self.slots else self._full_at
        if len(running) > self.slots or now - self._full_at > IDLE_SECONDS:
            self._start, self._seen = None, {}
            return None
        self._seen |= dict.fromkeys(running)
        ended = len(self._seen) - len(running)
        if self._start is None:  # until all are training, or some have ended without a report
            if len(running) == self.slots and (ended or all(each.marks for each in running)):
                self._start, self._seen = now, dict.fromkeys(running)
            return None
        if now - self._start < WINDOW_SECONDS:
            return None
        speeds = {each: speed for each in self._seen if (speed := each.speed_since(self._start))}
        ends_per_second = ended / (now - self._start) if ended >= TRIALS_COUNTED * self.slots else None
        if not (ends_per_second or len(speeds) >= self.slots):
            return None
        seen, self._start, self._seen = [*self._seen], None, {}
        return self._decide(_Window(self.slots, speeds, ends_per_second), seen, now)

    def back_off(self, slots: int) -> str | None:
        """For a trial that has run out of memory as one of `slots`. That many are never tried again for its sweep."""
        self._ceiling, self._before, self._start = min(self._ceiling, max(slots - 1, 1)), None, None
        before, self.slots = self.slots, min(self.slots, self._ceiling)
        return "a trial ran out of memory" if self.slots < before else None

    def _decide(self, window: _Window, seen: Sequence[Progress], now: float) -> str | None:
        before, self._before = self._before, None
        gain = before and window.throughput_over(before)
        if before and (gain or 0) < 1 + MIN_GAIN / before.slots:
            self.slots, self._retry_at, self._pause = before.slots, now + self._pause, 2 * self._pause
            return f"one more gave {gain:.2f} times the throughput" if gain else "one more could not be measured"
        if self.slots < self._ceiling and now >= self._retry_at and self._has_memory(seen):
            self._before, self.slots = window, self.slots + 1
            return f"the last one gave {gain:.2f} times the throughput" if gain else "one more may fit"
        return None
