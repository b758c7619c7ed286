"""Follows a trial's process to its end, passing its reports up and the server's verdicts down."""

import math
import os
import select
import signal
import time
from typing import Any

from pydantic import ValidationError

from sweepd.protocol import Outcome
from sweepd.shutdown import Shutdown
from sweepd_workers.channel import FromTrial, ToTrial
from sweepd_workers.launcher import TrialProcess
from sweepd_workers.outcomes import outcome_of_child, outcome_of_exit
from sweepd_workers.output import Output
from sweepd_workers.uplink import Uplink

UNWIND_SECONDS = 30  # for `finally` blocks and exit handlers, once a trial has its outcome
ABANDON_SECONDS = 2  # the same, for one whose result is no longer wanted


class Relay:
    def __init__(self, process: TrialProcess, uplink: Uplink, shutdown: Shutdown, metric: str) -> None:
        self._process = process
        self._uplink = uplink
        self._shutdown = shutdown
        self._metric = metric
        self._reported: set[str] = set()
        self._output = Output()
        self._outcome: Outcome | None = None
        self._deadline = math.inf
        self._abandoned = False
        uplink.on_answer = lambda question: process.channel.send(ToTrial(answers=question, stop=self._verdict()))

    def follow(self) -> Outcome | None:
        """The trial's outcome, or None if it was cut short and should run again."""
        process = self._process
        while True:
            sources: list[Any] = [
                process.lifeline,
                process.log,
                *([] if process.channel.closed else [process.channel]),
            ]
            ready = select.select(sources, [], [], 0.1)[0]
            self._read_output()
            self._read_messages()
            if process.lifeline in ready and not process.hear_supervisor():
                break
            self._enforce_stops()
        while self._read_output() | self._read_messages():
            pass
        self._uplink.add_log(self._output.rest())

        if process.exit_code in (-signal.SIGTERM, None):
            self._shutdown.wait(0.5)  # when a whole job is signalled, the trial may hear it before the worker
        outcome = self._outcome or self._verdict()
        if not outcome and (self._abandoned or self._shutdown.requested):
            return None
        outcome = outcome or outcome_of_exit(process.exit_code)
        has_no_value = outcome.state == "completed" and outcome.value is None and self._metric not in self._reported
        if outcome.state == "failed" or has_no_value:
            return outcome_of_child(self._output.recent) or outcome
        return outcome

    def _verdict(self) -> Outcome | None:
        verdict = self._uplink.verdict
        return Outcome(state=verdict.state, reason=verdict.reason) if verdict else None

    def _read_output(self) -> bool:
        try:
            data = os.read(self._process.log, 1 << 16)
        except BlockingIOError:
            return False
        self._uplink.add_log(self._output.add(data))
        return bool(data)

    def _read_messages(self) -> bool:
        lines = self._process.channel.receive()
        for line in lines or ():
            try:
                message = FromTrial.model_validate_json(line)
            except ValidationError:  # several of the trial's processes wrote at once
                self._uplink.add_log("[sweepd] A garbled report was dropped; report from one process only.\n")
                continue
            if message.report:
                self._uplink.add_report(message.report, message.question)
                self._reported.update(message.report.values)
            if message.findings:
                self._uplink.add_findings(message.findings)
            if message.outcome and not self._abandoned and (not self._outcome or message.outcome.diagnosis):
                self._outcome = message.outcome
        return lines is not None

    def _enforce_stops(self) -> None:
        now = time.monotonic()
        if (self._shutdown.requested or self._uplink.refusal) and not self._abandoned:
            self._abandoned = True
            self._deadline = min(self._deadline, now + ABANDON_SECONDS)
            reason = self._uplink.refusal or "The worker is stopping."
            self._process.channel.send(ToTrial(stop=Outcome(state="failed", reason=reason)))
        if self._outcome or self._uplink.verdict:
            self._deadline = min(self._deadline, now + UNWIND_SECONDS)
        if now >= self._deadline:
            self._process.kill()
