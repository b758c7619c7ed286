"""Keeps apart the series of values that may each be the metric, and chooses the one that is."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from sweepd.scripts.printed.lines import Line, Number
from sweepd.scripts.printed.names import Fit
from sweepd.scripts.printed.progress import Count, Place
from sweepd.spec import Metric

MOST_HELD = 10_000  # values of one series that wait until it is known to be the metric
MOST_SHAPES = 100
NAN_BATCHES = 3  # in a row, as in the NaN rule for `loss`


class Basis(IntEnum):
    """What a value is taken over. The least is the best evidence."""

    EVALUATION = 0
    BATCH = 1
    BEST = 2  # the best so far


@dataclass(frozen=True)
class Value:
    number: Number
    line: Line
    serial: int  # of the line
    moment: int
    place: Place
    shape: str  # the words of its line, by which others of that form are known
    count: Count | None = None  # of batches or steps
    is_bar: bool = False
    has_epoch: bool = False  # on its own line
    is_change: bool = False
    is_mean: bool = False
    is_wordy: bool = False  # its line has no counter, and words that were not understood
    is_untrained: bool = False
    is_closing: bool = False  # worded as a summary, with no counter
    training: Number | None = None  # beside a value that is called by its split alone

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.number.value)


class Key(NamedTuple):
    fit: Fit
    basis: Basis

    @property
    def rank(self) -> tuple[object, ...]:
        fit = self.fit
        return self.basis == Basis.BEST, fit.is_bare, fit.is_distant, self.basis, len(fit.extras), fit.preference, fit


class Series:
    """Values under one name and on one basis."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self.count = 0
        self.lowest, self.highest = math.inf, -math.inf
        self.first: Value | None = None
        self.last: Value | None = None
        self.best: Value | None = None
        self.untrained: Value | None = None
        self.non_finite: Value | None = None  # the first
        self.recent: deque[Number] = deque(maxlen=3)
        self.unsent: deque[Value] = deque(maxlen=MOST_HELD)
        self.closing: list[Value] = []  # summaries that nothing has come after
        self.of_folds: dict[int, Number] = {}  # the last value of each
        self.shapes: Counter[str] = Counter()
        self.clash: Value | None = None  # the latest second value for one place in the training
        self.clashes = 0
        self.batches: deque[Value] = deque(maxlen=MOST_HELD)  # of the pass that is under way
        self.best_batch: Value | None = None
        self.has_samples = False  # whether any value is one batch's, for all that the text shows
        self._tellings: set[str] = set()  # the shapes that have told the last value

    @property
    def outcome(self) -> Value | None:
        chosen = self.best if self._metric.summary == "best" else self.last
        return self.non_finite or chosen or self.untrained

    def is_better(self, value: Value, than: Value | None) -> bool:
        cost = self._metric.cost
        return value.is_finite and (than is None or cost(value.number.value) < cost(than.number.value))

    def has_mean(self, number: Number) -> bool:
        """Whether it is the mean of the folds' values."""
        folds = self.of_folds.values()
        mean, rounding = sum(it.value / len(folds) for it in folds), max((it.rounding for it in folds), default=0)
        return len(folds) > 1 and abs(mean - number.value) <= rounding + number.rounding

    def add(self, value: Value) -> None:
        if self._is_retold(value):
            return
        self.unsent.append(value)
        self.recent.append(value.number)
        self.non_finite = self.non_finite or (None if value.is_finite else value)
        if value.is_untrained:
            self.untrained = value
            return
        if self.last and _spot(value) is not None and _spot(value) == _spot(self.last):
            self.clashes += self.clash is None or _spot(self.clash) != _spot(value)
            self.clash = value
        self.count, self.first, self.last, self._tellings = self.count + 1, self.first or value, value, {value.shape}
        self.best = value if self.is_better(value, self.best) else self.best
        self.of_folds[value.place.run % MOST_HELD] = value.number
        self.lowest, self.highest = min(self.lowest, value.number.value), max(self.highest, value.number.value)
        if len(self.shapes) < MOST_SHAPES or value.shape in self.shapes:
            self.shapes[value.shape] += 1

    def _is_retold(self, value: Value) -> bool:
        """`improved to 0.41230` beside `val_loss: 0.4123`, or one line from two loggers."""
        last = self.last
        if last is None or not value.number.agrees_with(last.number):
            return False
        if value.shape in self._tellings and (_spot(value) is None or _spot(value) != _spot(last)):
            return False
        is_moved = value.place.epoch != last.place.epoch and None not in (value.place.epoch, last.place.epoch)
        if is_moved and not (value.is_bar or last.is_bar or last.is_change):
            return False
        if len(self._tellings) < MOST_SHAPES:
            self._tellings.add(value.shape)
        if (last.is_change or last.is_bar) and not (value.is_change or value.is_bar):  # a plain line's is kept
            self.last, self.best = value, value if self.best is last else self.best
        return True

    def add_batch(self, value: Value) -> None:
        """Only the last of each pass counts, since it alone may be the mean of the pass."""
        if self.batches:
            before = self.batches[-1]
            is_back = value.count is not None and before.count is not None and value.count.value < before.count.value
            is_again = value.count == before.count and not value.is_bar
            if is_back or is_again or value.place[:2] != before.place[:2]:
                self.end_pass()
        self.batches.append(value)
        self.best_batch = value if self.is_better(value, self.best_batch) else self.best_batch

    def end_pass(self) -> None:
        if self.batches:
            last = self.batches[-1]
            is_partial = last.count is not None and last.count.total is not None and not last.count.is_complete
            self.has_samples |= not last.is_mean and (len(self.batches) > 1 or (is_partial and not last.is_bar))
            self.batches.clear()
            self._tellings.clear()
            self.recent.clear()
            self.last = None
            self.add(last)

    def has_nan_batches(self) -> bool:
        latest = [self.batches[-index] for index in range(1, min(len(self.batches), NAN_BATCHES) + 1)]
        return len(latest) == NAN_BATCHES and not any(value.is_finite for value in latest)

    def take_unsent(self) -> list[Value]:
        taken, self.unsent = list(self.unsent), deque(maxlen=MOST_HELD)
        return taken


def _spot(value: Value) -> tuple[object, ...] | None:
    """Equal for values that the text puts at one point of the training."""
    place, count = value.place, value.count and value.count.value
    return None if place.epoch is None and count is None else (place.run, place.epoch, place.in_steps, count)
