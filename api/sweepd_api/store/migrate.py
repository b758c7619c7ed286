"""Moves a whole database: up to this release's schema, or into another database of either kind."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import URL, Connection, delete, func, insert, inspect, select, text

from sweepd.errors import InputError, SweepdError
from sweepd_api.store.engines import make_engine
from sweepd_api.store.schema import metadata, workers

REVISION = "0015"
ROWS_PER_INSERT = 500
_ADVISORY_LOCK = 0x737765657064  # "sweepd"


def is_current(connection: Connection) -> bool:
    """Whether the schema is this release's. It does without Alembic, which is slow to import."""
    return _revision(connection) == REVISION


def migrate(url: URL, target: str = REVISION) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", "sweepd_migrations:.")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    # With foreign keys on, rebuilding an SQLite table would delete its children.
    engine = make_engine(url, foreign_keys=False)
    try:
        with engine.begin() as connection:
            if engine.name == "postgresql":
                connection.execute(text("SET LOCAL lock_timeout = 0"))  # another server's migration may take long
                connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
            if (revision := _revision(connection)) not in {None, *known}:
                raise InputError(
                    f"The database at {url} has schema `{revision}`, from a newer sweepd or another program; "
                    "upgrade sweepd, or choose another database with --db."
                )
            config.attributes["connection"] = connection
            command.upgrade(config, target)
            if engine.name == "sqlite" and connection.exec_driver_sql("PRAGMA foreign_key_check").first():
                raise SweepdError(f"Migrating {url} would orphan rows, so it was left unchanged.")
    finally:
        engine.dispose()


def copy_rows(source: Connection, target: Connection) -> None:
    """Copies every row into an empty database of the same schema."""
    target.execute(delete(workers))
    for table in metadata.sorted_tables:
        for rows in source.execute(select(table).execution_options(yield_per=ROWS_PER_INSERT)).mappings().partitions():
            target.execute(insert(table), [*map(dict, rows)])
        if target.dialect.name == "postgresql" and (counter := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, counter.name)
            target.execute(select(func.setval(sequence, func.max(counter))))


def copy_pages(source: Connection, path: Path) -> None:
    """Copies an SQLite database as the open transaction sees it. This is far quicker than copying its rows."""
    live = source.connection.driver_connection
    assert isinstance(live, sqlite3.Connection)
    try:
        with closing(sqlite3.connect(path)) as copy:
            live.backup(copy)
            copy.execute("VACUUM")  # or it would hold what is left of deleted sweeps
    except sqlite3.Error as error:
        raise OSError(0, str(error)) from error


def is_sound(path: Path) -> bool:
    """Whether a file is an undamaged SQLite database of sweeps. SQLite takes an empty file for a new database."""
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("SELECT 1 FROM sweeps LIMIT 1")
            return database.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except sqlite3.DatabaseError:
        return False


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.execute(text("SELECT version_num FROM alembic_version")).scalar()
