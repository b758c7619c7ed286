"""Which version of the search space made each trial; and sweeps whose sampler could repeat a configuration."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_MAX_TRIALS = 1_000_000
_EDITS_THE_SPACE = re.compile(r'"(parameters|constraints)": ')  # in an edit's JSON, which may have been cut short
_BUMP_SWEEP = sa.text("UPDATE sweeps SET space_version = space_version + 1 WHERE id = :sweep")
_BUMP_LATER_TRIALS = sa.text(
    "UPDATE trials SET space_version = space_version + 1 WHERE sweep_id = :sweep "
    "AND COALESCE(confirms, retry_of, number) > "
    "(SELECT COALESCE(MAX(trial), -1) FROM events WHERE sweep_id = :sweep AND id < :event)"
)


def upgrade() -> None:
    for table in ("sweeps", "trials"):
        op.add_column(table, sa.Column("space_version", sa.Integer, nullable=False, server_default="1"))
    connection = op.get_bind()
    edits = connection.execute(sa.text("SELECT id, sweep_id, message FROM events WHERE kind = 'edited'")).all()
    for event, sweep, changes in edits:
        if _EDITS_THE_SPACE.search(changes):
            connection.execute(_BUMP_SWEEP, {"sweep": sweep})
            connection.execute(_BUMP_LATER_TRIALS, {"sweep": sweep, "event": event})

    # Their trials may hold repeats, so the size of the space does not tell when it is used up.
    sweeps = sa.table("sweeps", sa.column("spec", sa.JSON), sa.column("distinct_trials"))
    could_repeat = sweeps.c.spec["search"].as_string().in_(["sobol", "tpe", "gp"])
    cap = sweeps.c.spec["budget"]["trials"].as_integer()
    op.execute(sweeps.update().where(could_repeat, cap.is_not(None)).values(distinct_trials=_MAX_TRIALS))
