"""Rows of trials, and the sums over them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Select, Text, bindparam, cast, func, insert, literal, select, update

from sweepd import ranking
from sweepd.errors import Refused
from sweepd.findings import Split
from sweepd.protocol import TrialState
from sweepd.protocol.sweeps import Repeats
from sweepd.spec import SweepSpec
from sweepd.text import counted
from sweepd_api.store.attempts import WITH_SWEEP, AttemptRow, has_changed
from sweepd_api.store.prepared import run
from sweepd_api.store.schema import attempts, checkpoints, outputs, sweeps, trials
from sweepd_api.store.sweeps import SweepRow, parsed_spec

NOTHING_REPORTED: dict[str, Any] = {
    "value": None,
    "position": 0,
    "length": None,
    "rungs": [],
    "previews": None,
    "rung_metrics": None,
    "train_losses": None,
    "metrics": {},
    "notes": None,
    "split": None,
    "suggested": None,
    "user_attrs": None,
}

_RAISE_THE_REVISION = {"state", "rungs", "is_excused", "optuna_state", "params", "repeats", "metadata"}
_OTHERS = trials.alias()
_NEXT_REVISION = select(func.coalesce(func.max(_OTHERS.c.revision), 0) + 1)
_ADD = insert(trials).returning(trials)
_ADD = _ADD.values(revision=_NEXT_REVISION.where(_OTHERS.c.sweep_id == bindparam("of_sweep")).scalar_subquery())
_GET = select(trials).where(trials.c.id == bindparam("trial"))
_WITH_SPEC = _GET.add_columns(cast(sweeps.c.spec, Text)).join(sweeps)
_NOTE = update(trials).where(trials.c.id == bindparam("trial"))
_UPDATE = _NOTE.returning(trials)
_REVISE = _UPDATE.values(revision=_NEXT_REVISION.where(_OTHERS.c.sweep_id == trials.c.sweep_id).scalar_subquery())
_OF_SWEEP = trials.c.sweep_id == bindparam("sweep")
_COUNT = select(trials.c.state, func.count()).where(_OF_SWEEP).group_by(trials.c.state)
_NUMBERED = select(trials).where(_OF_SWEEP, trials.c.number == bindparam("number", type_=BigInteger))
_ACTIVE_COUNTS = select(
    select(func.coalesce(func.max(trials.c.number) + 1, 0)).where(_OF_SWEEP).scalar_subquery(),
    select(func.count()).where(_OF_SWEEP, trials.c.state == "running").scalar_subquery(),
    *(select(trials.c.id).where(_OF_SWEEP, trials.c.state == state).exists() for state in ("queued", "paused")),
)
_NEWER = select(trials.c.id).where(_OF_SWEEP, trials.c.revision > bindparam("since"))
_REVISED = {
    or_running: (
        select(trials).where(trials.c.id.in_(ids)).order_by(trials.c.number),
        WITH_SWEEP.where(attempts.c.trial_id.in_(ids)),
    )
    for or_running, ids in {
        False: _NEWER.correlate(None),
        True: _NEWER.correlate(None).union_all(
            select(trials.c.id).where(_OF_SWEEP, trials.c.state == "running").correlate(None)
        ),
    }.items()
}


class TrialCounts(NamedTuple):
    total: int
    running: int
    has_queued: bool
    has_paused: bool

    @property
    def is_busy(self) -> bool:
        return self.running > 0 or self.has_queued


class ForkPoint(NamedTuple):
    """Where its parent stood."""

    step: int
    position: float
    rungs: list[float]


class TrialRow(NamedTuple):
    id: int
    sweep_id: str
    number: int
    state: TrialState
    params: dict[str, Any]
    value: float | None
    reason: str | None
    attempts: int
    worker: str | None
    position: float
    length: float | None
    rungs: list[float]
    metrics: dict[str, float]
    points: int
    log_size: int
    started_at: float
    ended_at: float | None
    diagnosis: dict[str, Any] | None
    notes: list[dict[str, Any]] | None
    split: dict[str, Any] | None
    retry_of: int | None
    request_id: str | None
    is_excused: bool
    confirms: int | None
    seed: int | None
    runs_alone: bool
    revision: int
    space_version: int
    previews: list[float | None] | None
    train_losses: list[float | None] | None
    optuna_state: dict[str, Any] | None
    split_plan: dict[str, Any] | None
    suggested: list[str] | None
    user_attrs: str | None
    is_added: bool
    parent: int | None
    fork: ForkPoint | None
    changed: list[str] | None
    unlike: str | None
    schedule: list[tuple[int, dict[str, Any]]] | None
    repeat_of: int | None
    repeat: int | None
    repeats: Repeats | None
    rung_metrics: list[dict[str, float]] | None
    metadata: dict[str, Any] | None
    max_group: int | None

    @property
    def is_alive(self) -> bool:
        return self.state in ("queued", "running", "paused", "pruned", "completed")

    @property
    def split_params(self) -> dict[str, int]:
        """The batch size and accumulation that it ran with, if those were not its own."""
        return Split(**self.split).as_params() if self.split else {}

    @property
    def is_extra(self) -> bool:
        """Beyond the budget, and run in full whatever its rank."""
        return self.retry_of is not None or self.confirms is not None or self.is_added

    @property
    def is_searched(self) -> bool:
        """Whether the search chose its hyperparameters, and compares it with others at rungs."""
        return not (self.is_extra or self.repeat)

    def inherited_in(self, sweep: SweepRow) -> float:
        """The part of its progress that its parent trained."""
        length = self.length or sweep.bare_length
        return min(self.fork.position / length, self.progress_in(sweep) or 0) if self.fork and length else 0

    def progress_in(self, sweep: SweepRow) -> float | None:
        return _progress(self.state, self.position, self.length or sweep.bare_length)


@dataclass(frozen=True)
class Trials:
    connection: Connection

    def add(self, sweep_id: str, number: int, params: dict[str, Any], now: float, **origin: Any) -> TrialRow:
        if (original := origin.get("retry_of")) is not None or (original := origin.get("confirms")) is not None:
            [row] = run(self.connection, _NUMBERED, sweep=sweep_id, number=original)
            shared = "space_version", "changed", "unlike", "repeat_of", "repeat"
            origin = {name: getattr(_row(row), name) for name in ("seed", *shared)} | origin
        values = (
            {"sweep_id": sweep_id, "number": number, "params": params, "started_at": now} | NOTHING_REPORTED | origin
        )
        values |= {"state": "queued", "attempts": 0, "points": 0, "log_size": 0, "of_sweep": sweep_id}
        return _row(run(self.connection, _ADD, **values)[0])

    def get(self, trial_id: int) -> TrialRow:
        return _row(run(self.connection, _GET, trial=trial_id)[0])

    def with_spec(self, trial_id: int) -> tuple[TrialRow, SweepSpec]:
        *row, stored = run(self.connection, _WITH_SPEC, trial=trial_id)[0]
        return _row(row), parsed_spec(stored)

    def revised(self, sweep_id: str, since: int, *, or_running: bool) -> tuple[list[TrialRow], list[AttemptRow]]:
        """The trials after that revision, and their attempts."""
        of_trials, of_attempts = _REVISED[or_running]
        values = {"sweep": sweep_id, "since": since}
        rows = [_row(row) for row in run(self.connection, of_trials, **values)]
        return rows, list(map(AttemptRow._make, run(self.connection, of_attempts, **values))) if rows else []

    def newest_revision(self, sweep_id: str) -> int:
        return self.connection.scalar(select(func.max(trials.c.revision)).where(trials.c.sweep_id == sweep_id)) or 0

    def with_weights(self, sweep_id: str) -> list[TrialRow]:
        """The completed trials that have weights or a checkpoint."""
        own = trials.c.sweep_id == sweep_id, trials.c.state == "completed"
        has_checkpoint = select(checkpoints.c.step).where(checkpoints.c.trial_id == trials.c.id).exists()
        return self._rows(select(trials).join(outputs).where(*own, outputs.c.weights.is_not(None) | has_checkpoint))

    def with_files(self, sweep_id: str) -> list[TrialRow]:
        """The ended trials that have files of their own."""
        own = trials.c.sweep_id == sweep_id, trials.c.ended_at.is_not(None)
        return self._rows(select(trials).join(outputs).where(*own, cast(outputs.c.files, Text) != "{}"))

    def has_forks(self, sweep_id: str) -> bool:
        query = select(trials.c.id).where(trials.c.sweep_id == sweep_id, trials.c.parent.is_not(None))
        return self.connection.scalar(query.limit(1)) is not None

    def with_split_plans(self, sweep_id: str, limit: int) -> list[TrialRow]:
        query = select(trials).where(trials.c.sweep_id == sweep_id, trials.c.split_plan.is_not(None))
        query = query.where(trials.c.parent.is_(None))
        return self._rows(query.order_by(trials.c.number.desc()).limit(limit))

    def of(
        self,
        sweep_id: str,
        *,
        states: Collection[str] | None = None,
        numbers: Collection[int] | None = None,
        worker: str | None = None,
        request_id: str | None = None,
        repeat_of: int | None = None,
        changed_since: int | None = None,
        after: int | None = None,
        limit: int | None = None,
    ) -> list[TrialRow]:
        query = select(trials).where(trials.c.sweep_id == sweep_id).order_by(trials.c.number).limit(limit)
        if states is not None:
            query = query.where(trials.c.state.in_(states))
        if numbers is not None:
            query = query.where(trials.c.number.in_([literal(number, BigInteger) for number in numbers]))
        if worker is not None:
            query = query.where(trials.c.worker == worker)
        if request_id is not None:
            query = query.where(trials.c.request_id == request_id)
        if repeat_of is not None:
            query = query.where(trials.c.repeat_of == repeat_of)
        if changed_since is not None:
            query = query.where(has_changed(changed_since))
        if after is not None:
            query = query.where(trials.c.number > literal(after, BigInteger))
        return self._rows(query)

    def numbered(self, sweep: SweepRow, number: int) -> TrialRow:
        for row in run(self.connection, _NUMBERED, sweep=sweep.id, number=number):
            return _row(row)
        count = counted(self.active_counts(sweep.id).total, "trial")
        raise Refused(f"Sweep {sweep.id} has no trial {number}; it has {count}, numbered from 0.", 404)

    def first_ended(self, sweep_id: str, *, since: float, limit: int) -> list[TrialRow]:
        """Leaves out the lost trials, which say nothing about the code."""
        query = select(trials).where(
            trials.c.sweep_id == sweep_id, trials.c.ended_at >= since, trials.c.state != "lost"
        )
        return self._rows(query.order_by(trials.c.ended_at).limit(limit))

    def last_ended(
        self, sweep_id: str, *, limit: int, since: float = 0, states: Collection[str] | None = None
    ) -> list[TrialRow]:
        query = select(trials).where(trials.c.sweep_id == sweep_id, trials.c.ended_at >= since)
        if states is not None:
            query = query.where(trials.c.state.in_(states))
        return self._rows(query.order_by(trials.c.revision.desc()).limit(limit))

    def has_any(self, sweep_id: str, states: Collection[str], *, worker: str | None = None) -> bool:
        query = select(trials.c.id).where(trials.c.sweep_id == sweep_id, trials.c.state.in_(states))
        if worker is not None:
            query = query.where(trials.c.worker == worker)
        return self.connection.scalar(query.limit(1)) is not None

    def workers(self, sweep_id: str, states: Collection[str]) -> set[str | None]:
        query = select(trials.c.worker).where(trials.c.sweep_id == sweep_id, trials.c.state.in_(states))
        return set(self.connection.scalars(query.distinct()))

    def best(self, sweep: SweepRow) -> TrialRow | None:
        """The first trial in the order of `sweepd.ranking`, which the database finds where its value decides."""
        if sweep.winner is not None:
            return self.numbered(sweep, sweep.winner)
        if sweep.spec.repeat or sweep.spec.has_tradeoffs:
            return next(iter(self.front(sweep)), None)
        query = select(trials).where(trials.c.sweep_id == sweep.id, trials.c.state == "completed")
        query = query.where(trials.c.confirms.is_(None)).order_by(
            trials.c.value * sweep.spec.metric.cost(1), trials.c.number
        )
        return next(iter(self._rows(query.limit(1))), None)

    def front(self, sweep: SweepRow) -> list[TrialRow]:
        return ranking.pareto_front(sweep.spec, self.of(sweep.id, states=["completed"]))

    def counts(self, sweep_id: str) -> dict[TrialState, int]:
        return {state: count for state, count in run(self.connection, _COUNT, sweep=sweep_id)}  # noqa: C416

    def active_counts(self, sweep_id: str) -> TrialCounts:
        """Unlike `counts`, it takes no longer as trials end."""
        return TrialCounts._make(run(self.connection, _ACTIVE_COUNTS, sweep=sweep_id)[0])

    def trainings(self, sweep: SweepRow) -> defaultdict[TrialState, float]:
        """The full trainings that its trials in each state add up to."""
        query = select(trials.c.state, trials.c.position, trials.c.length, func.count()).where(
            trials.c.sweep_id == sweep.id
        )
        sums: defaultdict[TrialState, float] = defaultdict(float)
        for state, position, length, count in self.connection.execute(
            query.group_by(trials.c.state, trials.c.position, trials.c.length)
        ):
            sums[state] += count * (_progress(state, position, length or sweep.bare_length) or 0)
        return sums

    def length_range(self, sweep_id: str) -> tuple[float | None, float | None]:
        """The shortest and the longest full training, among the completed trials."""
        length = func.coalesce(trials.c.length, trials.c.position)
        query = select(func.min(length), func.max(length))
        shortest, longest = self.connection.execute(
            query.where(trials.c.sweep_id == sweep_id, trials.c.state == "completed", trials.c.unlike.is_(None))
        ).one()
        return shortest, longest

    def update(self, trial_id: int, **values: Any) -> TrialRow:
        if "metrics" in values:
            values["metrics"] = _as_text(values["metrics"])
        statement = _REVISE if values.keys() & _RAISE_THE_REVISION else _UPDATE
        return _row(run(self.connection, statement, **values, trial=trial_id)[0])

    def note_progress(self, trial_id: int, metrics: dict[str, float], **values: Any) -> None:
        """An `update` that reads nothing back, since every report makes one."""
        run(self.connection, _NOTE, **values, metrics=_as_text(metrics), trial=trial_id)

    def _rows(self, query: Select[*tuple[Any, ...]]) -> list[TrialRow]:
        return [_row(row) for row in self.connection.execute(query).all()]


def _progress(state: TrialState, position: float, length: float | None) -> float | None:
    return 1.0 if state == "completed" else min(position / length, 1.0) if length else None


def _as_text(metrics: dict[str, float]) -> dict[str, str]:
    """JSON has no NaN."""
    return {name: repr(value) for name, value in metrics.items()}


def _row(row: Sequence[Any]) -> TrialRow:
    trial = TrialRow._make(row)
    trial.metrics.update({name: float(text) for name, text in trial.metrics.items()})
    if trial.fork or trial.repeats:
        return trial._replace(
            fork=trial.fork and ForkPoint(*trial.fork), repeats=trial.repeats and Repeats.model_validate(trial.repeats)
        )
    return trial
