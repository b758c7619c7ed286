"""Monitors a trial's process: forwards its reports to the server, returns the decisions, and enforces its limits."""

import logging
import math
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from sweepd.findings import DOUBTFUL_SCORE
from sweepd.lifecycle import Shutdown
from sweepd.memory import CURVES as MEMORY_CURVES
from sweepd.protocol import Outcome, Report
from sweepd_workers.channel import STACK_SIGNAL, FromTrial, Requeue, Task, ToTrial
from sweepd_workers.client.files import FileTransfer
from sweepd_workers.client.reports import ReportSender
from sweepd_workers.monitor.group import Member
from sweepd_workers.monitor.host_memory import MemoryGuard
from sweepd_workers.monitor.launcher import RunningTrial
from sweepd_workers.monitor.stalls import StallDetector
from sweepd_workers.outcomes import (
    UNANNOUNCED_EXIT,
    diagnosed,
    fatal_signal,
    outcome_of_child,
    outcome_of_silence,
    with_crash_site,
)
from sweepd_workers.outputs import Printout

log = logging.getLogger(__name__)

# These times are guesses.
UNWIND_SECONDS = 30  # for `finally` blocks and exit handlers, once a trial has its outcome
ABANDON_SECONDS = 2  # the same, for a trial whose result is not wanted
TIME_UP_SECONDS = 60  # for a trial that is out of time to notice, and to save its weights
STACK_SECONDS = 0.5  # for a hung trial to print its stacks
POLL_SECONDS = 0.1


