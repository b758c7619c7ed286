"""Turns a trial's metrics into numbered reports, and infers its progress where it declares no length."""

import math
import os
import sys
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sweepd.context import Checkpointer, TrialContext
from sweepd.divergence import Watch
from sweepd.errors import InputError
from sweepd.findings import DOUBTFUL_SCORE, MAX_USER_ATTRS, Findings, Note
from sweepd.memory import MemoryLog
from sweepd.metadata import checked
from sweepd.protocol import MAX_METRIC_NAMES, Outcome, Report, Rules
from sweepd.spec import Metric

MEMORY_SECONDS = 30  # the longest gap in the memory curves of a trial that is making steps; a guess


class InferredProgress:
    """The position is the reported epoch, or else the count of the metric's reports. It adds up over folds."""

    def __init__(self, metric: Metric) -> None:
        self.position = 0.0
        self.reports = 0  # how many had the metric, not counting a baseline
        self.baseline: float | None = None  # the first score, if it was the untrained model's
        self.restarts = 0  # how often the epoch or step began again
        self.ends_in_a_run = False  # the last score had an epoch or a step, unlike a closing mean
        self._metric = metric
        self._summary: float | None = None
        self._epoch_offset: float | None = None
        self._first: float | None = None  # the epoch or step of the metric's first report
        self._last = 0.0

    @property
    def value(self) -> float | None:
        """The summary of the metric. The untrained model's score counts only if there is no other."""
        return self._summary if self.reports else self.baseline

    def advance(self, value: float | None, *, epoch: float | None, step: int | None, is_untrained: bool) -> float:
        """Takes a report, and returns the position. `value` is the sweep's metric, if the report has it."""
        if epoch is not None and self._epoch_offset is None:
            self._epoch_offset = float(epoch == 0)
        if value is not None:
            self._count(value, epoch, step, is_untrained)
            self._note_restart(epoch, step)
        if epoch is not None:
            self.position = max(self.position, epoch + (self._epoch_offset or 0))
        elif self._epoch_offset is None:
            self.position = self.reports + (value is None)  # other metrics belong to the stretch that is under way
        return self.position

    def state_dict(self) -> dict[str, Any]:
        counts = {"position": self.position, "reports": self.reports, "baseline": self.baseline}
        return {**counts, "summary": self._summary, "marks": [self._epoch_offset, self._first, self._last]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position, self.reports, self.baseline = state["position"], state["reports"], state["baseline"]
        self._summary, (self._epoch_offset, self._first, self._last) = state["summary"], state["marks"]

    def count_baseline(self) -> None:
        """Counts the first score after all, because it turned out to be that of a first epoch."""
        if self.baseline is not None and not self.reports:
            self._summary, self.baseline, self.reports = self.baseline, None, 1
            self._epoch_offset = None if self._epoch_offset is None else self._epoch_offset + 1

    def _count(self, value: float, epoch: float | None, step: int | None, is_untrained: bool) -> None:
        if is_untrained and not self.reports:
            self.baseline, self.position = value, 0
            self._epoch_offset = None if epoch is None else -epoch
            return
        if (epoch, step) == (None, 1):  # the steps count epochs from 0
            self.count_baseline()
        summary = self._metric.summarize(self._summary, value)
        self._summary, self.reports = math.nan if summary is None else summary, self.reports + 1

    def _note_restart(self, epoch: float | None, step: int | None) -> None:
        mark = step if epoch is None else epoch
        self.ends_in_a_run = mark is not None
        if mark is None:
            return
        if self._first is None:
            self._first = mark
        elif mark <= self._first < self._last:
            self.restarts += 1
            if epoch is not None:
                self._epoch_offset = self.position + 1 - epoch
        self._last = mark


def restarted_message(metric: str, trainings: int) -> str:
    return (
        f"It seems to have trained {trainings} times, as in cross-validation, and gave no mean `{metric}` at the "
        "end. So its value is from one of those runs alone; to rank it by their mean, print or report that last."
    )


if TYPE_CHECKING:
    from sweepd.hook.weights import WeightsKeeper


class SweepContext(TrialContext):
    """The context of a sweep's trial. A subclass says where the reports go.

    Any thread of the trial's process may report. In a child process, reporting does nothing.
    """

    metric: str
    defers_verdicts = False  # an Optuna objective is judged only when it asks, and then ends itself
    saves_last = False
    waits_for_device = False  # whether the hook may do so at each step, to catch a NaN as it arises
    keeper: "WeightsKeeper | None" = None  # stores the weights that earned the score, where weights are kept

    def __init__(self, rules: Rules, *, has_checkpoint: bool = False) -> None:
        self.rules, self.rungs, self.metric = rules, rules.rungs, rules.metric.name
        self.preview_bytes = rules.preview_bytes
        self.memory = MemoryLog()
        self.checkpointer: Checkpointer | None = None
        self.position = 0.0
        self.length: float | None = None
        self.is_midway = False  # a length has been declared, and not yet reached
        self.trainings = 0  # how many a framework has begun
        self.scores = 0  # how often this attempt has reported the metric
        self.resumed_steps = 0  # the optimizer steps of earlier attempts
        self.is_lost = False  # its weights went NaN, and it goes on only to find out why
        self.on_score: Callable[[float, int], None] = lambda value, step: None
        self._serial = 0
        self._pid, self._warned_pid = os.getpid(), 0
        self._lock = threading.RLock()  # reports leave in the order of their serials, which checkpoints refer to
        self._began = time.monotonic()
        self._is_muted = has_checkpoint  # the first attempt has reported whatever comes before the loop
        self._memory_due = math.inf
        self._watch = Watch(rules)
        self._last_steps: dict[str, int] = {}
        self._is_verdict_due = False
        self._non_finite: Outcome | None = None  # for the last report, if verdicts are deferred
        self._observed: set[str] = set()  # the names whose points came from the hook
        self._user_attrs: set[str] = set()
        self._progress = InferredProgress(rules.metric)
        self._scored_at: tuple[float, int] | None = None  # the position, and the count of optimizer steps

    @abstractmethod
    def send(self, report: Report, *, verdict_due: bool) -> None:
        """Delivers a report. If the sweep has to decide on it, this waits briefly for the decision."""

    def announce_start(self) -> None:
        """Says that the code, the data and any checkpoint are loaded. The time until here is what a resume costs."""

    def disable_checkpoints(self, why: str) -> None:
        """Lets the trial train on without being saved or paused."""

    def set_split_obstacle(self, why: str) -> None:
        """Says why a smaller batch with more accumulation would change the result. With no text, it might not."""

    def undo_split(self, why: str) -> None:
        """Has the trial run again with the batch size that was asked for."""

    def set_midway(self, is_midway: bool) -> None:
        """Records whether an exit would now cut the training short."""
        self.is_midway = is_midway

    @property
    def in_child_process(self) -> bool:
        """Check this before taking the lock, which a child may have inherited in a locked state."""
        return os.getpid() != self._pid

    @property
    def has_stepped_since_score(self) -> bool:
        return self._scored_at != (self.position, self.memory.counts["update"])

    @property
    def value_without_baseline(self) -> float | None:
        """The trial's value, if it first scored the untrained model. The server would take that for a first epoch."""
        return None if self.length or self._progress.baseline is None else self._progress.value

    def start(self, length: int | None, checkpointer: Checkpointer | None) -> int:
        if length:
            self.declare_length(length)
        self.checkpointer = checkpointer and Checkpointer(**checkpointer.parts, reporter=self)
        return 0

    def declare_length(self, length: int) -> None:
        if self.in_child_process:
            return
        with self._lock:
            if self.length is not None:
                raise InputError("A trial has one `steps` or one `fit`; use `range` or `sweepd.fit` for the other.")
            self.length, self.position = length, 0
            self.set_midway(True)

    def report(self, metrics: Mapping[str, float], step: int, position: float) -> None:
        self.position = position
        self.record(metrics, step, stops_on_nan=False)  # the trainer stops by itself, with a diagnosis

    def log(self, metrics: Mapping[str, float], step: int | None) -> None:
        """Records metrics from the user's own loop, and infers the position from them if no length is declared."""
        if self._is_ignored():
            return
        with self._lock:
            if self.length is None:
                epoch = metrics["epoch"] if 0 <= metrics.get("epoch", math.nan) < 1e30 else None
                is_untrained = step == 0 and epoch is None and self.memory.counts["update"] <= 1
                value = metrics.get(self.metric)
                self.position = self._progress.advance(value, epoch=epoch, step=step, is_untrained=is_untrained)
            self.count_step("report")
            self.record(metrics, step)

    def record(self, metrics: Mapping[str, float], step: int | None, *, stops_on_nan: bool = True) -> None:
        """Records metrics at the current position. A trial that has been stopped records nothing more."""
        if self._is_ignored():
            return
        with self._lock:
            if self.stopped() or self._is_muted:
                return
            if self.is_lost:  # finite values are of steps that were held back
                metrics, stops_on_nan = {name: it for name, it in metrics.items() if not math.isfinite(it)}, False
            replaced = self._take_over(metrics) if self._observed else []
            report = self._next_report(self._with_steps(metrics, step), replaced)
            if scored := report.values.get(self.metric):
                self.scores += 1
                self._scored_at = self.position, self.memory.counts["update"]
                self.on_score(scored[1], scored[0])
            non_finite = self._watch.non_finite(report)
            is_due = not (non_finite or self.is_lost) and self._watch.verdict_due(report)
            self.send(report, verdict_due=is_due and not self.defers_verdicts)
            if self.defers_verdicts:
                self._is_verdict_due, self._non_finite = self._is_verdict_due or is_due, non_finite
            elif non_finite and stops_on_nan:
                self.finish(non_finite)
            if scored and report.position == report.length and self.is_midway:
                self.set_midway(False)

    def ask_for_verdict(self) -> Outcome | None:
        """Returns how the sweep would have the trial end, if that is now. With `defers_verdicts`, that is advice."""
        with self._lock:
            if self._is_verdict_due and not self._non_finite:
                self._is_verdict_due = False
                self.send(self._next_report({}), verdict_due=True)
            return self._non_finite or self.advice()

    def advice(self) -> Outcome | None:
        return None

    def record_observed(self, metrics: Mapping[str, float], step: int) -> None:
        """Records what the hook has measured, under the names that the training does not report itself."""
        with self._lock:
            taken = self._last_steps.keys() - self._observed | {self.metric}
            values = {name: (step, value) for name, value in metrics.items() if name not in taken}
            if values and not (self._is_muted or self.stopped()) and len(self._last_steps) < MAX_METRIC_NAMES - 2:
                self._observed |= values.keys()
                self._last_steps |= dict.fromkeys(values, step)
                self.send(self._next_report(values), verdict_due=False)

    def note(self, kind: str, message: str) -> None:
        self.annotate(Findings(notes=[Note(kind=kind, message=message)]))

    def describe(self, metadata: Mapping[str, Any] = {}, user_attrs: Mapping[str, str] = {}) -> None:
        """Records a name, description, tags or notes, and user attributes as JSON text."""
        self._user_attrs |= user_attrs.keys()
        if len(self._user_attrs) > MAX_USER_ATTRS:
            raise InputError(f"A trial may have {MAX_USER_ATTRS} user attributes; put a series in one list.")
        self.annotate(Findings(metadata=checked(metadata).model_dump(exclude_unset=True), user_attrs={**user_attrs}))

    def take_remarks(self, event: Mapping[str, Any]) -> None:
        """As `describe`, for an event from a script or from W&B's stand-in, where a refusal must not end the trial."""
        if "note" in event:
            self.note(*event["note"])
        if "metadata" in event or "user_attrs" in event:
            try:
                self.describe(event.get("metadata", {}), event.get("user_attrs", {}))
            except (InputError, ValueError) as error:
                self.note("metadata_dropped", str(error))

    def note_restarts(self) -> None:
        """Warns if a function that returned no value trained several times, as in cross-validation."""
        trainings = max(self._progress.restarts + 1 if self._progress.ends_in_a_run else 0, self.trainings)
        if trainings > 1:
            self.note(DOUBTFUL_SCORE, restarted_message(self.metric, trainings))

    def count_step(self, kind: str) -> None:
        """Sends a heartbeat, and now and then a report of memory use."""
        if self.in_child_process:
            return
        self.heartbeat()
        with self._lock:
            if not self._is_muted and (self.memory.count(kind) or time.monotonic() > self._memory_due):
                self.report_memory()

    def count_fused_steps(self, count: int) -> None:
        self.memory.counts["update"] += count - 1
        self.count_step("update")

    def report_memory(self) -> None:
        with self._lock:
            self._memory_due = time.monotonic() + MEMORY_SECONDS
            values = {name: (self.memory.steps, value) for name, value in self.memory.metrics().items()}
            self.send(self._next_report(values), verdict_due=False)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy, because other threads go on reporting while the checkpoint is written."""
        with self._lock:
            return {
                "position": self.position,
                "length": self.length,
                "serial": self._serial,
                "seconds": time.monotonic() - self._began,
                "last_steps": dict(self._last_steps),
                "observed": sorted(self._observed),
                "watch": self._watch.state_dict(),
                "steps": dict(self.memory.counts),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self.length = self.length or state["length"]  # a framework declares its length only later
            if state["length"] != self.length:
                raise ValueError(f"the training was {state['length']:,} long, and is now {self.length:,}")
            self.position, self._serial, self._last_steps = state["position"], state["serial"], state["last_steps"]
            self._began = time.monotonic() - state.get("seconds", 0)
            self._watch.load_state_dict(state["watch"])
            self.memory.counts.update(state["steps"])
            self._observed, self.resumed_steps = set(state.get("observed", ())), state["steps"].get("update", 0)
            self.memory.steps = max(state["steps"].values(), default=0)
            self._is_muted = False
            self.set_midway(True)

    def fork_from(self, state: Mapping[str, Any]) -> None:
        """A fork has its own length, clock and curves, which begin at its parent's steps."""
        self._last_steps, self._is_muted = dict(state["last_steps"]), False
        self._observed, self.resumed_steps = set(state.get("observed", ())), state["steps"].get("update", 0)
        self.memory.counts.update(state["steps"])
        self.memory.steps = max(state["steps"].values(), default=0)

    def _take_over(self, metrics: Mapping[str, float]) -> list[str]:
        names = sorted(self._observed.intersection(metrics))
        for name in names:
            self._observed.remove(name)
            del self._last_steps[name]
        return names

    def _with_steps(self, metrics: Mapping[str, float], step: int | None) -> dict[str, tuple[int, float]]:
        if len(self._last_steps) + len(set(metrics).difference(self._last_steps)) > MAX_METRIC_NAMES:
            raise InputError(f"A trial may report {MAX_METRIC_NAMES:,} names; keep the step out of the name.")
        current = int(self.position) - 1 if self.length else 0
        for name in metrics:
            self._last_steps[name] = max(current, self._last_steps.get(name, -1) + 1) if step is None else step
        return {name: (self._last_steps[name], value) for name, value in metrics.items()}

    def _next_report(self, values: dict[str, tuple[int, float]], replaced: Sequence[str] = ()) -> Report:
        serial, self._serial, seconds = self._serial, self._serial + 1, time.monotonic() - self._began
        place = {"position": self.position, "length": self.length, "serial": serial, "seconds": seconds}
        return Report(values=values, replaces=replaced, **place)

    def _is_ignored(self) -> bool:
        """Says whether this is a child process, and tells each child once that its reports do not count."""
        if (pid := os.getpid()) not in (self._pid, self._warned_pid):
            self._warned_pid = pid
            advice = "pass the values to the trial's own process, and report them there"
            print(f"[sweepd] The reports of a forked process do not count; {advice}.", file=sys.stderr)
        return pid != self._pid
