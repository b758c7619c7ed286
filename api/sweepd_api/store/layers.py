"""Samples of a trial's layers. As with curves, a trial's are those of its latest attempt."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sweepd.findings import LayerSample
from sweepd_api.store.curves import latest_attempt
from sweepd_api.store.schema import layers
from sweepd_api.store.trials import TrialRow


@dataclass(frozen=True)
class Layers:
    connection: Connection

    def put(self, attempt_id: int, sample: LayerSample) -> None:
        self.connection.execute(delete(layers).where(layers.c.attempt_id == attempt_id, layers.c.step == sample.update))
        row = {"attempt_id": attempt_id, "step": sample.update, "sample": sample.model_dump_json()}
        self.connection.execute(insert(layers).values(row))

    def of(self, trial: TrialRow, *, after: int | None, limit: int) -> list[LayerSample]:
        query = select(layers.c.sample).where(layers.c.attempt_id == latest_attempt(trial)).order_by(layers.c.step)
        if after is not None:
            query = query.where(layers.c.step > after)
        return [LayerSample.model_validate_json(sample) for sample in self.connection.scalars(query.limit(limit))]
