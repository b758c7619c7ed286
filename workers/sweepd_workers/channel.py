"""What passes between a worker and its trial's process: a job, then lines of JSON over a socket."""

import os
import select
import signal
import socket
import threading
from array import array
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from sweepd.findings import Findings
from sweepd.protocol import Assignment, Message, Outcome, Report, StoredFile

# Asks faulthandler for the stacks, which needs no GIL. The user's code may well use SIGUSR1 and SIGUSR2.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 1) - 1
CUT_OFF_STATUS = 213  # the exit status of a trial that could not send its outcome, since its code closed the socket
NOT_FUSED = "not_fused"  # a kind of note


class GroupPlan(Message):
    """How a trial is to begin a fused group."""

    most: int
    measures: bool  # whether it has yet to find the fastest size
    watches_speed: bool
    free_memory: float  # bytes, of the host's


class GroupNews(Message):
    """From a group's first trial: at first the `size` that it asks for, and then who has joined."""

    size: int | None = None
    why: str | None = None  # for a size of 1
    members: list[int] = Field([])
    unlike: list[int] = Field([])  # the trials that could not join
    own_values: list[float] = Field([])  # its rates and the like, which members may differ in


class Task(Message):
    assignment: Assignment
    working_folder: Path
    output_folder: Path
    final_folder: Path  # where `output_folder` goes once the trial has ended
    staging: Path  # for checkpoints on their way
    left_out: list[str]
    laid_out_at: int = 0  # by the file system's clock, in nanoseconds
    preloaded_from: Path | None = None  # another copy of the code
    group_plan: GroupPlan | None = None
    has_neighbours: bool = False  # if it runs out of memory, it runs again alone

    def shortened_paths(self, text: str) -> str:
        """Removes the trial's folder from `text`, since its unique name would make one error look like many."""
        for folder in filter(None, [self.working_folder, self.preloaded_from]):
            text = text.replace(f"{folder}/", "").replace(str(folder), ".")
        return text

    @property
    def start_folder(self) -> Path:
        return self.working_folder / (self.assignment.cwd or "")

    @property
    def reports(self) -> Path:
        """The file that a script's calls of `sweepd.report` and `wandb.log` go to."""
        return self.staging / "reports"

    @property
    def resumed_state(self) -> Path:
        return self.staging / "resumed"

    @property
    def weights(self) -> Path:
        """The folder that a `WeightsKeeper` fills."""
        return self.staging / "weights"

    @property
    def weights_rules(self) -> dict[str, Any] | None:
        """The arguments of a `WeightsKeeper`, or None if the sweep keeps no weights."""
        assignment, metric = self.assignment, self.assignment.rules.metric
        rules = {"folder": str(self.weights), "goal": metric.goal, "summary": metric.summary}
        limits = {"max_size": assignment.checkpoints.max_size, "may_be_cut": assignment.resources.time is not None}
        return rules | limits if assignment.checkpoints.keep else None


class Job(Message):
    task: Task | None  # with None, the job only checks that the device works
    gpu_uuids: list[str]
    threads: int
    env: dict[str, str]
    spawn: bool  # start a new interpreter, where a fork would not do

    @property
    def device(self) -> str:
        return "cuda:0" if self.gpu_uuids else "cpu"


Version = tuple[int, ...]  # of a file on the worker's disk


class CopiedFile(Message):
    stored: StoredFile
    version: Version | None  # of the original; None if that could change with no sign


class SavedCheckpoint(Message):
    """A checkpoint on the worker's disk: `state`, and `trial.dir` as `files`."""

    step: int
    serial: int
    optimizer_steps: int | None = None
    is_last: bool = False  # it goes with the result, and is never resumed from
    folder: Path
    files: dict[str, CopiedFile] = Field({})


class Requeue(Message):
    """Asks the worker to requeue the trial."""

    why: str | None = None
    bad_checkpoint: bool = False
    pauses: bool = False
    needs_room: bool = False
    cannot_resume: bool = False
    batch_size: int | None = None
    split_obstacle: str | None = None
    max_group: int | None = None


class FromTrial(Message):
    """A message from the trial to its worker. An empty one is a heartbeat."""

    report: Report | None = None
    question: int | None = None  # the trial is waiting for a decision
    findings: Findings | None = None
    can_save: bool | None = None
    split_obstacle: str | None = None  # to a smaller batch with more accumulation; empty if none is known
    has_started: bool = False  # its code, data and checkpoint are loaded
    is_midway: bool | None = None  # a length has been declared, and not yet reached
    snapshot: SavedCheckpoint | None = None
    requeue: Requeue | None = None
    outcome: Outcome | None = None
    is_leaving: bool = False  # the trial has ended, and only the kernel's clean-up remains
    pid: int | None = None  # a rank's first message
    group: GroupNews | None = None


class ToTrial(Message):
    answers: int = 0
    stop: Outcome | None = None
    advice: Outcome | None = None  # in place of `stop`, for an Optuna objective
    suspend: bool = False  # save if possible, and requeue the trial
    pause: bool = False  # save, and stop only if that worked
    is_out_of_time: bool = False  # stop, and let the value stand
    no_saving: str | None = None
    frozen_seconds: float = 0  # of this attempt so far, in which the worker stood still
    new_member: Job | None = None  # it comes with the descriptors of that trial's socket and log
    is_group_whole: bool = False


class LineSocket:
    """One end of the socket. Any thread may send. A forked child inherits it, but can neither send nor receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.closed = False
        self.descriptors: deque[int] = deque()  # that have come with the lines
        self._socket = connection
        self._unfinished = self._held = b""
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._sending = threading.RLock()  # a signal handler may report too
        self._owner = os.getpid()
        self._opened_as = os.fstat(connection.fileno())

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_intact(self) -> bool:
        """False once the user's code has closed the descriptor, whose number another file may since have taken."""
        try:
            return os.path.samestat(self._opened_as, os.fstat(self.fileno()))
        except OSError:
            return False

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        self.send_line(message.model_dump_json().encode(), descriptors)

    def send_report(self, report: Report, *, can_wait: bool = False) -> None:
        """Sends `FromTrial(report=report)` without building that message. If it can wait, it goes with the next one."""
        line = b'{"report":%b}' % report.__pydantic_serializer__.to_json(report)
        if not can_wait:
            self.send_line(line)
            return
        with self._sending:
            self._held += line + b"\n"

    def send_line(self, line: bytes, descriptors: Sequence[int] = ()) -> None:
        if os.getpid() != self._owner:
            return
        try:
            with self._sending:
                if descriptors:
                    socket.send_fds(self._socket, [b" "], descriptors)
                held, self._held = self._held, b""
                self._socket.sendall(held + line + b"\n")
        except OSError:  # the other end is gone, which its supervisor sees
            pass

    def receive(self) -> list[bytes] | None:
        """Returns the lines that have arrived, or None if no data is waiting. One thread may call it at a time."""
        if os.getpid() != self._owner or not self._poll.poll(0):  # each report asks, and an exception is slower
            return None
        try:
            data, rights, *_ = self._socket.recvmsg(1 << 16, socket.CMSG_SPACE(64), socket.MSG_DONTWAIT)
            self.descriptors.extend(each for *_, packed in rights for each in array("i", packed))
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
