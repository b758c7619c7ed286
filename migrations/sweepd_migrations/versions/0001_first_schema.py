"""Sweeps, trials, attempts, points and logs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _owner(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], name=f"fk_{table}_{column}", ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "sweeps",
        sa.Column("serial", Id),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("source", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("length", sa.Double),
        sa.Column("unread", sa.JSON),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.PrimaryKeyConstraint("serial", name="pk_sweeps"),
        sa.UniqueConstraint("id", name="uq_sweeps_id"),
        sa.CheckConstraint("(state IN ('running', 'paused')) = (ended_at IS NULL)", name="ck_sweeps_ended"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_sweeps_state", "sweeps", ["state"])

    op.create_table(
        "trials",
        sa.Column("id", Id),
        sa.Column("sweep_id", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("params", sa.JSON, nullable=False),
        sa.Column("value", sa.Double),
        sa.Column("reason", sa.Text),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("worker", sa.Text),
        sa.Column("position", sa.Double, nullable=False),
        sa.Column("length", sa.Double),
        sa.Column("rungs", sa.JSON, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("points", sa.BigInteger, nullable=False),
        sa.Column("log_size", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.PrimaryKeyConstraint("id", name="pk_trials"),
        _owner("trials", "sweep_id", "sweeps.id"),
        sa.UniqueConstraint("sweep_id", "number", name="uq_trials_sweep_id_number"),
        sa.CheckConstraint("(state IN ('queued', 'running', 'paused')) = (ended_at IS NULL)", name="ck_trials_ended"),
        sa.CheckConstraint("state != 'completed' OR value IS NOT NULL", name="ck_trials_completed_has_value"),
        sa.CheckConstraint(
            "ended_at IS NULL OR state = 'completed' OR reason IS NOT NULL", name="ck_trials_death_has_reason"
        ),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_trials_state", "trials", ["sweep_id", "state", "value"])

    op.create_table(
        "attempts",
        sa.Column("id", Id),
        sa.Column("trial_id", Id, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("claim_id", sa.Text, nullable=False),
        sa.Column("worker", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("verdict_state", sa.Text),
        sa.Column("verdict_reason", sa.Text),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("ending", sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_attempts"),
        _owner("attempts", "trial_id", "trials.id"),
        sa.UniqueConstraint("token", name="uq_attempts_token"),
        sa.UniqueConstraint("claim_id", name="uq_attempts_claim_id"),
        sa.UniqueConstraint("trial_id", "number", name="uq_attempts_trial_id_number"),
        sa.CheckConstraint("(ending IS NULL) = (ended_at IS NULL)", name="ck_attempts_ended"),
        sqlite_autoincrement=True,
    )
    is_open = sa.text("ended_at IS NULL")
    op.create_index(
        "ix_attempts_one_holder",
        "attempts",
        ["trial_id"],
        unique=True,
        sqlite_where=is_open,
        postgresql_where=is_open,
    )
    op.create_index("ix_attempts_expires_at", "attempts", ["expires_at"])

    op.create_table(
        "points",
        sa.Column("attempt_id", Id),
        sa.Column("name", sa.Text),
        sa.Column("ordinal", sa.BigInteger),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("position", sa.Double, nullable=False),
        sa.Column("length", sa.Double),
        sa.Column("value", sa.Double),
        sa.PrimaryKeyConstraint("attempt_id", "name", "ordinal", name="pk_points"),
        _owner("points", "attempt_id", "attempts.id"),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "logs",
        sa.Column("trial_id", Id),
        sa.Column("start", sa.BigInteger),
        sa.Column("text", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("trial_id", "start", name="pk_logs"),
        _owner("logs", "trial_id", "trials.id"),
    )
