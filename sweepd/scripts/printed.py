"""Reads figures from what a script prints."""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sweepd.spec import Metric

LONGEST_LINE = 5_000  # characters; the rest of one is not read
MOST_NAMES = 50  # beside the metric, `loss` and `epoch`, since a script prints much that only looks like a figure

Figures = dict[str, float]

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "eval", "dev"}
_QUALIFIERS = {"best", "final", "last", "min", "max", "avg", "average", "mean", "total", "running", "smoothed", "ema"}
_QUALIFIERS |= _SPLITS | {"initial", "previous", "lowest", "highest", "grad", "learning", "top1", "top5", "epoch"}
_MEASURES = {"loss", "acc", "accuracy", "ppl", "perplexity", "f1", "auc", "error", "err", "score", "bleu", "mse", "mae"}
_MEASURES |= {"rmse", "precision", "recall", "dice", "iou", "map", "reward", "bpc", "acc@1", "acc@5", "psnr"}
_QUALIFIERS |= {"prev"}
_OF_THE_PAST = re.compile(r"(?<!\()\b(best|prev|previous|lowest|highest|improvement)\b")
_COUNTERS = {"epoch": "epoch", "step": "step", "iter": "step", "iteration": "step", "global_step": "step"}
_SAME = {"valid": "val", "validation": "val", "training": "train", "accuracy": "acc"}

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,30}[ -/]?[@-~]|\][^\x07\x1b]{0,500}(?:\x07|\x1b\\))")
_PIECE = re.compile(r"[\r\x08]*+[^\r\n\x08]*+(?:\r*+\n|(?=[\r\x08]))")
_BAR_COUNT = re.compile(r"(?<![\d.])(\d{1,18}+)(?:/\d++ +[\[-]|it \[)")
_BATCH_COUNT = re.compile(r"(?<!^)(?<!epoch )(?<!epoch: )(?<!epoch)\[ {0,9}+(\d{1,18}+)/ {0,9}+\d", re.IGNORECASE)
_RUNNING_MEAN = re.compile(r" {1,9}+\( {0,9}+([\d.]++(?:e[-+]\d++)?)\)")
_END_OF_BAR = re.compile(r"(?<=\])(?=[A-Za-z{\[|])")
# A group is made atomic and never possessive, which Python gets wrong before 3.11.5.
_NUMBER = r"[-+]?(?>(?:\d{1,3}(?:,\d{3})+|\d++)(?:\.\d*+)?|\.\d++)(?>(?:e[-+]?\d++)?)|[-+]?(?>nan|inf(?:inity)?)"
_FIGURE = re.compile(
    r"(?<![\w./@-])(?!cuda:)(?P<name>[a-z_][\w./@-]{0,99}+)[\"']?+"
    r"(?:\ {0,40}+(?P<sign>[:=])\s{0,20}+|[\s|│]{1,40}+)"
    r"(?>(?:[a-z][\w.]{0,20}+\()?)[\[\"']{0,2}+\ {0,9}+"  # tensor([0.3]), '0.3' or [ 3/10]
    rf"(?P<number>{_NUMBER})(?>(?:\ ?/\ {{0,9}}+(?P<whole>\d++))?)"
    r"(?![\w]|[.-][a-z\d]|[,:]\d)",
    re.IGNORECASE | re.ASCII,
)


@functools.lru_cache(maxsize=4_096)
def gist(name: str) -> tuple[str, ...]:
    """Equal for names that mean the same, such as `val_loss`, `Validation Loss` and `Loss/val`."""
    words = re.findall(r"[^\W_]+", name.lower())
    return tuple(sorted(_SAME.get(word, word) for word in words if word not in ("avg", "average")))


class _Candidate(NamedTuple):
    name: str
    value: float
    split: str = ""
    word_before: str = ""


