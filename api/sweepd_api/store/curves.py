"""The points that trials report. A trial's curve is that of its latest attempt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, ScalarSelect, insert, select

from sweepd.protocol import Report
from sweepd_api.store.schema import attempts, points
from sweepd_api.store.trials import TrialRow


class Point(NamedTuple):
    ordinal: int
    step: int
    position: float
    length: float | None
    value: float


def latest_attempt(trial: TrialRow) -> ScalarSelect[int]:
    query = select(attempts.c.id).where(attempts.c.trial_id == trial.id, attempts.c.number == trial.attempts)
    return query.scalar_subquery()


@dataclass(frozen=True)
class Curves:
    connection: Connection

    def add(self, attempt_id: int, first_ordinal: int, reports: Sequence[Report]) -> int:
        """Returns how many points there were."""
        figures = [(report, name, *figure) for report in reports for name, figure in report.values.items()]
        rows = [
            {
                "attempt_id": attempt_id,
                "name": name,
                "ordinal": ordinal,
                "step": step,
                "position": report.position,
                "length": report.length,
                "value": None if math.isnan(value) else value,
            }
            for ordinal, (report, name, step, value) in enumerate(figures, first_ordinal)
        ]
        if rows:
            self.connection.execute(insert(points), rows)
        return len(rows)

    def of(self, trial: TrialRow, name: str, *, after: int | None = None, limit: int | None = None) -> list[Point]:
        query = (
            select(*(points.c[column] for column in Point._fields))
            .where(points.c.attempt_id == latest_attempt(trial), points.c.name == name)
            .order_by(points.c.ordinal)
            .limit(limit)
        )
        if after is not None:
            query = query.where(points.c.ordinal > after)
        return [
            Point(ordinal, step, position, length, math.nan if value is None else value)
            for ordinal, step, position, length, value in self.connection.execute(query)
        ]
