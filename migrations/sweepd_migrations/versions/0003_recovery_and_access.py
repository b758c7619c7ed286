"""Checkpoints, outputs, events, workers and tokens; retries, and the points that a resume replaces."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

Id = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _owner(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], name=f"fk_{table}_{column}", ondelete="CASCADE")


def upgrade() -> None:
    _add_columns()
    op.create_table(
        "checkpoints",
        sa.Column("trial_id", Id),
        sa.Column("step", sa.BigInteger),
        sa.Column("content", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("trial_id", "step", name="pk_checkpoints"),
        _owner("checkpoints", "trial_id", "trials.id"),
    )
    op.create_table(
        "outputs",
        sa.Column("trial_id", Id, autoincrement=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("weights", sa.JSON),
        sa.Column("has_litter", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("trial_id", name="pk_outputs"),
        _owner("outputs", "trial_id", "trials.id"),
    )
    op.create_index("ix_outputs_has_litter", "outputs", ["has_litter"])
    op.create_table(
        "events",
        sa.Column("id", Id),
        sa.Column("sweep_id", sa.Text, nullable=False),
        sa.Column("trial", sa.Integer),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_events"),
        _owner("events", "sweep_id", "sweeps.id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_events_trial", "events", ["sweep_id", "trial"])
    op.create_table(
        "workers",
        sa.Column("name", sa.Text),
        sa.Column("sweep_id", sa.Text),
        sa.Column("problem", sa.Text),
        sa.Column("last_seen", sa.Double, nullable=False),
        sa.Column("has_left", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_workers"),
    )
    op.create_table(
        "bans",
        sa.Column("sweep_id", sa.Text),
        sa.Column("worker", sa.Text),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("until", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("sweep_id", "worker", name="pk_bans"),
        _owner("bans", "sweep_id", "sweeps.id"),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_tokens"),
        sa.UniqueConstraint("digest", name="uq_tokens_digest"),
    )


def _add_columns() -> None:
    op.add_column("sweeps", sa.Column("request_id", sa.Text))
    op.add_column("sweeps", sa.Column("retries", sa.Integer, nullable=False, server_default="0"))
    op.add_column("sweeps", sa.Column("resumed_at", sa.Double))
    op.create_index("ix_sweeps_request_id", "sweeps", ["request_id"], unique=True)
    op.add_column("trials", sa.Column("retry_of", sa.Integer))
    op.add_column("trials", sa.Column("request_id", sa.Text))
    op.add_column("trials", sa.Column("is_excused", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("attempts", sa.Column("resumed_from", sa.BigInteger))
    op.add_column("attempts", sa.Column("kept_until", sa.BigInteger))
    op.add_column("points", sa.Column("serial", sa.BigInteger, nullable=False, server_default="0"))
    # Until now every attempt started afresh, and a curve was the latest attempt's.
    op.execute("UPDATE attempts SET kept_until = 0 WHERE number < (SELECT attempts FROM trials WHERE id = trial_id)")
    op.execute("UPDATE attempts SET kept_until = 0 WHERE trial_id IN (SELECT id FROM trials WHERE state = 'queued')")
    op.execute("DELETE FROM layers WHERE attempt_id IN (SELECT id FROM attempts WHERE kept_until = 0)")