class _BatchLines:
    """Lines that count batches, as `[640/60000]` does. A summary that comes after them is the better metric."""

    def __init__(self) -> None:
        self.latest: float | None = None  # what the last of them gave for the metric
        self._count = self._restarts = 0
        self._are_all_there_is = False

    def hear(self, line: str) -> bool:
        if found := _BATCH_COUNT.search(line.lstrip()):
            self._restarts += int(found[1]) < self._count
            self._count = int(found[1])
        return bool(found)

    def expects_summary(self, has_metric: bool) -> bool:
        """One would have come after the first training and its validation."""
        self._are_all_there_is |= self._restarts >= 2 and not has_metric
        return not self._are_all_there_is


class PrintedFigures:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric.name
        self._pattern = re.compile(metric.pattern) if metric.pattern else None
        self._unfinished = ""
        self._names: set[str] = set()
        self._spelling: str | None = None
        self._unqualified: set[tuple[str, ...]] = set()
        self._in_bars: dict[str, tuple[str, int]] = {}  # each figure as last taken, and the bar's count then
        self._draws = 0
        self._heading = ""  # the split that the line before has named
        self._batches = _BatchLines()
        self._is_in_traceback = False

    def read(self, text: str) -> Iterator[Figures]:
        """The figures of each line that `text` completes."""
        text, start = self._unfinished + text, 0
        while (piece := _PIECE.match(text, start)) and not (piece.end() == len(text) - 1 and text[-1] == "\r"):
            start = piece.end()
            if not piece[0]:
                break
            yield from filter(None, map(self._read_line, _lines(piece[0])))
        self._unfinished = text[start:][:LONGEST_LINE]

    def rest(self) -> Iterator[Figures]:
        """What is left once the script has ended."""
        yield from self.read("\n")
        if self._spelling is None and self._batches.latest is not None and not self._pattern:
            yield {self._metric: self._batches.latest}

    def _read_line(self, line: str) -> Figures:
        if self._is_in_traceback or line.startswith("Traceback (most recent"):
            self._is_in_traceback = not self._is_in_traceback or line.startswith(" ")
            return {}
        if "Namespace(" in line:
            return {}
        figures = {name: value for name, value in self._figures(line).items() if self._admits(name)}
        if self._pattern:
            figures.pop(self._metric, None)
            figures |= _by_pattern(self._pattern, self._metric, line)
        return self._news_in_bar(line, figures) if line.endswith("\r") or "%|" in line else figures

    def _news_in_bar(self, line: str, figures: Figures) -> Figures:
        """A bar repeats its figures whenever it is drawn, and shows a batch's loss until the next has ended."""
        self._draws += 1
        count, fresh = int(found[1]) if (found := _BAR_COUNT.search(line)) else self._draws, {}
        for name, value in figures.items():
            before, count_before = self._in_bars.get(name, ("", 0))
            if repr(value) != before or (name == "loss" and abs(count - count_before) > 1):
                fresh[name], self._in_bars[name] = value, (repr(value), count)
        counters = {name: figures[name] for name in _COUNTERS if name in figures}
        return fresh | counters if fresh.keys() - counters.keys() else {}

    def _figures(self, line: str) -> Figures:
        if (record := _record_in(line)) is not None:
            return {self._named(name): value for name, value in numbers_in(record)}
        is_batch = self._batches.hear(line)
        found = list(self._candidates(re.sub(r"(?i)\btop-(?=[15]\b)", "top", line), is_batch))
        nouns, figures = Counter((_noun(each.name), each.split) for each in found), Figures()
        for name, value, split, word_before in found:
            is_part = word_before and nouns[_noun(name), split] > 1  # `kl loss`, beside `loss`
            own = f"{word_before}_{name}" if is_part else name
            is_explicit = own == "loss" == self._metric or bool(_SPLITS & {*gist(own)})
            is_provisional = is_batch and not is_explicit and self._batches.expects_summary(self._spelling is not None)
            if _noun(own) in _MEASURES and not _SPLITS & {*gist(own)}:
                own = self._in_split(own, split, figures, is_provisional)
            if is_provisional and gist(own) == gist(self._metric):
                self._batches.latest = value
                figures.setdefault(f"batch_{own}" if own == self._metric else own, value)
            else:
                figures.setdefault(self._named(own), value)
        return figures

    def _candidates(self, line: str, is_batch: bool) -> Iterator[_Candidate]:
        split = self._heading if self._heading.endswith(":") or line.lstrip().startswith("*") else ""
        split, start, past, measure = split.rstrip(":"), 0, "", ""
        is_heading = line.rstrip().endswith(":")
        self._heading = f"{named}:" if is_heading and (named := _last_of(_SPLITS, line.lower())) else ""
        for match in _FIGURE.finditer(line):
            lead, last, start = line[start : match.start()].lower(), match["name"].lower(), match.end()
            split, measure = _last_of(_SPLITS, lead) or split, _last_of(_MEASURES, lead) or measure
            if last in _SPLITS and (match["whole"] or line.startswith(" [", start)):  # `Test: [1/196]`, `Train: 0 [`
                split = self._heading = last
                yield from [] if match["whole"] else [_Candidate("epoch", float(match["number"].replace(",", "")))]
                continue
            name = f"{last}_{measure}" if last in _SPLITS and measure else self._name(lead, last)  # `LOSS valid 0.6`
            is_known = _noun(name) in (*_MEASURES, "lr", *_COUNTERS) or gist(name) == gist(self._metric)
            marker = next(iter(_OF_THE_PAST.findall(lead)), "")
            if len(lead) == match.start() and (marker not in name or last in _COUNTERS):
                past = marker  # `Best so far: ...` holds for its whole line
            if (marker := marker or past) and is_known and marker not in name:
                name = f"{marker}_{name}"
            if (match["sign"] or is_known) and (value := _value(match, name)) is not None:
                if is_batch and self._heading and not split.startswith("train"):
                    value = _running_mean(line, start, value)
                word = re.search(r"([a-z]++) \Z", lead[-30:])
                yield _Candidate(name, value, split, word[1] if word and word[1] not in name else "")

    def _name(self, lead: str, last: str) -> str:
        """With the words before it that belong to it: `best val loss`, but not `the model has loss`."""
        if last in _COUNTERS and not lead.rstrip().endswith(("best", "last", "final")):
            return _COUNTERS[last]
        words = [*re.split(r"[^\w @/]", lead[-200:])[-1].split("  ")[-1].split(), last]
        own = len(re.findall(r"[^\W_]+", self._metric))
        start = next(
            (-count for count in range(2, own + 1) if gist(" ".join(words[-count:])) == gist(self._metric)), -1
        )
        while -start < len(words) and words[start - 1] in _QUALIFIERS:
            start -= 1
        return "_".join(words[start:])

    def _in_split(self, name: str, split: str, figures: Figures, is_provisional: bool) -> str:
        """In `val loss 0.3, acc 0.9`, the accuracy is the validation's too."""
        qualified = f"{split}_{name}"
        if not split or split.startswith("train") or gist(qualified) in map(gist, figures):
            self._unqualified |= set() if is_provisional else {gist(name)}
            return name
        is_all_there_is = gist(name) == gist(self._metric) and gist(name) not in self._unqualified
        return name if is_all_there_is else qualified

    def _named(self, name: str) -> str:
        """The first spelling that means the metric stands for it, unless its very name comes."""
        if gist(name) == gist(self._metric) and (self._spelling is None or name == self._metric):
            self._spelling = name
        return self._metric if name == self._spelling else _COUNTERS.get(name, name)

    def _admits(self, name: str) -> bool:
        if len(self._names) < MOST_NAMES or name in (self._metric, "loss", *_COUNTERS):
            self._names.add(name)
        return name in self._names


