"""The context of a trial that runs on a worker: it sends reports to the worker, and saves, pauses and resumes."""

import contextlib
import errno
import math
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweepd.context import Checkpointer, LoadMode, unpack_folder
from sweepd.errors import causes
from sweepd.findings import Findings
from sweepd.hook.weights import GUESSED_BYTES_PER_SECOND, WeightsKeeper, size_of
from sweepd.protocol import Outcome, Report
from sweepd.text import shortened
from sweepd.trial.reporter import SweepContext
from sweepd_workers.channel import CopiedFile, FromTrial, Job, LineSocket, Requeue, SavedCheckpoint, Task, ToTrial
from sweepd_workers.runtime.checkpoints import CheckpointTooLarge, Mirror, read_state, write_state

# All of these are guesses.
DECISION_SECONDS = 5  # after this the trial trains on; a late decision still stops it
HEARTBEAT_SECONDS = 0.05
SHORTEST_SAVE_INTERVAL, LONGEST_SAVE_INTERVAL = 1, 600  # seconds
SHARE_AT_RISK = 0.2  # how much of the time trained so far a crash may lose
SHARE_SPENT_SAVING = 0.02


class WorkerConnection:
    """The trial's end of its socket. Any thread may use it, and what one thread receives holds for all."""

    def __init__(self, lines: LineSocket) -> None:
        self.lines = lines
        self.can_save = self.is_requeued = False
        self.stops_on_time = True  # false for a script, whose runner chooses when to stop it
        # What the worker has said:
        self.must_suspend = self.must_pause = self.is_out_of_time = False
        self.saving_refused: str | None = None
        self.advice: Outcome | None = None
        self.frozen_seconds = 0.0
        self.new_members: deque[tuple[Job, int, int]] = deque()  # each with its socket and its log
        self.is_group_whole = False
        self._receiving = threading.RLock()  # also guards the outcome
        self._asked = self._answered = 0
        self._outcome: Outcome | None = None

    def ask(self, report: Report) -> None:
        """Sends a report, and waits briefly for the sweep's decision on it."""
        with self._receiving:  # or another thread could take the answer that this one waits for
            self._asked += 1
            self.lines.send(FromTrial(report=report, question=self._asked))
            deadline = time.monotonic() + DECISION_SECONDS
            while not (self.stopped() or self._answered >= self._asked or self.lines.closed):
                if not select.select([self.lines], [], [], max(deadline - time.monotonic(), 0))[0]:
                    return

    def stopped(self) -> Outcome | None:
        if self._receiving.acquire(blocking=False):  # else another thread is receiving for all
            try:
                self._receive()
            finally:
                self._receiving.release()
        return self._outcome

    def finish(self, outcome: Outcome, *, announced_as: Outcome | None = None) -> None:
        """Sends the trial's outcome. The first one stands, whatever the user's code does as it unwinds."""
        with self._receiving:
            if outcome.replaces(self._outcome):
                self._outcome = outcome
                self.lines.send(FromTrial(outcome=announced_as or outcome))

    def requeue(self, message: Requeue) -> None:
        """Stops with no result, so that the trial runs again."""
        reason = message.why or ("It is paused." if message.pauses else "The worker is stopping.")
        with self._receiving:
            if self._outcome is None:
                self.is_requeued, self._outcome = True, Outcome(state="failed", reason=reason)
                self.lines.send(FromTrial(requeue=message))

    def _receive(self) -> None:
        try:
            lines = self.lines.receive()
        except OSError:  # the user's code has closed the descriptor
            self.finish(Outcome(state="failed", reason="Its socket to the worker has been closed."))
            return
        for line in lines or ():
            message = ToTrial.model_validate_json(line)
            self._answered = max(self._answered, message.answers)
            self.must_suspend |= message.suspend
            self.must_pause |= message.pause
            self.is_out_of_time |= message.is_out_of_time
            self.saving_refused = self.saving_refused or message.no_saving
            self.frozen_seconds = max(self.frozen_seconds, message.frozen_seconds)
            self.advice = self.advice or message.advice
            self.is_group_whole |= message.is_group_whole
            if message.new_member:
                channel, log = self.lines.descriptors.popleft(), self.lines.descriptors.popleft()
                for descriptor in (channel, log):
                    os.set_inheritable(descriptor, False)
                self.new_members.append((message.new_member, channel, log))
            if message.stop:
                self.finish(message.stop)
        if self.must_suspend and not self.can_save:
            self.requeue(Requeue())
        if self.is_out_of_time and self.stops_on_time:
            self.finish(Outcome(state="completed", reason="Its time is up."))


