"""What passes between a worker and its trial's process: a job, then lines of JSON over a socket."""

import contextlib
import select
import socket
import threading
import time
from pathlib import Path

from sweepd.findings import Findings
from sweepd.protocol import Assignment, Message, Outcome, Report

VERDICT_SECONDS = 5  # then the trial goes on; a late verdict still stops it


class Task(Message):
    assignment: Assignment
    working_folder: Path
    output_folder: Path
    left_out: list[str]


class Job(Message):
    task: Task | None  # None only proves that the device works
    device: str
    threads: int
    env: dict[str, str]
    spawn: bool  # start a new interpreter, where a fork would not do


class FromTrial(Message):
    report: Report | None = None
    question: int | None = None  # the trial is waiting for a verdict
    findings: Findings | None = None
    outcome: Outcome | None = None


class ToTrial(Message):
    answers: int = 0
    stop: Outcome | None = None


class Lines:
    """One end of the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.closed = False
        self._socket = connection
        self._unfinished = b""
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        line = message.model_dump_json().encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):  # the other end is gone, which its supervisor sees
            self._socket.sendall(line)

    def receive(self) -> list[bytes] | None:
        """The lines that have arrived, or None if no data is waiting. Never blocks."""
        try:
            data = self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except ConnectionError:
            data = b""
        if not data:
            self.closed = True
            return None
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return lines

    def close(self) -> None:
        with self._sending:
            self._socket.close()


class WorkerLink:
    """The trial's end: the `Link` that its `Trial` reports through."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._asked = self._answered = 0
        self._outcome: Outcome | None = None

    def send(self, report: Report, *, verdict_due: bool) -> None:
        self._asked += verdict_due
        self._lines.send(FromTrial(report=report, question=self._asked if verdict_due else None))
        deadline = time.monotonic() + VERDICT_SECONDS
        while verdict_due and not (self.stopped() or self._answered >= self._asked or self._lines.closed):
            if not select.select([self._lines], [], [], max(deadline - time.monotonic(), 0))[0]:
                return

    def tell(self, findings: Findings) -> None:
        self._lines.send(FromTrial(findings=findings))

    def stopped(self) -> Outcome | None:
        for line in self._lines.receive() or ():
            message = ToTrial.model_validate_json(line)
            self._answered = max(self._answered, message.answers)
            if message.stop:
                self.stop(message.stop)
        return self._outcome

    def stop(self, outcome: Outcome) -> None:
        """The first outcome stands, whatever the code does as it unwinds."""
        if self._outcome is None or (outcome.diagnosis and outcome.state == self._outcome.state == "diverged"):
            self._outcome = outcome
            self._lines.send(FromTrial(outcome=outcome))
