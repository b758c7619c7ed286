"""Each trial's diagnosis, notes and split, and samples of its layers."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Id = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    for name in ("diagnosis", "notes", "split"):
        op.add_column("trials", sa.Column(name, sa.JSON))
    op.create_table(
        "layers",
        sa.Column("attempt_id", Id),
        sa.Column("step", sa.BigInteger),
        sa.Column("sample", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("attempt_id", "step", name="pk_layers"),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_layers_attempt_id", ondelete="CASCADE"),
    )
