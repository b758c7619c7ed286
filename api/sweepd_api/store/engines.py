"""Connects to SQLite or Postgres, with the settings under which the two behave alike."""

import sqlite3
import time
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from sweepd.errors import InputError

BUSY_SECONDS = 30
_EXAMPLES = "use a file's path, sqlite:///sweeps.db or postgresql://user:password@host/database"


def parse_url(database: str) -> URL:
    try:
        url = make_url(database) if "://" in database else URL.create("sqlite", database=database)
    except (ArgumentError, ValueError):
        raise InputError(f"The database URL cannot be read; {_EXAMPLES}.") from None
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise InputError(f"`{backend}` databases are not supported; {_EXAMPLES}.")
    if url.database in (None, "", ":memory:"):
        raise InputError(f"An SQLite database in memory would lose the sweeps; {_EXAMPLES}.")
    return url.set(drivername="sqlite", database=str(Path(url.database or "").expanduser().absolute()))


def make_engine(url: URL, *, foreign_keys: bool = True) -> Engine:
    if url.get_backend_name() == "sqlite":
        return _sqlite_engine(url, foreign_keys)
    try:
        return create_engine(url, pool_pre_ping=True, pool_size=10, connect_args={"connect_timeout": 10})
    except ImportError:
        raise InputError("Postgres needs a driver: pip install 'psycopg[binary]'") from None


def _sqlite_engine(url: URL, foreign_keys: bool) -> Engine:
    folder = Path(url.database or "").parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make {folder} for the database: {error.strerror}. Choose another with --db."
        ) from None
    engine = create_engine(url, connect_args={"timeout": BUSY_SECONDS})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: Any) -> None:
        connection.isolation_level = None  # the driver's own transactions begin too late, and lose updates
        _switch_to_wal(connection)
        connection.execute(f"PRAGMA foreign_keys = {int(foreign_keys)}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A reader that turns writer fails at once instead of waiting, so writers take the lock up front.
        connection.exec_driver_sql("BEGIN" if connection.get_execution_options().get("reads") else "BEGIN IMMEDIATE")

    return engine


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    """The switch ignores the busy timeout, so servers that start together must retry it."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
