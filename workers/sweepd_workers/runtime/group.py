"""Runs the training functions of a fused group in one process.

The first trial starts as any other. Once its `fit` has shown that fusing would pay, it asks the worker for more
trials. Each function runs in a greenlet of its own up to its `fit`, waits there while the group trains, and then goes
on to its end. So only one trial's code runs at a time, and always in the main thread.
"""

import contextlib
import ctypes
import os
import select
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import greenlet  # type: ignore[import-untyped]
import psutil
import torch

from sweepd.spec.model import MAX_GROUP
from sweepd.text import counted, listed
from sweepd.training.fusion import FusedLoop, GroupFailure, sizing
from sweepd.training.fusion.member import Member
from sweepd.training.fusion.tracing import CannotFuse
from sweepd.training.trainer import Trainer
from sweepd_workers.channel import NOT_FUSED, FromTrial, GroupNews, GroupPlan, Job, LineSocket, Requeue
from sweepd_workers.runtime.context import WorkerConnection, WorkerContext
from sweepd_workers.runtime.isolation import SharedProcess, TrialState

Attempt = Callable[[Job, WorkerConnection, Callable[[WorkerContext], None]], None]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(eq=False)
class _Trial:
    number: int
    worker: WorkerConnection
    state: TrialState
    function: Any = None  # a greenlet
    member: Member | None = None  # once it waits in `fit`
    description: dict[str, object] | None = None