class WorkerContext(SweepContext):
    """A child process may run on into the next step, but only the trial's own process saves and loads."""

    def __init__(self, task: Task, worker: WorkerConnection) -> None:
        super().__init__(task.assignment.rules, has_checkpoint=task.assignment.checkpoint is not None)
        self.worker = worker
        self.has_started, self.has_neighbours = False, task.has_neighbours
        self.fuse: Callable[[Any, Iterator[Any]], bool] | None = None
        self.peers = [self]  # the trials in this process
        if task.weights_rules and not task.assignment.command:
            self.keeper = WeightsKeeper(**task.weights_rules, note=self._warn, beat=self.heartbeat, owner=os.getpid())
        self._task, self.saves_last = task, task.assignment.saves_last
        self._mode: LoadMode = "fork" if task.assignment.is_forking else "resume"
        self.mirror = Mirror(task.output_folder, task.staging / "mirror", self.heartbeat)
        self.copy_files: Callable[[Path], dict[str, CopiedFile]] = self.mirror.copy_to
        self._last_heartbeat = -math.inf
        self._started_at = self._last_save = time.monotonic()
        self._save_seconds: float | None = None
        self._has_announced_start = self._is_save_optional = self._has_left_files_out = False
        self._has_given_up_saving = False

    def start(self, length: int | None, checkpointer: Checkpointer | None) -> int:
        super().start(length, checkpointer)
        if self.in_child_process:
            return 0
        self.has_started = True
        try:
            step = self._load() if self._task.assignment.checkpoint else 0
        except Exception as error:
            self.reject_checkpoint(self._explain(error))
            return 0
        self._started_at = self._last_save = time.monotonic()
        if checkpointer and not self._task.assignment.command:  # a script cannot be saved at will
            self.set_can_save(True)
            self._suspend_on_sigterm()
        return step

    def train_fused(self, trainer: Any, steps: Iterator[Any]) -> bool:
        return self.fuse is not None and not self.in_child_process and self.fuse(trainer, steps)

    def send(self, report: Report, *, verdict_due: bool) -> None:
        if verdict_due:
            self.worker.ask(report)
        else:  # each message wakes a thread of the worker, which adds up in a fused group
            self.worker.lines.send_report(report, can_wait=self.group_size > 1)

    def annotate(self, findings: Findings) -> None:
        self.worker.lines.send(FromTrial(findings=findings))

    def heartbeat(self) -> None:
        if (now := time.monotonic()) - self._last_heartbeat > HEARTBEAT_SECONDS * self.group_size:
            self._last_heartbeat = now
            self.worker.lines.send(FromTrial())

    def announce_start(self) -> None:
        self._has_announced_start = True
        self.worker.lines.send(FromTrial(has_started=True))

    def set_midway(self, is_midway: bool) -> None:
        super().set_midway(is_midway)
        self.worker.lines.send(FromTrial(is_midway=is_midway))

    def set_split_obstacle(self, why: str) -> None:
        self.worker.lines.send(FromTrial(split_obstacle=why))

    def undo_split(self, why: str) -> None:
        self.worker.requeue(Requeue(why=f"Its batches cannot be split, since {why}", split_obstacle=why))

    def stopped(self) -> Outcome | None:
        outcome = self.worker.stopped()
        self.will_resume = self.worker.is_requeued
        return outcome

    def advice(self) -> Outcome | None:
        self.worker.stopped()
        return self.worker.advice

    def finish(self, outcome: Outcome) -> None:
        self.worker.finish(outcome)

    def should_save(self, *, at_rung: bool) -> bool:
        worker = self.worker
        if not self._has_announced_start:  # `fit` has started its loaders only once it has made a step
            self.announce_start()
        if worker.stopped() or not worker.can_save or self.in_child_process:
            return False
        if worker.saving_refused:
            self.disable_checkpoints(worker.saving_refused)
            return False
        if worker.must_suspend:
            self._suspend_peers()
        self._is_save_optional = not (at_rung or worker.must_suspend or worker.must_pause)
        return not self._is_save_optional or time.monotonic() - self._last_save >= self._save_interval()

    def save(self, step: int) -> None:
        worker = self.worker
        if worker.stopped() or not worker.can_save:
            return
        is_saved = self._write(step)
        if worker.must_pause and is_saved:
            worker.requeue(Requeue(pauses=True))
        elif worker.must_pause and worker.can_save:
            self.disable_checkpoints("it could not be saved at a rung")
        if worker.must_suspend:
            worker.requeue(Requeue())

    def save_last(self, step: int) -> None:
        may_save = not (self.worker.stopped() or self._has_given_up_saving or self.worker.saving_refused)
        if self.saves_last and self.checkpointer and may_save and not self.in_child_process:
            self._is_save_optional = False
            self._write(step, is_last=True)

    def disable_checkpoints(self, why: str) -> None:
        if not self.in_child_process:
            self.set_can_save(False)
            self._has_given_up_saving = True
            self._warn("pausing_off", f"It trains on with no more checkpoints, so pausing is off: {why.rstrip('.')}.")

    def reject_checkpoint(self, why: str) -> None:
        """Requeues the trial, to run again from the checkpoint before this one. A fork has none, and fails."""
        checkpoint = self._task.assignment.checkpoint
        if checkpoint and checkpoint.parent is not None:
            finding = f"It could not go on from the checkpoint of trial {checkpoint.parent} ({why})"
            self.finish(Outcome(state="failed", reason=f"{finding}; fork it with other values, or with `--fresh`."))
            return
        why = f"The checkpoint at step {checkpoint.step if checkpoint else 0:,} cannot be loaded ({why})"
        self.worker.requeue(Requeue(why=why, bad_checkpoint=True))

    def _load(self) -> int:
        task, saved = self._task, read_state(self._task)
        (self.checkpointer or Checkpointer()).load(saved["parts"], self._mode)
        if self._mode == "resume" and (os.environ.get("RANK", "0") == "0" or task.assignment.processes == 1):
            unpack_folder(saved.get("weights", {}), task.weights)
        if task.assignment.processes == 1:  # else another rank may have yet to read it
            task.resumed_state.unlink()
        return int(saved["step"])

    def _save_interval(self) -> float:
        if (every := self._task.assignment.checkpoints.every) != "auto":
            return every or math.inf
        at_risk = min((time.monotonic() - self._started_at) * SHARE_AT_RISK, LONGEST_SAVE_INTERVAL)
        affordable = max(SHORTEST_SAVE_INTERVAL, (self._save_seconds or 0) / SHARE_SPENT_SAVING)
        return max(at_risk, affordable * self.group_size)

    def _write(self, step: int, *, is_last: bool = False) -> bool:
        """Writes a checkpoint and offers it to the worker. A failure becomes a note, and the trial trains on."""
        assert self.checkpointer
        started, folder, is_saved = time.monotonic(), self._task.staging / ("last" if is_last else str(step)), False
        try:
            parts = self.checkpointer.save()
            # Otherwise the next attempt would count a suspended job's time against `resources.time`.
            parts["reporter"]["seconds"] = max(parts["reporter"]["seconds"] - self.worker.frozen_seconds, 0)
            if self._save_seconds is None and self._is_save_optional:  # a large model's first save can wait
                size = min(size_of(parts), self._task.assignment.checkpoints.max_size)
                self._save_seconds = size / GUESSED_BYTES_PER_SECOND
                if started - self._last_save < self._save_interval():
                    return False
            folder.mkdir()
            write_state(self._task, step, parts, folder / "state", self.heartbeat)
            files = self.copy_files(folder / "files")
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)
            if is_last:
                self.note(
                    "checkpoint_failed", f"Its last step was not saved, so it cannot be forked: {self._explain(error)}."
                )
            elif isinstance(error, CheckpointTooLarge) or _is_disk_full(error):
                self.disable_checkpoints(self._explain(error))
            else:
                message = f"The checkpoint at step {step:,} failed, so any earlier one stands: {self._explain(error)}."
                self._warn("checkpoint_failed", message)
        else:
            is_saved, serial, updates = True, parts["reporter"]["serial"], self.memory.counts["update"] or None
            snapshot = SavedCheckpoint(
                step=step, serial=serial, optimizer_steps=updates, is_last=is_last, folder=folder, files=files
            )
            self.worker.lines.send(FromTrial(snapshot=snapshot))
            if self.mirror.left_out and not (self._has_left_files_out or is_last):
                self._has_left_files_out = True
                what = self.mirror.left_out.describe("in `trial.dir`")
                self._warn("files_not_kept", f"{what}, cannot be stored, and so will be missing if it resumes.")
        self._last_save = time.monotonic()
        self._save_seconds = self._last_save - started
        return is_saved

    def set_can_save(self, can_save: bool) -> None:
        if can_save != self.worker.can_save and not self._has_given_up_saving:
            self.worker.can_save = can_save
            self.worker.lines.send(FromTrial(can_save=can_save))

    def _suspend_peers(self) -> None:
        """The members of a fused group all stop at one step, so that they can go on together."""
        for each in self.peers:
            each.worker.must_suspend = True

    def _suspend_on_sigterm(self) -> None:
        """Makes SIGTERM save and requeue the trial, because Slurm and systemd signal it as well as its worker."""

        def suspend(*_: object) -> None:
            self._suspend_peers()

        def undo() -> None:
            if signal.getsignal(signal.SIGTERM) is suspend:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, suspend)
            os.register_at_fork(after_in_child=undo)  # so that the trial's children can still be terminated

    def _explain(self, error: Exception) -> str:
        if _is_disk_full(error):
            return f"the worker has no room in {self._task.staging.parent}"
        text = shortened(" ".join(str(error).split()), 300).rstrip(".")
        return text if type(error) in (CheckpointTooLarge, ValueError) else f"{type(error).__name__}: {text}"

    def _warn(self, kind: str, message: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the user's code has closed stderr
            print(f"[sweepd] {message}", file=sys.stderr)
        self.note(kind, message)


def _is_disk_full(error: Exception) -> bool:
    return any(getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) for cause in causes(error))
