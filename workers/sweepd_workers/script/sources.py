"""Makes one series of reports, and one score, from a script's sources of metrics, which may all say the same things."""

import contextlib
import functools
import json
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from sweepd.errors import TrialStopped
from sweepd.findings import DOUBTFUL_SCORE, Note
from sweepd.hook import channel
from sweepd.hook.names import gist
from sweepd.protocol import MAX_METRIC_NAMES
from sweepd.scripts.hooking import Frame
from sweepd.scripts.printed import Doubt, PrintedMetrics, Reading, Score, numbers_in
from sweepd.spec.yaml_values import as_yaml
from sweepd.text import shortened
from sweepd.trial.progress import Progress, restarted_message
from sweepd.trial.reporter import Reporter
from sweepd_workers.channel import Task
from sweepd_workers.script.event_files import EventFiles, scalar_name
from sweepd_workers.script.progress import Landmarks, ScriptProgress
from sweepd_workers.script.saved_weights import Moment, SavedWeights

LOOK_FACTOR = 50  # times what a search for event files took
SHORTEST_LOOK_SECONDS = 0.25
HOLD_SECONDS = 1  # for a better source to say the same
REPORTS_OF_A_TRAINING = 3  # a child that gives the metric this often is taken for the training, until its parent does
MOST_HELD = 100_000
MOST_READERS = 32


class Source(IntEnum):
    """A name belongs to the highest that has given it."""

    BYSTANDER = 0
    CHILD = 1
    EVENT_FILE = 2
    PRINTED = 3
    TENSORBOARD = 4
    FRAMEWORK = 5
    CALLED = 6


_IN_WORDS = {
    Source.BYSTANDER: "another rank",
    Source.CHILD: "a child process",
    Source.EVENT_FILE: "TensorBoard's event files",
    Source.PRINTED: "printed text",
    Source.TENSORBOARD: "TensorBoard's writer",
    Source.FRAMEWORK: "the framework's callback",
    Source.CALLED: "`sweepd.report` or `wandb.log`",
}


class _Report(NamedTuple):
    source: Source
    metrics: dict[str, float]
    step: int | None
    epoch: float | None
    moment: Moment
    landmarks: Landmarks
    reader: PrintedMetrics | None  # if it was printed
    heard_at: float


