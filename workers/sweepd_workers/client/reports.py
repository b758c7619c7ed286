"""Sends one attempt's reports, output and result to the server, from a thread whose requests are its heartbeat."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from sweepd.connection import Connection, persist
from sweepd.divergence import BASELINE, MAX_PATIENCE
from sweepd.errors import InputError, Refused, Unavailable
from sweepd.findings import Findings, Note
from sweepd.protocol import (
    HEARTBEAT_SECONDS,
    MAX_FINDINGS_PER_BATCH,
    MAX_LOG_PER_BATCH,
    MAX_POINTS_PER_BATCH,
    MAX_REPORTS_PER_BATCH,
    Assignment,
    Batch,
    Finish,
    Receipt,
    Report,
    Verdict,
)
from sweepd_workers.machine.devices import DeviceMonitor

log = logging.getLogger(__name__)

MAX_BUFFERED_POINTS = 200_000  # a guess
BATCH_SECONDS = 0.5  # how long reports collect before they are sent; a guess


class _Point(NamedTuple):
    report: int  # its index in the buffer
    value: float
    segment: tuple[int, bool, bool]  # the decisions before it, whether its length is unknown, whether it is at 0


class ReportBuffer:
    """Unsent reports. When full it downsamples the curves, but keeps each point that a value or decision can need."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._reports: deque[Report] = deque()
        self._decision_serials: set[int] = set()  # serials
        self._points = 0
        self._bound = MAX_BUFFERED_POINTS

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def first_serial(self) -> float:
        return self._reports[0].serial if self._reports else math.inf

    @property
    def fills_a_batch(self) -> bool:
        return len(self._reports) >= MAX_REPORTS_PER_BATCH or self._points >= MAX_POINTS_PER_BATCH // 2

    def add(self, report: Report, *, needs_decision: bool = False) -> bool:
        """Returns whether points had to be dropped to make room."""
        self._reports.append(report)
        self._points += _point_count(report)
        if needs_decision:
            self._decision_serials.add(report.serial)
        if self._points <= self._bound:
            return False
        before = math.inf
        while MAX_BUFFERED_POINTS * 3 // 4 < self._points < before:
            before = self._points
            self._downsample()
        self._bound = max(MAX_BUFFERED_POINTS, self._points * 4 // 3)  # the bound yields to points that must be kept
        return True

    def take_batch(self) -> list[Report]:
        taken: list[Report] = []
        before = self._points
        while (
            self._reports and len(taken) < MAX_REPORTS_PER_BATCH and before - self._points < MAX_POINTS_PER_BATCH // 2
        ):
            taken.append(self._reports.popleft())
            self._points -= _point_count(taken[-1])
        return taken

    def _downsample(self) -> None:
        """Halves each curve. The metric and the loss are left whole until they fill a large share of the buffer."""
        protected = dict.fromkeys(["loss", BASELINE], MAX_BUFFERED_POINTS // 10) | {
            self._metric: MAX_BUFFERED_POINTS // 2
        }
        kept: defaultdict[int, set[str]] = defaultdict(set)
        for name, curve in self._curves().items():
            if name not in protected:
                points = [curve[0], *curve[::-2]]
            else:
                points = curve if len(curve) <= protected[name] else list(_halve_keeping_extremes(curve))
            non_finite = [point for point in curve if not math.isfinite(point.value)]
            for point in (*points, *non_finite[:1], *non_finite[-1:]):
                kept[point.report].add(name)
        last = len(self._reports) - 1  # always kept, since it has the trial's position
        reports = ((at, it) for at, it in enumerate(self._reports) if at in kept or at == last or it.replaces)
        self._reports = deque(_only(report, kept[index]) for index, report in reports)
        self._points = sum(map(_point_count, self._reports))

    def _curves(self) -> dict[str, list[_Point]]:
        curves, decisions = defaultdict(list), 0
        for index, report in enumerate(self._reports):
            segment = decisions, report.length is None, report.position == 0
            for name, (_, value) in report.values.items():
                curves[name].append(_Point(index, value, segment))
            decisions += report.serial in self._decision_serials
        return curves


def _halve_keeping_extremes(curve: list[_Point]) -> Iterator[_Point]:
    """Keeps each segment's extremes, for `summary: best`, and both of its ends, where divergence is judged.

    Of every other pair it keeps the lower point, since spikes that became neighbours would look like a divergence.
    """
    for _, group in groupby(curve, key=lambda point: point.segment):
        points = list(group)
        yield from points[:MAX_PATIENCE] + points[-MAX_PATIENCE:]
        if finite := [point for point in points if math.isfinite(point.value)]:
            yield from (min(finite, key=_value), max(finite, key=_value))
        yield from (min(finite[start : start + 2], key=_value) for start in range(0, len(finite), 2))


def _value(point: _Point) -> float:
    return point.value


def _only(report: Report, names: set[str]) -> Report:
    if len(names) == len(report.values):
        return report
    return report.model_copy(update={"values": {name: it for name, it in report.values.items() if name in names}})


def _point_count(report: Report) -> int:
    return len(report.values) or 1


class ReportSender:
    def __init__(self, connection: Connection, assignment: Assignment, devices: DeviceMonitor) -> None:
        self.were_files_refused = False
        self.refusal: str | None = None  # why the server accepts nothing more from this attempt
        self.stop: Verdict | None = None  # the server's decision to end the trial
        self.must_pause = self.can_pause = self.is_out_of_time = False
        self.start_seconds: float | None = None
        self.began = time.monotonic()
        self.deliveries = 0
        self.timeout = max(assignment.lease_seconds / 3, 1)  # so that a dropped request does not cost the lease
        self.on_answer: Callable[[int], None] = lambda question: None
        self._own_seconds: Callable[[], float] | None = None
        self._last_write, self._share = (0.0, 0.0), 1.0  # by the clock, and by `_own_seconds`
        self._connection = connection
        self._token = assignment.token
        self._heartbeat = min(assignment.lease_seconds / 4, HEARTBEAT_SECONDS)
        self._devices = devices
        self._sent_device = devices.latest
        self._sequence = 0
        self._poll_interval = 0.0
        self._changed = threading.Condition()
        self._reports = ReportBuffer(assignment.rules.metric.name)
        self._in_flight = math.inf  # the first serial of the batch that is being sent
        self._findings: list[Findings] = []
        self._log = ""
        self._question = 0  # the number of the trial's pending request for a decision
        self._flush_requested = False
        self._finish: Finish | None = None
        self._thread = threading.Thread(target=self._run, name="report-sender", daemon=True)
        self._thread.start()

    def share_time(self, own_seconds: Callable[[], float]) -> None:
        """For a member of a fused group. `own_seconds` is a clock that counts only its share of the time."""
        self._last_write, self._own_seconds = (time.monotonic(), own_seconds()), own_seconds

    def add_report(self, report: Report, question: int | None) -> None:
        with self._changed:
            if self._reports.add(report, needs_decision=bool(question)):
                why = "Reports came faster than the server took them, so its curves have been thinned in places."
                self.add_note("reports_thinned", why)
            if question:
                self._question = question
                self._changed.notify_all()

    def add_findings(self, findings: Findings) -> None:
        with self._changed:
            last = self._findings[-1] if self._findings else None
            if last and findings.suggested and last.suggested:  # or an objective's would need many batches
                self._findings[-1] = last.model_copy(update={"suggested": last.suggested | findings.suggested})
            else:
                self._findings.append(findings)

    def add_log(self, text: str) -> None:
        with self._changed:
            self._log += text

    def add_note(self, kind: str, message: str) -> None:
        note = Findings(notes=[Note(kind=kind, message=message)])
        with self._changed:
            self._findings = [each for each in self._findings if [other.kind for other in each.notes] != [kind]]
            self._findings.append(note)

    def flush_reports(self, serial: int) -> None:
        """Waits until every report before `serial` is stored. Raises `Unavailable` if that takes over a second."""
        with self._changed:
            self._flush_requested = True
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: min(self._in_flight, self._reports.first_serial) >= serial, 1):
                raise Unavailable("The reports before it have not reached the server.")

    def finish(self, message: Finish) -> None:
        """Queues the attempt's last message, which is sent after everything else."""
        with self._changed:
            self._finish = message
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Returns whether the server has received everything, or has refused the attempt."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while isinstance(message := self._next_message(), tuple):
                batch, question = message
                receipt = self._connection.parse(Receipt, self._deliver("/worker/report", batch))
                decision, self._poll_interval = receipt.stop, min(receipt.pace, self.timeout)
                self.is_out_of_time |= receipt.is_out_of_time
                self.must_pause = decision is not None and decision.state == "paused"
                self.stop = None if self.must_pause else decision
                with self._changed:
                    self._in_flight = math.inf
                    self._changed.notify_all()
                if question or decision:
                    self.on_answer(question)
            self._deliver_result(message)
        except InputError as error:
            self.refusal = str(error)

    def _next_message(self) -> tuple[Batch, int] | Finish:
        """Waits until there is something to send, or a heartbeat is due."""
        heartbeat_at = time.monotonic() + self._heartbeat
        with self._changed:
            while not (self._question or self._finish or self._flush_requested or self._reports.fills_a_batch):
                self._changed.wait(max(min(BATCH_SECONDS / self._share, self._heartbeat), self._poll_interval))
                if self._has_unsent() or time.monotonic() >= heartbeat_at:
                    break
            self._in_flight, self._flush_requested = self._reports.first_serial, False
            reports = self._reports.take_batch()
            text, self._log = self._log[:MAX_LOG_PER_BATCH], self._log[MAX_LOG_PER_BATCH:]
            findings, self._findings = self._findings[:MAX_FINDINGS_PER_BATCH], self._findings[MAX_FINDINGS_PER_BATCH:]
            # A question goes with the batch that holds the last report before it.
            question, self._question = (0, self._question) if self._reports else (self._question, 0)
            finish = None if question or self._has_unsent() else self._finish
        self._sequence += 1
        if self._own_seconds:
            before, self._last_write = self._last_write, (time.monotonic(), self._own_seconds())
            wall, own = (max(now - then, 1e-9) for now, then in zip(self._last_write, before, strict=True))
            self._share = min(own / wall, 1)
        write = {
            "share": self._share,
            "token": self._token,
            "sequence": self._sequence,
            "acknowledged": self._sequence - 1,
            "start_seconds": self.start_seconds,
            "heartbeat_seconds": max(self._heartbeat, self._poll_interval),
        }
        content = {**write, "reports": reports, "log": text, "findings": findings}
        if finish:
            return finish.model_copy(update=content)
        status: dict[str, object] = {"can_pause": self.can_pause, "verdict_due": bool(question)}
        if self._devices.latest is not self._sent_device:
            status["device"] = self._sent_device = self._devices.latest
        return Batch.model_validate(content | status), question

    def _has_unsent(self) -> bool:
        return bool(self._reports or self._findings or self._log)

    def _deliver_result(self, finish: Finish) -> None:
        try:
            self._deliver("/worker/finish", finish)
        except Refused as error:
            if error.status == 409:
                raise
            log.warning("The server did not take the trial's files, so its result goes without them: %s", error)
            self.were_files_refused = True
            self._deliver(
                "/worker/finish", finish.model_copy(update={"files": None, "weights": None, "checkpoint": None})
            )

    def _deliver(self, path: str, message: Batch | Finish) -> bytes:
        def should_retry(error: Unavailable, seconds: float) -> bool:
            if not seconds:
                log.warning("%s The trial goes on, and its reports are kept.", error)
            return True

        answer = persist(
            lambda: self._connection.request("POST", path, message, self.timeout),
            should_retry,
            longest_pause=self._heartbeat,
        )
        self.deliveries += 1
        return answer
