"""Samples of a trial's layers."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, select

from sweepd.findings import LayerSample
from sweepd_api.store.engines import upsert
from sweepd_api.store.schema import attempts, layers
from sweepd_api.store.trials import TrialRow


@dataclass(frozen=True)
class Layers:
    connection: Connection

    def put(self, attempt_id: int, sample: LayerSample) -> None:
        upsert(self.connection, layers, attempt_id=attempt_id, step=sample.update, sample=sample.model_dump_json())

    def of(self, trial: TrialRow, *, after: int | None, limit: int) -> list[LayerSample]:
        query = select(layers.c.sample).where(_belongs_to(trial)).order_by(layers.c.step)
        if after is not None:
            query = query.where(layers.c.step > after)
        return [LayerSample.model_validate_json(sample) for sample in self.connection.scalars(query.limit(limit))]

    def cut(self, trial: TrialRow, last_step: int) -> None:
        self.connection.execute(delete(layers).where(_belongs_to(trial), layers.c.step > last_step))


def _belongs_to(trial: TrialRow) -> ColumnElement[bool]:
    return layers.c.attempt_id.in_(select(attempts.c.id).where(attempts.c.trial_id == trial.id))