class Sources:
    def __init__(self, task: Task, reporter: Reporter) -> None:
        self.exit_code = 0  # as given to `wandb.finish`
        self.scored_at = 0.0
        self.progress = ScriptProgress(reporter.rules, task.assignment.params)
        self.weights = SavedWeights(reporter.rules.metric)
        self._reporter = reporter
        self._metric = reporter.rules.metric
        self._main_reader = PrintedMetrics(self._metric)
        self._child_readers: dict[int, PrintedMetrics] = {}
        self._trainer = 0  # the process that steps an optimizer
        self._event_files = EventFiles(task.working_folder, task.output_folder)
        self._calls, self._calls_read = task.reports, 0
        self._calls.touch()
        self._next_look = 0.0
        self._expected = Source.BYSTANDER  # the best source that has announced itself
        self._held: defaultdict[Source, deque[_Report]] = defaultdict(lambda: deque(maxlen=MOST_HELD))
        self._given: Counter[Source] = Counter()  # how often each has given the metric, held or not
        self._given_by_child: Counter[int] = Counter()
        self._has_busy_child = False
        self._owners: dict[str, Source] = {}
        self._latest: dict[str, float] = {}
        self._counts: defaultdict[Source, Progress] = defaultdict(Progress)
        self._values: list[float] = []  # the metric's, from its owner: the first, and the summary of the rest
        self._last: _Report | None = None  # that had the metric
        self._processes: set[int] = set()  # the children that it came from

    @property
    def has_metric(self) -> bool:
        return self._metric.name in self._owners or any(self._given.values())

    @property
    def origins(self) -> dict[str, str]:
        return {name: _IN_WORDS[source] for name, source in self._owners.items()}

    def hear_text(self, text: str, frame: Frame) -> None:
        source = self._source_of(frame, Source.PRINTED)
        if source == Source.BYSTANDER and self._metric.name in self._owners:
            return
        reader = self._main_reader if frame.role == channel.MAIN else self._reader_of(frame.pid)
        self._hear_readings(reader.read(text, frame.pid << 64 | frame.moment), source, reader)

    def hear_event(self, event: Mapping[str, Any], frame: Frame) -> None:
        """One from the hook, a callback, `sweepd.report` or `wandb.log`."""
        claimed = Source[event.get("source", "called").upper()]
        source, folder = self._source_of(frame, claimed), event.get("folder")
        if folder:
            self._event_files.ignore(Path(folder))
        if source == claimed:
            if "source" in event or event.get("logs_to_wandb"):
                self._expected = max(self._expected, source)
            self.exit_code = int(event.get("exit_code", self.exit_code))
            self.progress.trainings_begun += bool(event.get("new_training"))
            if progress := event.get("progress"):
                self.progress.hear_framework(*progress)
        metrics = dict(numbers_in(event.get("values", {})))
        if folder:
            if metrics.get("hp_metric") == -1:  # a placeholder of Lightning's
                return
            metrics = {self._named(scalar_name(Path(folder), tag)): value for tag, value in metrics.items()}
        if metrics:
            step = metrics.pop("step", event.get("step")) if self._metric.name != "step" else event.get("step")
            epoch = metrics.get("epoch", metrics.get("train/epoch"))
            self._hear(source, metrics, step, epoch, Moment(frame.pid, frame.moment), None)

    def look(self, *, is_last: bool = False) -> None:
        """Reads the sources that are files, and passes on what has been held long enough."""
        self._read_calls()
        if is_last or time.monotonic() >= self._next_look:
            began, scalars = time.monotonic(), list(self._event_files.read())
            self._next_look = began + max((time.monotonic() - began) * LOOK_FACTOR, SHORTEST_LOOK_SECONDS)
            for name, step, value in scalars:
                self._hear(Source.EVENT_FILE, {self._named(name): value}, step, None, Moment(0, 0), None)
        self._release(is_last=is_last)

    def finish(self) -> tuple[float | None, list[Note]]:
        """The trial's value, and any doubts about it."""
        for pid, reader in self._child_readers.items():
            self._hear_readings(reader.finish(), Source.PRINTED if pid == self._trainer else Source.CHILD, reader)
        self._hear_readings(self._main_reader.finish(), Source.PRINTED, self._main_reader)
        self.look(is_last=True)

        owner, text = self._owners.get(self._metric.name), self._last.reader if self._last else self._main_reader
        value, closing = self._value_of_series(), self._main_reader.score()
        score = text.score() if text else None
        if closing and closing.is_summary and owner != Source.CALLED:
            is_the_same = value is not None and not text and _is_rounded(closing.value, value)
            return value if is_the_same else closing.value, _notes_on(self._main_reader.doubts())
        if score and not self._is_baseline(score):
            value = score.value
        return value, [*self._doubts_about(owner, score), *_notes_on(text.doubts() if text else [])]

    def _source_of(self, frame: Frame, claimed: Source) -> Source:
        """A child speaks for the trial if it is the one process that trains, as under `mp.spawn`."""
        if frame.role == channel.BYSTANDER:
            return Source.BYSTANDER
        is_training = frame.moment > channel.UNTRAINED or claimed == Source.FRAMEWORK
        if is_training and frame.pid != self._trainer and not (self._trainer and _is_running(self._trainer)):
            self._trainer = frame.pid
        return claimed if frame.role == channel.MAIN or frame.pid == self._trainer else Source.CHILD

    def _reader_of(self, pid: int) -> PrintedMetrics:
        if pid not in self._child_readers:
            if len(self._child_readers) >= MOST_READERS:
                del self._child_readers[next(each for each in self._child_readers if each != self._trainer)]
            self._child_readers[pid] = PrintedMetrics(self._metric)
        return self._child_readers[pid]

    def _hear_readings(self, readings: Iterable[Reading], source: Source, reader: PrintedMetrics) -> None:
        for reading in readings:
            owner = self._owners.get(self._metric.name, Source.CHILD)
            if source >= min(owner, Source.PRINTED):
                self.progress.hear_printed(reading)
            has_epoch = reading.metrics and reading.epoch is not None
            metrics = {"epoch": reading.epoch or 0, **reading.metrics} if has_epoch else reading.metrics
            if metrics:
                moment = Moment(*divmod(reading.moment, 2**64))
                self._hear(source, metrics, reading.step, reading.epoch, moment, reader)

    def _read_calls(self) -> None:
        """Those of a script that has no hook."""
        with contextlib.suppress(OSError), self._calls.open("rb") as file:
            file.seek(self._calls_read)
            for line in (line for line in file if line.endswith(b"\n")):
                self._calls_read += len(line)
                with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):
                    self.hear_event(event := json.loads(line), Frame(event))
                    if "note" in event:
                        self._reporter.note(*event["note"])

    def _named(self, name: str) -> str:
        return self._metric.name if gist(name) == gist(self._metric.name) else name[:200] or "scalar"

    def _hear(
        self,
        source: Source,
        metrics: dict[str, float],
        step: float | None,
        epoch: float | None,
        moment: Moment,
        reader: PrintedMetrics | None,
    ) -> None:
        step = int(step) if step is not None and 0 <= step < 2**62 else None
        epoch = epoch if epoch is not None and 0 <= epoch < 1e9 else None
        report = _Report(source, metrics, step, epoch, moment, self.progress.landmarks, reader, time.monotonic())
        self._held[source].append(report)
        self._given[source] += self._metric.name in metrics
        if source == Source.CHILD and self._metric.name in metrics:
            self._given_by_child[moment.pid] += 1
            self._has_busy_child |= self._given_by_child[moment.pid] >= REPORTS_OF_A_TRAINING
        self._release(is_last=False)

    def _release(self, *, is_last: bool) -> None:
        """Until a source has given the metric, the lesser ones wait for a better one that is expected to."""
        for source in sorted(self._held, reverse=True):
            held = self._held[source]
            while held:
                owner = self._owners.get(self._metric.name)
                is_outdone = source <= Source.CHILD or (source == Source.PRINTED and self._expected == Source.CALLED)
                is_beside_the_point = is_last and source <= Source.CHILD and not self._given[source]
                if is_beside_the_point or (is_outdone and owner is not None and owner > source):
                    held.clear()
                elif is_last or owner == source or self._is_due(held[0], has_owner=owner is not None):
                    with contextlib.suppress(TrialStopped):
                        self._report(held.popleft())
                else:
                    break

    def _is_due(self, report: _Report, *, has_owner: bool) -> bool:
        if report.source <= Source.CHILD:
            is_alone = not (self._trainer or any(each > Source.CHILD for each in self._given))
            return report.source == Source.CHILD and is_alone and self._has_busy_child
        if has_owner or report.source >= self._expected:
            return True
        # W&B holds a row back until the next step is logged, which may be an epoch later.
        return self._expected != Source.CALLED and time.monotonic() - report.heard_at > HOLD_SECONDS

    def _report(self, report: _Report) -> None:
        name, source = self._metric.name, report.source
        is_new_owner = name in report.metrics and source > self._owners.get(name, source)
        repeats = {each for each, value in report.metrics.items() if self._repeats(source, each, value)}
        metrics = {each: value for each, value in report.metrics.items() if self._owns(source, each)}
        self._latest |= metrics
        if is_new_owner:
            self._values, self._processes = [], set()
        if self._owners.get(name, source) == source and metrics.keys() - {"epoch"}:
            self._advance(report, has_metric=name in metrics)
        if name in metrics:
            self._hear_score(report, metrics[name])
        if (news := {each: value for each, value in metrics.items() if each not in repeats}).keys() - {"epoch"}:
            self._reporter.count_step("report")
            self._reporter.record(news, report.step, applies_nan_rule=True)

    def _repeats(self, source: Source, name: str, value: float) -> bool:
        """A better source is taking the name over, with what a lesser one has just said."""
        return source > self._owners.get(name, source) and _is_rounded(self._latest[name], value)

    def _owns(self, source: Source, name: str) -> bool:
        is_admitted = name in self._owners or name == self._metric.name or len(self._owners) < MAX_METRIC_NAMES - 3
        if is_admitted and source >= self._owners.get(name, source):
            self._owners[name] = source
        return self._owners.get(name) == source

    def _advance(self, report: _Report, *, has_metric: bool) -> None:
        count, seen, changes = self._counts[report.source], report.landmarks, report.moment.changes
        is_printed = report.reader is not None
        is_at_zero = seen.printed.position == 0 if is_printed and seen.printed else report.step == 0
        is_untrained = changes == channel.UNTRAINED or (
            is_at_zero and (is_printed or report.epoch is None) and changes <= channel.UNTRAINED + 1
        )
        count.advance(has_metric=has_metric, epoch=report.epoch, step=report.step, is_untrained=is_untrained)
        place = self.progress.place(seen, count, report.epoch, report.step, is_printed)
        self._reporter.position, self._reporter.length = place

    def _hear_score(self, report: _Report, value: float) -> None:
        rest = self._metric.summarize(self._values[1] if self._values[1:] else None, value)
        self._values[1:] = [value if rest is None or not self._values else rest]
        self._last, self.scored_at = report, report.heard_at
        if report.reader and report.reader is not self._main_reader:
            self._processes.add(report.moment.pid)
        when = f"at step {report.step:,}" if report.step is not None else None
        when = when or (f"in epoch {report.epoch:g}" if report.epoch is not None else None)
        self.weights.hear_score(value, report.moment, when or f"at report {self._counts[report.source].reports:,}")

    def _value_of_series(self) -> float | None:
        has_baseline = self._last and self._counts[self._last.source].has_baseline and self._values[1:]
        values = self._values[1:] if has_baseline else self._values
        if not all(map(math.isfinite, values)):
            return math.nan
        return functools.reduce(self._metric.summarize, values, None)

    def _is_baseline(self, score: Score) -> bool:
        """Nothing is ranked on the untrained model, even where it is the best."""
        return bool(self._last and self._counts[self._last.source].has_baseline and score.value == self._values[0])

    def _doubts_about(self, owner: Source | None, score: Score | None) -> list[Note]:
        if owner is None or self._last is None:
            return []
        count = self._counts[owner]
        trainings = max(len(self._processes), self.progress.trainings_begun if owner == Source.FRAMEWORK else 0)
        if not self._last.reader and count.ends_in_a_run:  # a reader has its own doubts about folds
            trainings = max(trainings, count.restarts + 1)
        if trainings > 1 and not (score and score.is_summary):
            return [Note(kind=DOUBTFUL_SCORE, message=restarted_message(self._metric.name, trainings))]
        if owner == Source.BYSTANDER:
            message = f"Its first rank never gave `{self._metric.name}`, so its value is what another one gave."
            return [Note(kind=DOUBTFUL_SCORE, message=message)]
        return []


def _notes_on(doubts: list[Doubt]) -> list[Note]:
    """The first that touches the score, and the first that does not."""
    notes = {}
    for doubt in reversed(doubts):
        kind = DOUBTFUL_SCORE if doubt.touches_score else "doubtful_line"
        stake = "Its value may be misread" if doubt.touches_score else "A line may be misread"
        fix = as_yaml({"pattern": doubt.pattern}, inline=True).strip().strip("{}") if doubt.pattern else None
        advice = f"To be sure, add to `metric`: {fix}" if fix else "To be sure, give `metric` a `pattern`."
        quote = f': "{shortened(doubt.line.strip(), 300)}"' if doubt.line else ""
        message = f"{stake}, since {doubt.why}{quote}. {advice}"
        notes[kind] = Note(kind=kind, message=message, evidence={"line": doubt.line, "pattern": doubt.pattern})
    return list(notes.values())


def _is_rounded(shown: float, exact: float) -> bool:
    """Whether `shown` is `exact`, as printing it with so few digits would give."""
    digits = len(f"{shown:.12f}".rstrip("0").partition(".")[2])
    return math.isclose(shown, exact, rel_tol=1e-6, abs_tol=0.51 * 10 ** -max(digits, 2))


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