class Reading(NamedTuple):
    """The metrics that one line gives."""

    metrics: dict[str, float]  # the sweep's metric is under the sweep's own name
    step: int | None  # the printed global step
    epoch: float | None
    position: float | None  # training done so far, in epochs or else in steps
    length: float | None  # the printed total, in the same unit
    moment: int  # as passed with the text of the line


class Doubt(NamedTuple):
    """A line that names the metric, and may have been misread."""

    line: str
    why: str
    pattern: str | None  # one that would read the line
    touches_score: bool


class Score(NamedTuple):
    """The trial's value, by the text."""

    value: float
    line: str
    moment: int
    is_summary: bool  # from a closing line over the whole run, which outranks the running values


class PrintedMetrics:
    def __init__(self, metric: Metric) -> None:
        self._metric, self._figures = metric, PrintedFigures(metric)
        self._moment = 0
        self._score: Score | None = None

    def read(self, text: str, moment: int = 0) -> Iterator[Reading]:
        self._moment = moment
        return map(self._reading, self._figures.read(text))

    def finish(self) -> Iterator[Reading]:
        return map(self._reading, self._figures.rest())

    def score(self) -> Score | None:
        return self._score

    def doubts(self) -> list[Doubt]:
        return []

    def _reading(self, figures: Figures) -> Reading:
        name = self._metric.name
        step, epoch = (None if it == name else figures.pop(it, None) for it in ("step", "epoch"))
        if name in figures:
            value = self._metric.summarize(self._score and self._score.value, figures[name])
            if value is None or value == figures[name]:
                self._score = Score(figures[name], "", self._moment, is_summary=False)
        return Reading(figures, int(step) if step and 0 <= step < 2**62 else None, epoch, epoch, None, self._moment)


