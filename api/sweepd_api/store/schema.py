"""The tables. A change here needs a migration; a test compares the two.

Times are seconds since 1970 on the database's clock. JSON is plain `JSON`, since JSONB reorders keys and
turns large floats into integers.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

Id = BigInteger().with_variant(Integer, "sqlite")
OPEN = text("ended_at IS NULL")
UNSENT = text("notice_due IS NOT NULL")

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)

sweeps = Table(
    "sweeps",
    metadata,
    Column("serial", Id, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("spec", JSON, nullable=False),
    Column("source", Text),  # the file that `sweepd run` read, for `--resume`
    Column("state", Text, nullable=False),
    Column("reason", Text),
    Column("length", Double),  # of the first completed trial that declared none
    Column("unread", JSON(none_as_null=True)),  # the hyperparameters that no completed trial has read
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("request_id", Text),
    Column("retries", Integer, nullable=False, server_default="0"),  # trials beyond the budget
    Column("resumed_at", Double),
    Column("distinct_trials", Integer),  # in place of the grid's size, once the space is edited or found used up
    Column("winner", Integer),  # of `confirm`
    Column("served_at", Double),  # when a worker last took one of its trials
    Column("space_version", Integer, nullable=False, server_default="1"),  # rises when its search space is edited
    Column("elapsed", Double, nullable=False, server_default="0"),  # see `queue/timekeeping.py`
    Column("search_error", Text),  # that has paused it; cleared when it is resumed
    Column("protocol", Integer, nullable=False, server_default="1"),  # the least that a worker must speak
    Column("resume_error", Text),  # why its script is no longer paused
    Index("ix_sweeps_request_id", "request_id", unique=True),
    CheckConstraint("(state IN ('running', 'paused')) = (ended_at IS NULL)", name="ended"),
    Index("ix_sweeps_state", "state"),
    sqlite_autoincrement=True,
)

trials = Table(
    "trials",
    metadata,
    Column("id", Id, primary_key=True),
    Column("sweep_id", Text, ForeignKey("sweeps.id", ondelete="CASCADE"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("params", JSON, nullable=False),
    Column("value", Double),  # always finite
    Column("reason", Text),
    Column("attempts", Integer, nullable=False),
    Column("worker", Text),
    Column("position", Double, nullable=False),
    Column("length", Double),
    Column("rungs", JSON, nullable=False),  # its value at each rung that it has reached
    Column("metrics", JSON, nullable=False),  # the latest of each, as text, since JSON has no NaN
    Column("points", BigInteger, nullable=False),
    Column("log_size", BigInteger, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("diagnosis", JSON(none_as_null=True)),
    Column("notes", JSON(none_as_null=True)),
    Column("split", JSON(none_as_null=True)),
    Column("retry_of", Integer),
    Column("request_id", Text),  # of the retry
    Column("is_excused", Boolean, nullable=False, server_default=false()),  # it is hidden from the search
    Column("confirms", Integer),
    Column("seed", BigInteger),  # if not the sweep's
    Column(
        "runs_alone", Boolean, nullable=False, server_default=false()
    ),  # since it ran out of memory on a shared device
    Column("revision", BigInteger, nullable=False, server_default="1"),  # rises within a sweep, under its lock
    Column("space_version", Integer, nullable=False, server_default="1"),
    Column("previews", JSON(none_as_null=True)),  # at each rung, its value with averaged weights, or null
    Column("train_losses", JSON(none_as_null=True)),  # at each rung, or null
    Column("optuna_state", JSON(none_as_null=True)),  # the system attributes of Optuna's sampler and pruner
    Column("split_plan", JSON(none_as_null=True)),  # see `queue/splits.py`
    Column("suggested", JSON(none_as_null=True)),  # the names that its Optuna objective has asked for
    Column("user_attrs", Text),  # as JSON that may hold NaN
    Column("is_added", Boolean, nullable=False, server_default=false()),  # by hand
    Column("parent", Integer),
    Column("fork", JSON(none_as_null=True)),  # see `ForkPoint`
    Column("changed", JSON(none_as_null=True)),  # the names that were given by hand, or differ from its parent's
    Column("unlike", Text),  # why its value cannot be compared with the search's
    Column("schedule", JSON(none_as_null=True)),  # of a replay: each later stage's rung count and hyperparameters
    Column("repeat_of", Integer),  # the first run of its configuration, which may be itself
    Column("repeat", Integer),  # its place among the sweep's repeats
    Column("repeats", JSON(none_as_null=True)),  # a summary, which all the runs of its configuration share
    Column("rung_metrics", JSON(none_as_null=True)),  # at each rung, its other objectives
    Column("metadata", JSON(none_as_null=True)),
    Column("max_group", Integer),  # since a larger fused group has failed
    Index("ix_trials_revision", "sweep_id", "revision"),
    UniqueConstraint("sweep_id", "number"),
    CheckConstraint("(state IN ('queued', 'running', 'paused')) = (ended_at IS NULL)", name="ended"),
    CheckConstraint("state != 'completed' OR value IS NOT NULL", name="completed_has_value"),
    CheckConstraint("ended_at IS NULL OR state = 'completed' OR reason IS NOT NULL", name="death_has_reason"),
    Index("ix_trials_parent", "sweep_id", "parent"),
    Index("ix_trials_state", "sweep_id", "state"),
    sqlite_autoincrement=True,
)

attempts = Table(
    "attempts",
    metadata,
    Column("id", Id, primary_key=True),
    Column("trial_id", Id, ForeignKey("trials.id", ondelete="CASCADE"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("token", Text, nullable=False, unique=True),
    Column("claim_id", Text, nullable=False, unique=True),
    Column("worker", Text, nullable=False),
    Column("sequence", BigInteger, nullable=False),
    Column("verdict_state", Text),
    Column("verdict_reason", Text),
    Column("started_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("ending", Text),
    Column("resumed_from", BigInteger),
    Column("kept_until", BigInteger),  # its points from this serial on have been replaced
    Column("start_seconds", Double),  # until its first step
    Column("paused_at", Double),  # when it was told to
    Column("heard_at", Double, nullable=False, server_default="0"),  # when its worker last called
    Column("seconds", Double, nullable=False, server_default="0"),  # in which its worker sent heartbeats
    Column("elapsed", Double),  # its sweep's, as far as this attempt has brought it
    Column("joined", BigInteger),  # the id of the attempt that began its fused group
    Column("shared_seconds", Double, nullable=False, server_default="0"),  # of `seconds`, the other members' part
    Column("was_regrouped", Boolean, nullable=False, server_default=false()),  # so it does not count against its trial
    UniqueConstraint("trial_id", "number"),
    CheckConstraint("(ending IS NULL) = (ended_at IS NULL)", name="ended"),
    Index("ix_attempts_one_holder", "trial_id", unique=True, sqlite_where=OPEN, postgresql_where=OPEN),
    Index("ix_attempts_expires_at", "expires_at"),
    sqlite_autoincrement=True,
)

points = Table(
    "points",
    metadata,
    Column("attempt_id", Id, ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("ordinal", BigInteger, primary_key=True),  # rises with each point of a trial
    Column("step", BigInteger, nullable=False),
    Column("position", Double, nullable=False),
    Column("length", Double),
    Column("value", Double),  # NULL is NaN, which SQLite cannot hold
    Column("serial", BigInteger, nullable=False, server_default="0"),
    Column("seconds", Double, nullable=False, server_default="0"),  # that the trial had run
    sqlite_with_rowid=False,
)

layers = Table(
    "layers",
    metadata,
    Column("attempt_id", Id, ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True),
    Column("step", BigInteger, primary_key=True),
    Column("sample", Text, nullable=False),  # as the API sends it
)

logs = Table(
    "logs",
    metadata,
    Column("trial_id", Id, ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True),
    Column("start", BigInteger, primary_key=True),  # in characters
    Column("text", Text, nullable=False),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("trial_id", Id, ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True),
    Column("step", BigInteger, primary_key=True),
    Column("content", JSON, nullable=False),
)

outputs = Table(
    "outputs",
    metadata,
    Column("trial_id", Id, ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("files", JSON, nullable=False),
    Column("weights", JSON(none_as_null=True)),
    Column("has_litter", Boolean, nullable=False),  # its folder may hold orphaned files
    Index("ix_outputs_has_litter", "has_litter"),
)

events = Table(
    "events",
    metadata,
    Column("id", Id, primary_key=True),  # in order within a sweep, whose lock their writer holds
    Column("sweep_id", Text, ForeignKey("sweeps.id", ondelete="CASCADE"), nullable=False),
    Column("trial", Integer),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("notice_due", Double),  # when to try the sweep's webhook; null once that is done with
    Index("ix_events_sweep", "sweep_id", "id"),
    Index("ix_events_trial", "sweep_id", "trial"),
    Index("ix_events_notice_due", "notice_due", sqlite_where=UNSENT, postgresql_where=UNSENT),
    sqlite_autoincrement=True,
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("sweep_id", Text),
    Column("problem", Text),
    Column("last_seen", Double, nullable=False),
    Column("has_left", Boolean, nullable=False),
    Column("device", JSON(none_as_null=True)),
    Column("capacity", JSON(none_as_null=True)),
)

bans = Table(
    "bans",
    metadata,
    Column("sweep_id", Text, ForeignKey("sweeps.id", ondelete="CASCADE"), primary_key=True),
    Column("worker", Text, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("until", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
)

ended_sessions = Table(
    "ended_sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),  # when its cookie would have run out anyhow
)

share_links = Table(
    "share_links",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("sweep_id", Text, ForeignKey("sweeps.id", ondelete="CASCADE"), nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
)
