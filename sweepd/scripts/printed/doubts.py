"""Keeps the lines that may have given the metric and were not read."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from sweepd.scripts.printed.lines import Line, Number, numbers_of, pattern_for
from sweepd.scripts.printed.names import FINAL, HELD_OUT, MEAN, Wanted, terms
from sweepd.scripts.printed.scanner import Scan
from sweepd.scripts.printed.series import Value
from sweepd.spec import Metric

MOST_FORMS = 50  # of unread lines; the latest line of each is kept
LONGEST_QUOTE = 300

UNCLEAR = "it is unclear which number is the metric's value"
SEVERAL = "it has several numbers for the metric"


class Doubt(NamedTuple):
    """A line that names the metric, and may have been misread."""

    line: str
    why: str
    pattern: str | None  # one that would read the line
    touches_score: bool


class Unread(NamedTuple):
    line: Line
    serial: float
    why: str
    numbers: list[Number]  # that it may have meant, the likeliest first
    is_preamble: bool = False  # printed before the training began, so it counts only if nothing later is read


def quoted(line: Line) -> str:
    text, half = line.raw.strip(), LONGEST_QUOTE // 2
    return text if len(text) <= LONGEST_QUOTE else f"{text[: half - 5]} ... {text[-half:]}"


class UnreadLines:
    def __init__(self, metric: Metric, wanted: Wanted) -> None:
        self._metric, self._wanted = metric, wanted
        self._by_form: dict[str, Unread] = {}
        self._closeness = 0
        self._is_after_mention = False
        self.lines: deque[Line] = deque(maxlen=MOST_FORMS)  # the latest, on which a pattern is tried
        self.nearest: Unread | None = None  # to quote if there is no score
        self.last_mean: Unread | None = None  # to quote if folds have no summary

    def __iter__(self) -> Iterator[Unread]:
        """The latest first."""
        return reversed(self._by_form.values())

    def doubt(self, unread: Unread, *, touches_score: bool) -> Doubt:
        has_value = unread.numbers and not unread.is_preamble
        pattern = pattern_for(unread.line, unread.numbers[0], self.lines) if has_value else None
        return Doubt(quoted(unread.line), unread.why, pattern, touches_score)

    def add(self, at: Value, why: str, numbers: list[Number], *, is_preamble: bool = False) -> None:
        form = f"{why} {re.sub(r'[^a-zA-Z:]+', '', at.line.body())[:60]}"
        earlier = self._by_form.pop(form, None)
        if earlier and self._metric.summary == "best":  # any of them may have been the best
            numbers = [*numbers[:5], *sorted(earlier.numbers, key=lambda it: self._metric.cost(it.value))[:1]]
        self._by_form[form] = Unread(at.line, at.serial, why, numbers, is_preamble)
        if len(self._by_form) > MOST_FORMS:
            del self._by_form[next(iter(self._by_form))]

    def withdraw(self, at: Value) -> None:
        self._by_form = {form: it for form, it in self._by_form.items() if it.serial != at.serial}

    def note_mean(self, at: Value, scan: Scan) -> None:
        if not scan.counters.has_any and (MEAN | FINAL).intersection(terms(scan.text)) and (found := scan.decimals):
            self.last_mean = Unread(at.line, at.serial, "", found)

    def note_near_misses(self, at: Value, scan: Scan) -> None:
        """Names that are like the metric's. The training's own values are never suggested for a held-out metric."""
        wanted = self._wanted
        is_of_training = scan.counters.inner and all(it.label.meaning.split not in HELD_OUT for it in scan.fields)
        if scan.is_settings or (is_of_training and scan.fields and wanted.split in HELD_OUT):
            return
        for field in scan.fields:
            name, said = field.label.name, field.label.meaning
            is_alike = bool(said.core & wanted.core) or any(noun in name for noun in wanted.nouns)
            is_held_out = said.split in HELD_OUT and (said.is_measure or len(terms(name)) == 1 or scan.counters.has_any)
            if name and not (said.split == "train" and wanted.split in HELD_OUT) and (is_alike or is_held_out):
                closeness = 1 + 3 * is_alike + (said.split in HELD_OUT) + (said.split == wanted.split)
                numbers = [field.number] if (is_alike or not said.is_measure) and name != "loss" else []
                self._come_near(closeness, at, f"it gives `{name}`, which is not the metric's name", numbers)
        is_under_mention, self._is_after_mention = self._is_after_mention, wanted.is_mentioned_in(scan.text)
        if (self._is_after_mention or (is_under_mention and not scan.fields)) and (found := scan.decimals):
            self._come_near(0, at, UNCLEAR, found[::-1])

    def note_unmatched(self, at: Value, scan: Scan) -> None:
        """The line that is most like the pattern is the one that it was probably meant for."""
        if numbers := numbers_of(scan.text):
            own = [field.number for field in scan.fields if self._wanted.fit(field.label)]
            literals = terms(re.sub(r"\\.|\(\?P<\w+>", " ", self._metric.pattern or ""))
            closeness = bool(own) + 2 * len({*filter(str.isalpha, terms(scan.text))}.intersection(literals))
            self._come_near(closeness, at, "the pattern matches no line, not even this one", own or numbers[::-1])

    def _come_near(self, closeness: int, at: Value, why: str, numbers: list[Number]) -> None:
        if closeness >= self._closeness:
            self._closeness, self.nearest = closeness, Unread(at.line, at.serial, why, numbers)
