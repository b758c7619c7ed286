"""Rows of attempts. An attempt is one worker's run of one trial, under a lease."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, bindparam, func, insert, literal, or_, select, update

from sweepd.protocol import TrialState, Verdict
from sweepd_api.store.prepared import run
from sweepd_api.store.schema import attempts, trials

Ending = Literal["finished", "paused", "handed_back", "set_aside", "expired", "cancelled"]


WITH_SWEEP = select(attempts, trials.c.sweep_id, trials.c.number).join(trials).order_by(attempts.c.id)
_BY_TOKEN = {False: WITH_SWEEP.where(attempts.c.token == bindparam("token"))}
_BY_TOKEN[True] = _BY_TOKEN[False].with_for_update(of=attempts, key_share=True)
_BY_CLAIM = WITH_SWEEP.where(attempts.c.claim_id == bindparam("claim"))
_OF_TRIAL = WITH_SWEEP.where(attempts.c.trial_id == bindparam("trial"))
_ADD = insert(attempts).inline()
_UPDATE = update(attempts).where(attempts.c.id == bindparam("attempt"))
_IS_OPEN = attempts.c.ended_at.is_(None)
_GROUP = func.coalesce(attempts.c.joined, attempts.c.id)
_FURTHEST_OPEN = (
    select(attempts.c.elapsed, attempts.c.heard_at)
    .join(trials)
    .where(trials.c.sweep_id == bindparam("sweep"), trials.c.state == "running")
    .where(_IS_OPEN, attempts.c.elapsed.is_not(None))
    .order_by(attempts.c.elapsed.desc())
    .limit(1)
)


def has_changed(since: int) -> ColumnElement[bool]:
    """Holds for the trials that are running, or have changed after that revision."""
    return or_(trials.c.state == "running", trials.c.revision > literal(since, BigInteger))


class AttemptRow(NamedTuple):
    id: int
    trial_id: int
    number: int
    token: str
    claim_id: str
    worker: str
    sequence: int
    verdict_state: Literal["pruned", "diverged", "paused", "completed"] | None  # the last, when time is up
    verdict_reason: str | None
    started_at: float
    expires_at: float
    ended_at: float | None
    ending: Ending | None
    resumed_from: int | None
    kept_until: int | None
    start_seconds: float | None
    paused_at: float | None
    heard_at: float
    seconds: float
    elapsed: float | None
    joined: int | None
    shared_seconds: float
    was_regrouped: bool
    sweep_id: str
    trial_number: int

    @property
    def verdict(self) -> Verdict | None:
        if self.verdict_state is None or self.verdict_state == "completed":
            return None
        return Verdict(state=self.verdict_state, reason=self.verdict_reason or "")

    def is_overdue(self, now: float) -> bool:
        return self.ending is None and self.expires_at <= now


class AttemptSpan(NamedTuple):
    """As much of an attempt as a timeline needs."""

    trial: int
    worker: str
    started_at: float
    ended_at: float | None


@dataclass(frozen=True)
class Attempts:
    connection: Connection

    def add(self, **values: Any) -> None:
        run(self.connection, _ADD, **values, sequence=0)

    def by_token(self, token: str, *, lock: bool = False) -> AttemptRow | None:
        return next(map(AttemptRow._make, run(self.connection, _BY_TOKEN[lock], token=token)), None)

    def by_claim(self, claim_id: str) -> AttemptRow | None:
        return next(map(AttemptRow._make, run(self.connection, _BY_CLAIM, claim=claim_id)), None)

    def lock_open(self, sweep_id: str) -> list[AttemptRow]:
        return self._where(trials.c.sweep_id == sweep_id, _IS_OPEN, lock=True)

    def open(self, *, expired_by: float = math.inf) -> list[AttemptRow]:
        return self._where(_IS_OPEN, attempts.c.expires_at <= expired_by)

    def open_by_sweep(self, *, as_slots: bool = False) -> dict[str, int]:
        """With `as_slots`, a fused group counts once."""
        count = func.count(_GROUP.distinct()) if as_slots else func.count()
        query = select(trials.c.sweep_id, count).select_from(attempts.join(trials)).where(_IS_OPEN)
        return {sweep_id: count for sweep_id, count in self.connection.execute(query.group_by(trials.c.sweep_id))}  # noqa: C416

    def furthest_open(self, sweep_id: str) -> tuple[float, float] | None:
        """The largest `elapsed` of its open attempts, and when that one was heard."""
        return next(((row[0], row[1]) for row in run(self.connection, _FURTHEST_OPEN, sweep=sweep_id)), None)

    def renew_open(self, until: float) -> None:
        """Skips an attempt that is locked, since its worker is renewing it just now."""
        due = select(attempts.c.id).where(_IS_OPEN).with_for_update(skip_locked=True, key_share=True)
        self.connection.execute(update(attempts).where(attempts.c.id.in_(due)).values(expires_at=until))

    def of(self, trial_id: int) -> list[AttemptRow]:
        return list(map(AttemptRow._make, run(self.connection, _OF_TRIAL, trial=trial_id)))

    def spans(self, sweep_id: str, *, changed_since: int | None = None) -> list[AttemptSpan]:
        """In the order that they began."""
        query = select(trials.c.number, attempts.c.worker, attempts.c.started_at, attempts.c.ended_at)
        query = query.select_from(attempts.join(trials)).where(trials.c.sweep_id == sweep_id)
        if changed_since is not None:
            query = query.where(has_changed(changed_since))
        return list(map(AttemptSpan._make, self.connection.execute(query.order_by(attempts.c.started_at)).all()))

    def seconds_held(self, sweep_id: str) -> dict[TrialState, float]:
        """By the state that the trials are in now."""
        query = select(trials.c.state, func.sum(attempts.c.seconds - attempts.c.shared_seconds))
        query = query.select_from(attempts.join(trials)).where(trials.c.sweep_id == sweep_id)
        return {state: seconds for state, seconds in self.connection.execute(query.group_by(trials.c.state))}  # noqa: C416

    def set_aside_from(self, trial_id: int) -> set[str]:
        return {attempt.worker for attempt in self.of(trial_id) if attempt.ending == "set_aside"}

    def recent_workers(self, sweep_id: str, now: float) -> int:
        """Workers whose last lease has not run out, so that one between two trials still counts."""
        query = select(func.count(attempts.c.worker.distinct())).select_from(attempts.join(trials))
        # One that was last heard in the future is from before the clock went back.
        is_recent = (attempts.c.expires_at > now) & (attempts.c.heard_at < now + 1)
        return self.connection.execute(query.where(trials.c.sweep_id == sweep_id, is_recent)).scalar_one()

    def update(self, attempt_id: int, **values: Any) -> None:
        run(self.connection, _UPDATE, **values, attempt=attempt_id)

    def _where(self, *conditions: ColumnElement[bool], lock: bool = False) -> list[AttemptRow]:
        query = WITH_SWEEP.where(*conditions)
        if lock:
            query = query.with_for_update(of=attempts, key_share=True)
        return list(map(AttemptRow._make, self.connection.execute(query).all()))
