"""Follows a script's output, and gives its readings, its score and its doubts."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from sweepd.hook.names import gist
from sweepd.scripts.printed.candidates import Candidates, Score
from sweepd.scripts.printed.doubts import Doubt
from sweepd.scripts.printed.fields import Field
from sweepd.scripts.printed.lines import Line, LineSplitter, Number, captured
from sweepd.scripts.printed.names import HELD_OUT, RESTORED, Label, Wanted, terms, vocabulary
from sweepd.scripts.printed.progress import Count, Counters, Extent, Place, Progress
from sweepd.scripts.printed.scanner import Scan, Scanner
from sweepd.scripts.printed.series import Value
from sweepd.spec import Metric

MOST_NAMES = 50  # beside the metric and `loss`
MOST_DOUBTS = 3

_NO_NUMBER = Number(math.nan, "", 0, 0)
_COUNTERS = vocabulary("epoch step")
_SETTINGS = vocabulary("""
    epochs seed workers layers dropout momentum decay hidden dim size patience warmup params parameters gpus classes
    target threshold weight every interval freq smoothing
""")


class Reading(NamedTuple):
    """The metrics that one line gives."""

    metrics: dict[str, float]  # the sweep's metric is under the sweep's own name
    step: int | None  # the printed global step
    epoch: float | None
    position: float | None  # training done so far, in epochs or else in steps
    length: float | None  # the printed total, in the same unit
    moment: int  # as passed with the text of the line


class PrintedMetrics:
    def __init__(self, metric: Metric) -> None:
        self._metric, self._wanted = metric, Wanted(metric.name)
        self._pattern = re.compile(metric.pattern) if metric.pattern else None
        self._splitter, self._scanner, self._progress = LineSplitter(), Scanner(self._wanted), Progress()
        self._candidates = Candidates(metric, self._wanted, self._progress)
        self._serial = self._moment = 0
        self._names: set[str] = set()
        self._in_bars: dict[str, tuple[str, float, object]] = {}  # as each was last taken: its text, turn and place
        self._has_begun = False
        self._is_in_epochs: bool | None = None
        self._position = 0.0

    def read(self, text: str, moment: int = 0) -> Iterator[Reading]:
        """The readings of each line that `text` completes. `moment` is handed back with them."""
        self._moment = moment
        for line in self._splitter.split(text):
            yield from self._read_line(line)

    def finish(self) -> Iterator[Reading]:
        """What is left once the script has ended."""
        yield from self.read("\n", self._moment)
        for value in self._candidates.finish():
            yield self._reading_of(value, {})

    def score(self) -> Score | None:
        return self._candidates.score()

    def doubts(self) -> list[Doubt]:
        """Those that touch the score come first."""
        unique: dict[str, Doubt] = {}
        for doubt in sorted(self._candidates.doubts(), key=lambda it: not it.touches_score):
            unique.setdefault(doubt.why, doubt)
        return list(unique.values())[:MOST_DOUBTS]

    def _read_line(self, line: Line) -> Iterator[Reading]:
        self._serial += 1
        name, scan = self._metric.name, self._scanner.scan(line)
        counters, fields = scan.counters, [] if scan.is_settings else scan.fields
        given, is_preamble = self._given(line, counters), not self._has_begun
        measures = [it.label for it in fields if it.label.meaning.is_measure or self._wanted.fit(it.label)]
        self._has_begun |= bool(measures or given)
        is_past = self._advance(scan, measures, is_given=bool(given))
        place = self._progress.place(counters)
        if counters.is_bar or line.is_redrawn:
            fields = [it for it in fields if self._is_news(it.label.name, it.number, counters, place)]
            given = {key: it for key, it in given.items() if not it or self._is_news(f" {key}", it, counters, place)}

        blank = Value(_NO_NUMBER, line, self._serial, self._moment, place, "", counters.inner, counters.is_bar)
        if self._pattern or name in _COUNTERS:
            self._candidates.hear_pattern(blank, scan, given)
            taken = []
        else:
            taken = self._candidates.hear(blank, scan, fields, is_past=is_past, is_preamble=is_preamble)
        values = list(self._candidates.take())
        own = values.pop() if values and values[-1].serial == self._serial else None
        others = self._others([it for it in fields if not (own and it in taken)], counters)
        others |= {key: it.value for key, it in given.items() if it and key != name}

        yield from (self._reading_of(value, {}) for value in values)
        if own:
            yield self._reading_of(own, others)
        elif others:
            yield self._reading(others, place, self._moment)

    def _given(self, line: Line, counters: Counters) -> dict[str, Number | None]:
        """What the user's pattern takes from the line. Its `epoch` and `step` go into `counters`."""
        name = self._metric.name
        if not self._pattern:
            count = getattr(counters, name) if name in _COUNTERS else None
            return {name: Number(count.value, str(count.value), count.start, count.start)} if count else {}
        given = captured(self._pattern, name, line.raw)
        for kind in _COUNTERS - {name}:
            if (number := given.pop(kind, None)) and 0 <= number.value < 1e15:
                setattr(counters, kind, Count(number.value, is_amount="." in number.text))
        return given

    def _advance(self, scan: Scan, measures: list[Label], *, is_given: bool) -> bool:
        """Returns whether the line looks back at an earlier epoch."""
        counters = scan.counters
        self._progress.align(counters)
        is_past = self._progress.is_past(counters, scan.text)
        said = (label.meaning.qualifiers for label in measures)
        is_current = any("new" in it or it.isdisjoint({"best", *RESTORED}) for it in said)
        if is_given or not (scan.is_settings or is_past):
            has_metric = is_given or any(map(self._wanted.fit, measures))
            self._progress.advance(counters, scan.text, has_measure=is_given or is_current, has_metric=has_metric)
        return is_past

    def _is_news(self, name: str, number: Number, counters: Counters, place: Place) -> bool:
        """A bar repeats its values whenever it is drawn, and shows a batch's loss until the next has ended."""
        turn = counters.inner.value if counters.inner else self._serial
        text, last_turn, last_place = self._in_bars.get(name, ("", 0, None))
        is_next_batch = name == "loss" and abs(turn - last_turn) > 1
        can_be_stale = counters.is_bar and not counters.is_keras  # Lightning's shows the last epoch's values
        if number.text == text and not is_next_batch and (can_be_stale or place[:3] == last_place):
            return False
        if len(self._in_bars) > 10 * MOST_NAMES:
            self._in_bars.clear()
        self._in_bars[name] = number.text, turn, place[:3]
        return True

    def _others(self, fields: list[Field], counters: Counters) -> dict[str, float]:
        """The metrics beside the sweep's own. Before the training begins, what is no measure is a setting."""
        if not (self._has_begun or (counters.has_any and self._progress.has_epochs)):
            return {}
        found: dict[str, float] = {}
        for field in fields:
            name = field.label.name[:200]
            is_setting = not counters.has_any and not _SETTINGS.isdisjoint(terms(name))
            if self._wanted.fit(field.label) and gist(name) == gist(self._metric.name):
                is_training_batch = counters.inner and field.label.meaning.split not in HELD_OUT
                name = "" if not is_training_batch else f"batch_{name}" if name == self._metric.name else name
            if name in ("", self._metric.name, *_COUNTERS) or field.is_prose or field.is_unclear or is_setting:
                continue
            if len(self._names) < MOST_NAMES or name == "loss" or name in self._names:
                self._names.add(name)
                found.setdefault(name, field.number.value)
        return found

    def _reading_of(self, value: Value, others: dict[str, float]) -> Reading:
        place = value.place
        if self._is_in_epochs is None and not place.in_epochs and place.in_steps and place.in_steps.position:
            self._is_in_epochs = False
        return self._reading({self._metric.name: value.number.value} | others, place, value.moment, value.is_untrained)

    def _reading(self, metrics: dict[str, float], place: Place, moment: int, is_untrained: bool = False) -> Reading:
        """Steps become the unit only with a value of the metric, since until then they may be of the first epoch."""
        if self._is_in_epochs is None and place.in_epochs:
            self._is_in_epochs = True
        extent = place.in_epochs if self._is_in_epochs else place.in_steps
        if is_untrained:
            extent = Extent(0, extent.length if extent else None)
        elif extent is None or (self._is_in_epochs is None and extent.position):
            return Reading(metrics, place.step, place.epoch, None, None, moment)
        self._position = max(self._position, extent.position)
        return Reading(metrics, place.step, place.epoch, self._position, extent.length, moment)
