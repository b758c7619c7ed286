"""Carries one attempt's reports, output and result to the server, from a thread that is also its heartbeat."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable

from sweepd.connection import Connection
from sweepd.errors import InputError, Unavailable
from sweepd.findings import Findings
from sweepd.protocol import (
    MAX_FINDINGS_PER_BATCH,
    MAX_LOG_PER_BATCH,
    MAX_REPORTS_PER_BATCH,
    Assignment,
    Batch,
    Finish,
    Outcome,
    Receipt,
    Report,
    Verdict,
)

log = logging.getLogger(__name__)

BATCH_SECONDS = 0.5
HEARTBEAT_SECONDS = 2  # also how soon a silent trial hears that it was cancelled
MAX_POINTS_PER_BATCH = 10_000


def pause_before_retry(failures: int) -> float:
    """With jitter, so that a restarted server is not met by every worker at once."""
    return min(0.1 * 2.0 ** min(failures, 10), 3) * random.uniform(0.5, 1)


class Uplink:
    def __init__(self, connection: Connection, assignment: Assignment) -> None:
        self.refusal: str | None = None  # why the server takes no more from this attempt
        self.verdict: Verdict | None = None
        self.on_answer: Callable[[int], None] = lambda question: None
        self._connection = connection
        self._token = assignment.token
        self._heartbeat = min(assignment.lease_seconds / 4, HEARTBEAT_SECONDS)
        self._sequence = 0
        self._changed = threading.Condition()
        self._reports: deque[Report] = deque()
        self._findings: list[Findings] = []
        self._log = ""
        self._question = 0
        self._finishing = False
        self._outcome: Outcome | None = None
        self._thread = threading.Thread(target=self._run, name="uplink", daemon=True)
        self._thread.start()

    def add_report(self, report: Report, question: int | None) -> None:
        with self._changed:
            self._reports.append(report)
            if question:
                self._question = question
                self._changed.notify()

    def add_findings(self, findings: Findings) -> None:
        with self._changed:
            self._findings.append(findings)

    def add_log(self, text: str) -> None:
        with self._changed:
            self._log += text

    def finish(self, outcome: Outcome | None) -> None:
        """Send what is left, then the outcome; None hands the trial back."""
        with self._changed:
            self._finishing, self._outcome = True, outcome
            self._changed.notify()

    def wait(self, seconds: float) -> bool:
        """Whether the server has had everything, or has refused it."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while next_batch := self._next_batch():
                batch, question = next_batch
                self.verdict = Receipt.model_validate_json(self._deliver("/worker/report", batch)).stop
                if question or self.verdict:
                    self.on_answer(question)
            self._deliver(
                "/worker/finish",
                Finish(token=self._token, sequence=self._sequence + 1, outcome=self._outcome),
            )
        except InputError as error:
            self.refusal = str(error)

    def _next_batch(self) -> tuple[Batch, int] | None:
        """Waits until there is reason to send. None when only the outcome is left."""
        heartbeat_at = time.monotonic() + self._heartbeat
        with self._changed:
            while not (self._question or self._finishing or len(self._reports) >= MAX_REPORTS_PER_BATCH):
                self._changed.wait(min(BATCH_SECONDS, self._heartbeat))
                if self._has_news() or time.monotonic() >= heartbeat_at:
                    break
            if self._finishing and not self._has_news():
                return None
            reports: list[Report] = []
            points = 0
            while self._reports and len(reports) < MAX_REPORTS_PER_BATCH and points < MAX_POINTS_PER_BATCH:
                reports.append(self._reports.popleft())
                points += len(reports[-1].values)
            text, self._log = self._log[:MAX_LOG_PER_BATCH], self._log[MAX_LOG_PER_BATCH:]
            findings, self._findings = self._findings[:MAX_FINDINGS_PER_BATCH], self._findings[MAX_FINDINGS_PER_BATCH:]
            # A question goes with the batch that holds the last report before it.
            question, self._question = (0, self._question) if self._reports else (self._question, 0)
        self._sequence += 1
        batch = Batch(
            token=self._token,
            sequence=self._sequence,
            reports=reports,
            log=text,
            findings=findings,
            verdict_due=bool(question),
        )
        return batch, question

    def _has_news(self) -> bool:
        return bool(self._reports or self._findings or self._log)

    def _deliver(self, path: str, message: Batch | Finish) -> bytes:
        failures = 0
        while True:
            try:
                return self._connection.request("POST", path, message)
            except Unavailable as error:
                if not failures:
                    log.warning("%s The trial goes on, and its reports are kept.", error)
                failures += 1
                time.sleep(min(pause_before_retry(failures), self._heartbeat))
