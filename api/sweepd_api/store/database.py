"""Transactions.

SQLite has one writer at a time. On Postgres a writer locks rows, always in this order, so that none can
deadlock: the sweep, then the attempt, then the trial.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from sweepd.errors import InputError, Unavailable
from sweepd_api.store.attempts import Attempts
from sweepd_api.store.curves import Curves
from sweepd_api.store.engines import make_engine, parse_url
from sweepd_api.store.layers import Layers
from sweepd_api.store.logs import Logs
from sweepd_api.store.migrate import is_current, migrate
from sweepd_api.store.sweeps import Sweeps
from sweepd_api.store.trials import Trials

# `now()` is whole seconds on SQLite, and the transaction's start on Postgres.
_CLOCK = {
    "sqlite": text("SELECT (julianday('now') - 2440587.5) * 86400"),
    "postgresql": text("SELECT extract(epoch FROM clock_timestamp())"),
}


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.sweeps = Sweeps(connection)
        self.trials = Trials(connection)
        self.attempts = Attempts(connection)
        self.curves = Curves(connection)
        self.layers = Layers(connection)
        self.logs = Logs(connection)

    @cached_property
    def now(self) -> float:
        """The database's clock, the only one that every server shares."""
        return float(self._connection.execute(_CLOCK[self._connection.dialect.name]).scalar_one())


class Store:
    def __init__(self, database: str, *, create: bool = True) -> None:
        """Open `database`, a URL or an SQLite file's path, and migrate it."""
        url = parse_url(database)
        self.location = url.database if url.drivername == "sqlite" else str(url.set(drivername="postgresql", query={}))
        if url.drivername == "sqlite" and not (create or Path(url.database or "").exists()):
            raise InputError(f"There is no database at {self.location}. Check --db or SWEEPD_DB.")
        self._writer = make_engine(url)
        one_snapshot = {"isolation_level": "REPEATABLE READ"} if self._writer.name == "postgresql" else {}
        self._reader = self._writer.execution_options(reads=True, **one_snapshot)
        try:
            with self._reader.begin() as connection:
                current = is_current(connection)
            if not current:
                migrate(url)
        except DBAPIError as error:
            raise InputError(
                f"Cannot open the database at {self.location}: {_cause(error)}. Check --db or SWEEPD_DB."
            ) from error

    def read(self) -> AbstractContextManager[Transaction]:
        return self._transaction(self._reader)

    def write(self) -> AbstractContextManager[Transaction]:
        return self._transaction(self._writer)

    def close(self) -> None:
        self._writer.dispose()

    @contextmanager
    def _transaction(self, engine: Engine) -> Iterator[Transaction]:
        try:
            with engine.begin() as connection:
                yield Transaction(connection)
        except (OperationalError, PoolTimeout) as error:
            raise Unavailable(f"The server's database is unavailable: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