class TrialMonitor:
    def __init__(
        self,
        process: RunningTrial | Member,
        task: Task,
        sender: ReportSender,
        files: FileTransfer,
        shutdown: Shutdown,
        grace: float,
    ) -> None:
        self.split_obstacle: str | None = None  # empty if it has a loop of its own, and no obstacle is known
        self.has_own_ending = False  # the trial has sent one, and so its process did not just die or get killed
        self.on_report: Callable[[Report], None] = lambda report: None
        self._process = process
        self._group = process.group if isinstance(process, Member) else None
        self._task = task
        self._sender = sender
        self._files = files
        self._shutdown = shutdown
        self._grace = grace
        self._stalls = self._group.stalls if self._group else StallDetector(task.assignment.stall_timeout)
        self._memory = MemoryGuard(task.assignment.resources.host_memory)
        self._output = Printout()
        self._ending: Outcome | Requeue | None = None
        self._deadline = math.inf
        self._next_check = self._frozen_sent = 0.0
        self._began = time.monotonic()  # moved back by the time of earlier attempts, once a report gives it
        self._time_up: str | None = None  # the sweep file's key whose time has run out
        self._is_suspending = self._has_hung = False
        self._has_metric = self._is_at_end = self._is_leaving = False
        self._is_midway: bool | None = None  # None if it has announced no length
        sender.on_answer = self._answer

    def run(self) -> Outcome | Requeue:
        process = self._process
        while True:
            sources: list[Any] = [process.lifeline, process.log, *([] if process.channel.closed else [process.channel])]
            ready = select.select(sources, [], [], POLL_SECONDS * (1 if process.is_eldest else process.trials**0.5))[0]
            if self._read_output():
                self._stalls.record_progress()
            self._read_messages()
            if self._is_leaving or (process.lifeline in ready and not process.read_supervisor()):
                break
            if time.monotonic() >= self._next_check:
                self._next_check = time.monotonic() + POLL_SECONDS / 2
                self._check_health()
                self._enforce_stops()
        while self._read_output() | self._read_messages():
            pass
        self._sender.add_log(self._output.rest())
        return self._conclude()

    def _conclude(self) -> Outcome | Requeue:
        exit_code = self._process.exit_code
        if self._has_hung:
            return diagnosed("hung", self._stalls.diagnose(self._output.recent, self._task.working_folder))
        ending = self._ending if isinstance(self._ending, Outcome) else self._server_outcome() or self._ending
        if ending is None and exit_code in (-signal.SIGTERM, None):
            self._shutdown.wait(0.5)  # when a whole job is signalled, the trial may get the signal first
        if ending is None and (self._shutdown.requested or self._sender.refusal):
            return Requeue()
        if self._time_up and (ending is None or getattr(ending, "state", None) == "completed"):
            return self._out_of_time(ending if isinstance(ending, Outcome) else Outcome(state="completed"))
        ending = ending or self._outcome_of_exit(exit_code)
        if isinstance(ending, Outcome):
            if fatal_signal(ending) == signal.SIGKILL and (diagnosis := self._memory.after_sigkill()):
                return diagnosed("oom", diagnosis)
            has_no_value = ending.state == "completed" and ending.value is None and not self._has_metric
            if ending.state == "failed" or has_no_value:
                return outcome_of_child(self._output.recent) or ending
            return with_crash_site(ending, self._output.recent, self._task)
        return ending

    def _outcome_of_exit(self, exit_code: int | None) -> Outcome:
        outcome = outcome_of_silence(exit_code, is_midway=bool(self._is_midway))
        if outcome.state == "completed" and self._is_midway is None:
            self._sender.add_note(DOUBTFUL_SCORE, UNANNOUNCED_EXIT)
        return outcome

    def _out_of_time(self, outcome: Outcome) -> Outcome:
        assignment = self._task.assignment
        if not (self._has_metric or assignment.checkpoint) and outcome.value is None:
            finding = f"It had given no `{assignment.rules.metric.name}` when `{self._time_up}` ran out"
            advice = "raise that, evaluate sooner, or check the metric's name"
            return Outcome(state="failed", reason=f"{finding}; {advice}.")
        if self._sender.is_out_of_time:
            message = "It was still training when `budget.time` ran out, and its value is where it then stood."
            self._sender.add_note("cut_short", f"{message} To give each trial the same time, set `resources.time`.")
        return outcome.model_copy(update={"is_cut_short": self._sender.is_out_of_time})

    def _answer(self, question: int) -> None:
        verdict = Outcome.model_validate(self._sender.stop.model_dump()) if self._sender.stop else None
        advice = verdict if self._task.assignment.is_objective else None
        answer = ToTrial(answers=question, stop=self._server_outcome(), advice=advice, pause=self._sender.must_pause)
        self._process.channel.send(answer)

    def _server_outcome(self) -> Outcome | None:
        """An Optuna objective decides for itself whether it is pruned."""
        is_binding = self._sender.stop and not self._task.assignment.is_objective
        return Outcome.model_validate(self._sender.stop, from_attributes=True) if is_binding else None

    def _read_output(self) -> bool:
        try:
            data = os.read(self._process.log, 1 << 16)
        except BlockingIOError:
            return False
        self._sender.add_log(self._output.add(data))
        return bool(data)

    def _read_messages(self) -> bool:
        lines = self._process.channel.receive()
        for line in lines or ():
            try:
                self._handle(FromTrial.model_validate_json(line))
            except ValidationError:  # the user's code wrote to the descriptor, or a signal handler did in mid-line
                self._sender.add_log("[sweepd] A garbled report was dropped.\n")
        return lines is not None

    def _handle(self, message: FromTrial) -> None:
        if not (message.report and message.report.values.keys() <= {*MEMORY_CURVES}):  # these come on a timer
            self._stalls.record_progress()
        if message.report:
            self._handle_report(message.report, message.question)
        if message.findings:
            self._sender.add_findings(message.findings)
        if message.snapshot:
            self._files.queue_checkpoint(message.snapshot)
        if message.can_save is not None:
            self._sender.can_pause = message.can_save
        if message.split_obstacle is not None:
            self.split_obstacle = self.split_obstacle or message.split_obstacle
        if message.is_midway is not None:
            self._is_midway = message.is_midway
        if message.outcome or message.requeue:
            self.has_own_ending = True
            self._process.on_ending()
        if message.group and self._group:
            self._group.hear(message.group)
        self._is_leaving |= message.is_leaving
        if message.has_started:
            self._sender.start_seconds = time.monotonic() - self._sender.began
        if (outcome := message.outcome) and self._shutdown.requested and not self._is_trustworthy(outcome):
            self._ending = self._ending or Requeue()
        elif outcome and outcome.diagnosis and getattr(self._ending, "state", None) == outcome.state:
            self._ending = outcome
        else:
            self._ending = self._ending or outcome or message.requeue

    def _handle_report(self, report: Report, question: int | None) -> None:
        self._sender.add_report(report, question)
        self._memory.record_report(report)
        self.on_report(report)
        self._began = min(self._began, time.monotonic() - report.seconds)
        self._has_metric |= self._task.assignment.rules.metric.name in report.values
        self._is_at_end = report.position == report.length

    def _is_trustworthy(self, outcome: Outcome) -> bool:
        """While the worker is stopping, a result may be partial, and an error may come from the same signal."""
        return self._is_at_end if outcome.state == "completed" else outcome.state in ("pruned", "diverged", "nan")

    def _check_health(self) -> None:
        if self._has_hung or self._ending:
            return
        if diagnosis := self._memory.check(self._process.supervisor):
            self._ending, self._deadline = diagnosed("oom", diagnosis), 0
        elif self._stalls.has_stalled() and not (self._is_suspending or self._server_outcome()):
            self._has_hung, self._deadline = True, time.monotonic() + STACK_SECONDS
            self._sender.add_log("\n[sweepd] The trial has made no progress. The stacks of its threads follow.\n")
            self._output.recent = ""
            self._process.signal(STACK_SIGNAL)

    def _enforce_stops(self) -> None:
        now, channel = time.monotonic(), self._process.channel
        turns = self._process.trials  # the members of a fused group take theirs one after another
        if self._files.refusal:
            channel.send(ToTrial(no_saving=self._files.refusal))
            self._files.refusal = None
        if self._sender.can_pause and self._stalls.frozen_seconds > self._frozen_sent:
            self._frozen_sent = self._stalls.frozen_seconds
            channel.send(ToTrial(frozen_seconds=self._frozen_sent))
        if (self._shutdown.requested or self._sender.refusal) and not self._is_suspending:
            self._is_suspending = True
            if not self._sender.refusal:
                log.info("Stopping, once the trial has been requeued. A second signal stops at once.")
            saves = self._sender.can_pause and not self._sender.refusal
            to_abandon = max(min(ABANDON_SECONDS * turns, self._grace), ABANDON_SECONDS)
            self._deadline = min(self._deadline, now + (self._grace if saves else to_abandon))
            refusal = self._sender.refusal
            channel.send(ToTrial(stop=Outcome(state="failed", reason=refusal)) if refusal else ToTrial(suspend=True))
        is_over_limit = self._stalls.awake_since(self._began) >= (self._task.assignment.resources.time or math.inf)
        if (is_over_limit or self._sender.is_out_of_time) and not (self._time_up or self._ending):
            self._time_up = "resources.time" if is_over_limit else "budget.time"
            self._sender.add_log(f"\n[sweepd] `{self._time_up}` has run out, so the trial is stopped.\n")
            self._deadline = min(self._deadline, now + TIME_UP_SECONDS * turns)
            channel.send(ToTrial(is_out_of_time=True))
        if self._ending or self._server_outcome():
            is_unwanted = isinstance(self._ending, Requeue) and not self._ending.pauses
            self._deadline = min(self._deadline, now + (ABANDON_SECONDS if is_unwanted else UNWIND_SECONDS) * turns)
        if now >= self._deadline:
            self._process.kill()
