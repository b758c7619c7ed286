"""The worker's side of a fused group: it claims the members, gives them one process, and learns from the result."""

import contextlib
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sweepd.errors import SweepdError
from sweepd.protocol import Assignment, Outcome
from sweepd.protocol.workers import Fusion, Joining
from sweepd.spec.model import MAX_GROUP
from sweepd.spec.values import identity
from sweepd.text import shortened
from sweepd_workers.channel import GroupNews, GroupPlan, LineSocket, Requeue, Task, ToTrial
from sweepd_workers.monitor.host_memory import memory_pools
from sweepd_workers.monitor.launcher import RunningTrial
from sweepd_workers.monitor.stalls import StallDetector

MAX_MEMBERS = 96  # of all a worker's groups; each takes some file descriptors, and `select` has room for 1,024
MAX_SWEEPS_REMEMBERED = 100
TELLING_SIZE = 8  # a trial that gains nothing from so large a group would gain nothing from a larger one; a guess
SHRINKING = 4  # a failed group's members run again in groups that are so many times smaller; a guess

_BLAMING = ("failed", "crashed", "hung", "oom")
_FIT_ONLY = ("schedule", "warmup", "optimizer")


class _Size(NamedTuple):
    fastest: int
    tried_up_to: float
    why: str | None = None  # if it is 1


@dataclass
class Experience:
    """What a worker's groups have shown of one sweep."""

    same: set[str] = field(default_factory=set)  # hyperparameters that have turned out to reach the model or the loss
    doubtful: deque[str] = field(default_factory=deque)  # those of them that were only blamed together with others
    sizes: dict[str, _Size] = field(default_factory=dict)  # by the values of those that a group agrees on

    def names(self, fusion: Fusion) -> list[str]:
        return sorted({*fusion.same, *self.same})

    def key(self, fusion: Fusion) -> str:
        return identity({name: fusion.values.get(name) for name in self.names(fusion)})

    def names_to_ask_for(self, fusion: Fusion) -> list[str]:
        """Lets the doubtful ones vary in turn, since an innocent one that stays fixed would narrow the search."""
        self.doubtful.rotate()
        return [name for name in self.names(fusion) if not (self.doubtful and name == self.doubtful[0])]

    def learn_names(self, members: list[Fusion], unlike: list[Fusion], own_values: list[float]) -> None:
        """Blames what the members agree on and the others do not. A rate or the like is blamed last."""
        first, doubtful = members[0].values, set(self.doubtful)
        varied = {name for name in first if any(each.values.get(name) != first[name] for each in members)}
        self.same, doubtful = self.same - (varied & doubtful), doubtful - varied
        for other in unlike:
            suspects = {name for name in first.keys() - varied if other.values.get(name) != first[name]}
            if not suspects & (self.same - doubtful):
                harmless = {name for name in suspects if name in _FIT_ONLY or _is_among(first[name], own_values)}
                blamed = suspects - harmless or suspects
                if blamed <= harmless:  # it may have caused the earlier failures too
                    doubtful |= self.same
                self.same, doubtful = self.same | blamed, doubtful | blamed if len(blamed) > 1 else doubtful - blamed
        self.doubtful = deque([*(it for it in self.doubtful if it in doubtful), *sorted(doubtful - {*self.doubtful})])


def _is_among(value: Any, numbers: list[float]) -> bool:
    return all(each is None or each in numbers for each in (value if isinstance(value, list) else [value]))


class Experiences:
    def __init__(self) -> None:
        self._by_sweep: dict[str, Experience] = {}  # the most recently used comes last
        self._lock = threading.Lock()

    def of(self, sweep: str) -> Experience:
        with self._lock:
            found = self._by_sweep[sweep] = self._by_sweep.pop(sweep, Experience())
            if len(self._by_sweep) > MAX_SWEEPS_REMEMBERED:
                del self._by_sweep[next(iter(self._by_sweep))]
            return found