class FusedGroup:
    def __init__(self, job: Job, worker: WorkerConnection, attempt: Attempt, flush_files: Callable[[], None]) -> None:
        """`attempt` runs a trial and sends its outcome. It passes the trial's context to its last argument."""
        assert job.task
        assert job.task.group_plan
        self._job, self._attempt, self._flush_files = job, attempt, flush_files
        self._plan: GroupPlan = job.task.group_plan
        self._process = SharedProcess((job.task.assignment.run or "").rpartition(":")[0])
        self._resident_at_start = psutil.Process().memory_info().rss
        self._first = _Trial(job.task.assignment.number, worker, self._process.first)
        self._waiting: list[_Trial] = []
        self._contexts: list[WorkerContext] = []
        self._unlike: list[int] = []
        self._ended: list[_Trial] = []
        self._has_called_fit = False

    def run(self) -> list[WorkerConnection]:
        """Returns the connections of the trials that ended last, which have yet to say that they are leaving."""
        self._start(self._first, self._job)
        if not self._has_called_fit and getattr(self._first.worker.stopped(), "state", None) == "completed":
            self._decline(self._first, self._contexts[0], "it does not call `trial.fit`; try `--slots auto`")
        if self._waiting:
            try:
                self._gather()
                self._train()
            except (CannotFuse, GroupFailure) as failure:
                self._dissolve(failure)
        return [each.worker for each in self._ended]

    def _start(self, trial: _Trial, job: Job) -> None:
        def attach(context: WorkerContext) -> None:
            context.fuse, context.peers = partial(self._join, trial, context), self._contexts
            self._contexts.append(context)
            self._count_trials(starting=context)

        trial.function = greenlet.greenlet(lambda: self._attempt(job, trial.worker, attach))
        self._resume(trial)

    def _resume(self, trial: _Trial) -> None:
        self._process.enter(trial.state)
        with torch.enable_grad():  # whatever the trial leaves it as
            trial.function.switch()
        if trial.function.dead:
            for handler in reversed(trial.state.exit_handlers):
                try:
                    handler()
                except BaseException:
                    traceback.print_exc()
            self._ended.append(trial)
            trial.member = trial.description = None

    def _join(self, trial: _Trial, context: WorkerContext, trainer: Trainer, steps: Iterator[Any]) -> bool:
        """Runs inside the trial's `fit`, and says whether its training is over."""
        self._has_called_fit = True
        if greenlet.getcurrent() is not trial.function or threading.current_thread() is not threading.main_thread():
            return self._decline(trial, context, "it calls `fit` from a thread of its own")
        member = Member(trainer, steps, partial(self._process.enter, trial.state))
        member.train_first_steps()
        if member.is_done:
            return True
        try:
            self._examine(trial, member)
        except CannotFuse as obstacle:
            return self._decline(trial, context, str(obstacle))
        trial.member = member
        self._waiting.append(trial)
        trial.function.parent.switch()
        if error := member.error:
            member.error = None
            raise error
        return member.is_done

    def _examine(self, trial: _Trial, member: Member) -> None:
        plan, setup_bytes = self._plan, max(psutil.Process().memory_info().rss - self._resident_at_start, 0)
        self._process.check()
        member.check()
        with sizing.explaining_errors():
            trial.description = self._describe(member, sizing.examine if trial is self._first else Member.describe)
            if trial is not self._first:
                expected = self._first.description or {}
                if part := next((name for name, it in trial.description.items() if it != expected[name]), None):
                    raise CannotFuse(f"its {part} is not that of trial {self._first.number}")
                return
            size = min(plan.most, sizing.most_that_fit(member, plan.free_memory, setup_bytes))
            if size == 1:
                raise CannotFuse("two copies of it might not fit in memory")
            size = sizing.fastest_size(member, size) if plan.measures else size
        trial.worker.lines.send(FromTrial(group=GroupNews(size=size)))

    def _describe(self, member: Member, describe: Callable[[Member], dict[str, object]]) -> dict[str, object]:
        member.enter()
        return {"setup of PyTorch": self._process.capture().torch_settings, **describe(member)}

    def _decline(self, trial: _Trial, context: WorkerContext, why: str) -> bool:
        """The first trial trains on alone. Any other is requeued, or it would keep the group waiting."""
        if trial is self._first:
            context.note(NOT_FUSED, f"It trains singly, since {why}.")
            trial.worker.lines.send(FromTrial(group=GroupNews(size=1, why=why)))
            return False
        self._unlike.append(trial.number)
        trial.worker.requeue(Requeue(why=f"It cannot join this fused group, since {why}", max_group=MAX_GROUP))
        return bool(context.stopped())

    def _gather(self) -> None:
        first, worker = self._first, self._first.worker
        assert first.member
        while True:
            worker.stopped()  # which receives
            if worker.new_members:
                job, channel, log = worker.new_members.popleft()
                assert job.task
                connection = WorkerConnection(LineSocket(socket.socket(fileno=channel)))
                self._start(_Trial(job.task.assignment.number, connection, self._process.new_state(log)), job)
                self._let_go()
            elif worker.is_group_whole or worker.lines.closed:
                break
            else:
                select.select([worker.lines], [], [])
        numbers = [each.number for each in self._waiting]
        news = GroupNews(members=numbers, unlike=self._unlike, own_values=first.member.own_values)
        worker.lines.send(FromTrial(group=news))
        self._process.check_preloaded()
        with sizing.explaining_errors():
            if self._describe(first.member, Member.describe) != first.description:
                raise CannotFuse("another trial's code has changed what its loss computes")
        self._count_trials()
        for trial in self._waiting if numbers[1:] else ():
            others = listed(str(each) for each in numbers if each != trial.number)
            self._say(trial, f"It trains in a fused group of {len(numbers)}, with {others}.")

    def _train(self) -> None:
        trials = {each.member: each for each in self._waiting if each.member}
        _keep_freed_memory()
        loop = FusedLoop([*trials], watches_speed=self._plan.watches_speed)
        for members in loop.run():
            # Those that were stopped go first, since the worker gives them only so long.
            for member in sorted(members, key=lambda each: not each.trainer.context.stopped()):
                self._process.check_preloaded()
                self._waiting.remove(trial := trials.pop(member))
                self._count_trials()
                if not member.is_done:
                    self._let_go()
                self._report_steps(trial, member, loop)
                self._resume(trial)
            if self._waiting:
                self._let_go()

    def _report_steps(self, trial: _Trial, member: Member, loop: FusedLoop) -> None:
        counts = f"{counted(loop.fused_steps, 'step')} and {counted(loop.fused_validations, 'validation')}"
        if loop.fused_steps or loop.obstacle:
            self._say(trial, f"It leaves its fused group, after {counts} in it.")
        if loop.fused_steps and not member.draws_as_alone:
            self._say(trial, "Its dropout masks were not those that it would draw alone.")
        if loop.validation_obstacle:
            self._say(trial, f"Its `val_data` was scored singly, since {loop.validation_obstacle}.")
        if loop.obstacle and isinstance(context := member.trainer.context, WorkerContext):
            context.note(NOT_FUSED, f"Some of its steps were taken singly, since {loop.obstacle}.")

    def _dissolve(self, failure: Exception) -> None:
        size = max(len(self._waiting) // 2, 1) if getattr(failure, "is_out_of_memory", False) else 1
        traceback.clear_frames(failure.__traceback__)
        for trial in self._waiting:
            trial.worker.requeue(Requeue(why=f"Its fused group was broken up, since {failure}", max_group=size))
        for trial in self._waiting:
            assert trial.member
            trial.member.is_done = bool(trial.member.trainer.context.stopped())
            self._resume(trial)

    def _count_trials(self, starting: WorkerContext | None = None) -> None:
        waiting = [each.member.trainer.context for each in self._waiting if each.member]
        for context in self._contexts:
            context.group_size = len(waiting) + 1 if context is starting else len(waiting) if context in waiting else 1
            if context.keeper:
                context.keeper.group_size = context.group_size
            context.has_neighbours |= len(self._contexts) > 1

    def _let_go(self) -> None:
        """Lets the worker store the trials that have ended, while the process goes on."""
        if self._ended:
            self._flush_files()
        while self._ended:
            trial = self._ended.pop(0)
            trial.worker.lines.send(FromTrial(is_leaving=True))
            self._contexts[:] = [each for each in self._contexts if each.worker is not trial.worker]

    def _say(self, trial: _Trial, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(trial.state.log, f"[sweepd] {text}\n".encode())


def _keep_freed_memory() -> None:
    """A stack's activations are large enough that glibc would return them to the kernel after every step."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 2**25)
        tune(_M_TRIM_THRESHOLD, 2**28)