def numbers_in(record: Mapping[str, object], above: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and len(above) < 100:
            yield from numbers_in(value, f"{above}{key}.")
        elif isinstance(value, int | float | str) and not isinstance(value, bool) and 0 < len(above + key) <= 200:
            with contextlib.suppress(ValueError, OverflowError):
                yield above + key, float(value)


def _lines(piece: str) -> list[str]:
    """One that is redrawn in place ends in a carriage return. A print may follow a bar on the bar's own line."""
    is_redrawn = piece[0] in "\r\x08" or not piece.endswith("\n")
    line = _ESCAPES.sub("", piece[:LONGEST_LINE]).strip("\r\n\x08")
    return _END_OF_BAR.split(line, 1) if "%|" in line else [line + "\r" * is_redrawn]


def _record_in(line: str) -> Mapping[str, object] | None:
    if line.startswith("{"):
        as_json = re.sub(r"\b(nan|inf|True|False|None)\b(?!['\"])", r'"\1"', line.replace("'", '"'))
        for text in (line, as_json):
            with contextlib.suppress(ValueError, RecursionError):
                record: Mapping[str, object] = json.loads(text)
                return record
    return None


def _value(match: re.Match[str], name: str) -> float | None:
    """`epoch 3/10` is the third epoch, and `accuracy 98/100` a share."""
    value = float(match["number"].replace(",", ""))
    if match["whole"] is None or name in _COUNTERS:
        return None if re.match(r"[-+]?0,", match["number"]) else value  # a decimal comma is no thousand
    is_share = value <= float(match["whole"]) > 0 and "loss" not in name
    return value / float(match["whole"]) if is_share else None


def _running_mean(line: str, start: int, value: float) -> float:
    """`70.1 (71.5)` is the batch's figure, and then the mean so far."""
    with contextlib.suppress(ValueError):
        return float(found[1]) if (found := _RUNNING_MEAN.match(line, start)) else value
    return value


def _noun(name: str) -> str:
    return re.split(r"[_/.]", name)[-1]


def _last_of(words: Collection[str], text: str) -> str:
    return next((word for word in reversed(re.findall(r"[a-z]+", text)) if word in words), "")


def _by_pattern(pattern: re.Pattern[str], metric: str, line: str) -> Figures:
    """A named group gives a figure of that name, and the first other one the metric."""
    if not (match := pattern.search(line.rstrip("\r"))):
        return {}
    unnamed = [number for number in range(1, pattern.groups + 1) if number not in pattern.groupindex.values()]
    texts = match.groupdict()
    if metric not in texts:
        texts[metric] = match[unnamed[0]] if unnamed else [*texts.values()][-1]
    found = {name: re.search(_NUMBER, text or "", re.IGNORECASE | re.ASCII) for name, text in texts.items()}
    return {name: float(number[0].replace(",", "")) for name, number in found.items() if number}
