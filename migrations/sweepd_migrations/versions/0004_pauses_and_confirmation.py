"""What starting and pausing cost; runs on other seeds; a space that has changed or been used up."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("sweeps", sa.Column("distinct_trials", sa.Integer))
    op.add_column("sweeps", sa.Column("winner", sa.Integer))
    op.add_column("trials", sa.Column("confirms", sa.Integer))
    op.add_column("trials", sa.Column("seed", sa.BigInteger))
    op.add_column("attempts", sa.Column("start_seconds", sa.Double))
    op.add_column("attempts", sa.Column("paused_at", sa.Double))