def plan_group(assignment: Assignment, experience: Experience, slots: int) -> GroupPlan | str:
    """Returns how the trial is to begin a group, or why an earlier trial like it could not."""
    fusion = assignment.fusion
    assert fusion
    most, measures = min(fusion.most, max(MAX_MEMBERS // slots, 1)), fusion.measures
    if known := experience.sizes.get(experience.key(fusion)):
        is_settled = most <= known.tried_up_to or known.fastest < known.tried_up_to >= TELLING_SIZE
        most, measures = (min(most, known.fastest), False) if is_settled else (most, measures)
    if most == 1:
        return (known and known.why) or "this worker has too many slots"
    room = min(min(pool.room for pool in memory_pools()) // slots, assignment.resources.host_memory or math.inf)
    return GroupPlan(most=most, measures=measures, watches_speed=fusion.measures, free_memory=room)


class Group:
    """Make it for the first trial, whose attempt must not end before `close` has returned."""

    def __init__(
        self,
        process: RunningTrial,
        task: Task,
        experience: Experience,
        claim: Callable[[Joining], Assignment | None],
        run: Callable[[Assignment, "Group"], None],
    ) -> None:
        """`run` makes a further member's attempt, which calls `admit` in place of starting a process."""
        assert task.assignment.fusion
        assert task.group_plan
        self.process, self._claim, self._run, self._experience = process, claim, run, experience
        self._first, self._fusion, self._plan = task.assignment, task.assignment.fusion, task.group_plan
        self._preloaded_from = task.preloaded_from
        self.stalls = StallDetector(task.assignment.stall_timeout)  # a member waits while the others make progress
        self._key = experience.key(self._fusion)
        self._fusions = {self._first.number: self._fusion}
        self._changed = threading.Condition()
        self._expected: set[int] = set()  # claimed, but not yet handed to the process
        self._threads: list[threading.Thread] = []
        self._own_seconds, self._counted_until = 0.0, time.monotonic()
        self.most_members = 1
        self.first = Member(self, process.channel, process.log)
        self.members = [self.first]

    def hear(self, news: GroupNews) -> None:
        experience = self._experience
        is_telling = (self._plan.measures or news.size == 1) and not self._first.checkpoint
        if news.size and is_telling:
            experience.sizes[self._key] = _Size(news.size, self._plan.most, news.why)
        if news.size and news.size > 1:
            self._spawn(self._recruit, news.size)
        if news.members:
            known, before = self._fusions, ({*experience.same}, {*experience.doubtful})
            experience.learn_names(
                [known[it] for it in news.members], [known[it] for it in news.unlike], news.own_values
            )
            if len(news.members) == 1 and len(known) > 2 and (experience.same, {*experience.doubtful}) == before:
                experience.sizes[self._key] = _Size(1, math.inf, "no other trial could join one like it")

    @contextlib.contextmanager
    def admit(self, task: Task) -> Iterator["Member"]:
        task.preloaded_from = self._preloaded_from
        job = self.process.job.model_copy(update={"task": task})
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            channel, their_channel = socket.socketpair()
            ours.enter_context(channel)
            theirs.enter_context(their_channel)
            log, their_log = os.pipe()
            ours.callback(os.close, log)
            theirs.callback(os.close, their_log)
            os.set_blocking(log, False)
            member = Member(self, LineSocket(channel), log)
            with self._changed:
                self.own_seconds()
                self.members.append(member)
                self.most_members = max(self.most_members, len(self.members))
            self.process.channel.send(ToTrial(new_member=job), [their_channel.fileno(), their_log])
            theirs.close()
            self._stop_expecting(task.assignment.number)
            yield member

    def own_seconds(self) -> float:
        """A clock that runs slower the more members there are, and so measures each one's share of the time."""
        with self._changed:
            before, self._counted_until = self._counted_until, time.monotonic()
            self._own_seconds += (self._counted_until - before) / max(len(self.members), 1)
            return self._own_seconds

    def remove(self, member: "Member") -> None:
        with self._changed:
            self.own_seconds()
            self.members.remove(member)
            if not (self.members or self._expected):
                self.process.kill()

    def excuse(self, ending: Outcome | Requeue, *, is_own: bool) -> Outcome | Requeue:
        """Has a member that failed run again with fewer others, since any of them may be the cause."""
        if isinstance(ending, Requeue):
            if ending.max_group and ending.max_group < MAX_GROUP:
                self._limit(ending.max_group, (ending.why or "").partition(", since ")[2])
            return ending
        is_unexplained = ending.state == "nan" and (ending.diagnosis or {}).get("cause") == "unknown"
        if self.most_members == 1 or not (ending.state in _BLAMING or is_unexplained or not is_own):
            return ending
        if not is_own and ending.state in ("pruned", "diverged"):  # the server's own decision
            return ending
        smaller = max(self.most_members // (2 if ending.state == "oom" else SHRINKING), 1)
        if ending.state == "oom":
            self._limit(smaller, "two of them ran out of memory")
        if is_own and ending.state != "oom":
            reason = shortened(ending.reason or "", 200).rstrip(".")
            return Requeue(
                why=f"It ended as {ending.state} in a fused group ({reason}), and will run alone", max_group=1
            )
        fault = {"oom": "ran out of memory", "hung": "made no progress"}.get(ending.state, "died")
        return Requeue(why=f"The process of its fused group of {self.most_members} {fault}", max_group=smaller)

    def close(self) -> None:
        for thread in self._threads:  # the first one adds the others
            thread.join()

    def _limit(self, size: int, why: str) -> None:
        self._experience.sizes[self._key] = _Size(size, math.inf, why)

    def _recruit(self, size: int) -> None:
        joining = Joining(token=self._first.token, size=size, same=self._experience.names_to_ask_for(self._fusion))
        try:
            with contextlib.suppress(SweepdError):
                while len(self._fusions) < size and not self.first.has_ended() and (found := self._claim(joining)):
                    self._fusions[found.number] = found.fusion or self._fusion
                    self._expected.add(found.number)
                    self._spawn(self._attempt, found)
            with self._changed:
                self._changed.wait_for(lambda: not self._expected)
        finally:
            self.process.channel.send(ToTrial(is_group_whole=True))

    def _attempt(self, assignment: Assignment) -> None:
        try:
            self._run(assignment, self)
        finally:
            self._stop_expecting(assignment.number)

    def _stop_expecting(self, number: int) -> None:
        with self._changed:
            self._expected.discard(number)
            self._changed.notify_all()

    def _spawn(self, function: Callable[[Any], None], argument: object) -> None:
        thread = threading.Thread(target=function, args=[argument], name="member")
        thread.start()
        self._threads.append(thread)


class Member:
    """One trial's view of its group's process, with the same interface as a `RunningTrial`."""

    def __init__(self, group: Group, channel: LineSocket, log: int) -> None:
        self.group, self.channel, self.log = group, channel, log
        self._process = process = group.process
        self.lifeline, self.signal, self.kill, self.has_ended = (
            process.lifeline,
            process.signal,
            process.kill,
            process.has_ended,
        )

    def read_supervisor(self) -> bool:
        return not self.has_ended()

    def on_ending(self) -> None:
        if len(self.group.members) == 1:
            self._process.on_ending()

    def release(self) -> None:
        self.group.remove(self)

    @property
    def trials(self) -> int:
        return max(len(self.group.members), 1)

    @property
    def is_eldest(self) -> bool:
        return self.group.members[:1] == [self]

    @property
    def exit_code(self) -> int | None:
        return self._process.exit_code

    @property
    def supervisor(self) -> int | None:
        """Only the eldest member is told, so that the process's memory is watched once."""
        return self._process.supervisor if self.is_eldest else None
