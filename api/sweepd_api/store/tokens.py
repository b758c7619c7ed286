"""Named tokens, of which only the hashes are kept."""

from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from sweepd.protocol import Role
from sweepd_api.store.engines import insert_if_new
from sweepd_api.store.schema import tokens


class TokenRow(NamedTuple):
    name: str
    digest: str
    role: Role
    created_at: float


@dataclass(frozen=True)
class Tokens:
    connection: Connection

    def add(self, token: TokenRow) -> bool:
        """False if the name is taken."""
        return insert_if_new(self.connection, tokens, **token._asdict())

    def by_digest(self, digest: str) -> TokenRow | None:
        row = self.connection.execute(select(tokens).where(tokens.c.digest == digest)).first()
        return TokenRow(*row) if row else None

    def all(self) -> list[TokenRow]:
        return [TokenRow(*row) for row in self.connection.execute(select(tokens).order_by(tokens.c.name))]

    def remove(self, name: str) -> bool:
        return bool(self.connection.execute(delete(tokens).where(tokens.c.name == name)).rowcount)
