"""Adds the groups in which trials are fused."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("trials", sa.Column("max_group", sa.Integer))
    op.add_column("attempts", sa.Column("joined", sa.BigInteger))
    op.add_column("attempts", sa.Column("shared_seconds", sa.Double, nullable=False, server_default="0"))
    op.add_column("attempts", sa.Column("was_regrouped", sa.Boolean, nullable=False, server_default=sa.false()))
