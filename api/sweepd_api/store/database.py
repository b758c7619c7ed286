"""The `Store`, its transactions, and the database's clock.

SQLite has one writer at a time. On Postgres a writer locks rows, always in this order, so that no two writers can
deadlock: the sweep, then the attempt, then the trial.

On a full disk even a deletion fails, since SQLite first writes it to the write-ahead log. So some space is reserved in
a file beside the database, and a sweep's rows are deleted a few at a time.
"""

import contextlib
import random
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sqlalchemy import Column, ColumnElement, Connection, Engine, Table, delete, func, select, text, tuple_, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from sweepd.errors import InputError, Unavailable
from sweepd_api.store import migrate, schema
from sweepd_api.store.attempts import Attempts
from sweepd_api.store.curves import Curves, Layers, Logs
from sweepd_api.store.engines import BUSY_SECONDS, make_engine, parse_url
from sweepd_api.store.events import Events
from sweepd_api.store.outputs import Outputs
from sweepd_api.store.schema import attempts, events, layers, logs, points, trials
from sweepd_api.store.sweeps import SweepRow, Sweeps
from sweepd_api.store.tokens import Tokens
from sweepd_api.store.trials import TrialRow, Trials
from sweepd_api.store.workers import Workers

Clock = Callable[[], float]

CLOCK_CHECK_SECONDS = 1
MAX_NOTICE_DELAY_SECONDS = 60  # so that a webhook that is being called is not due again at once

_NOW = text("SELECT extract(epoch FROM clock_timestamp())")  # `now()` would be the start of the transaction
# Postgres's codes for outages that its driver files under other errors.
_ENDED_AS_IDLE, _READ_ONLY = "25P03", "25006"

RESERVE_BYTES = 5 * 2**20  # more than the log holds when SQLite checkpoints it
WORKING_BYTES = 2**20  # left free, for the log to grow into
ROWS_PER_TRIAL = 50  # a guess at the size of a trial's own rows, counted in points


class DatabaseFull(Unavailable):
    """A write has failed, probably because the disk is full."""


class Transaction:
    def __init__(self, store: "Store", connection: Connection, *, writes: bool) -> None:
        self.store = store
        self.writes = writes
        self.began = time.monotonic()  # before its snapshot is taken
        self._connection = connection
        self.sweeps = Sweeps(connection)
        self.trials = Trials(connection)
        self.attempts = Attempts(connection)
        self.curves = Curves(connection)
        self.layers = Layers(connection)
        self.logs = Logs(connection)
        self.outputs = Outputs(connection)
        self.events = Events(connection)
        self.workers = Workers(connection)
        self.tokens = Tokens(connection)
        self.deletion = BatchedDeletion(connection)

    @cached_property
    def now(self) -> float:
        return self.store.clock(self._connection)

    def record(self, subject: SweepRow | TrialRow, kind: str, message: str) -> None:
        """Adds an event to the history of a sweep or a trial."""
        if isinstance(subject, TrialRow):
            self.events.add(subject.sweep_id, subject.number, self.now, kind, message)
        else:
            notifies = bool(subject.spec.webhook) and kind in ("finished", "failed", "cancelled", "paused")
            self.events.add(subject.id, None, self.now, kind, message, notifies=notifies)

    def is_empty(self) -> bool:
        return not any(self._connection.scalar(select(select(it).exists())) for it in (schema.sweeps, schema.tokens))

    def copy_into(self, other: "Transaction") -> None:
        """Copies all that this transaction sees into an empty database."""
        migrate.copy_rows(self._connection, other._connection)

    def save_as(self, path: Path) -> None:
        """Saves all that this transaction sees as a new SQLite database."""
        if self._connection.dialect.name == "sqlite":
            migrate.copy_pages(self._connection, path)
        else:
            with closing(Store(str(path))) as copy, copy.write() as tx:
                self.copy_into(tx)

    def disable_timeouts(self) -> None:
        """Lets a reader stay open while files are copied, even where the database's owner has set time limits."""
        if self._connection.dialect.name == "postgresql":
            for limit in ("idle_in_transaction_session_timeout", "statement_timeout"):
                self._connection.exec_driver_sql(f"SET LOCAL {limit} = 0")

    def pull_back_future_times(self, longest_ban: float) -> None:
        """After the clock has gone back, moves back the stored times that would otherwise lie in the future."""
        latest: dict[Column[float], float] = {
            schema.sweeps.c.served_at: self.now,
            schema.sweeps.c.resumed_at: self.now,
            schema.workers.c.last_seen: self.now,
            schema.events.c.notice_due: self.now + MAX_NOTICE_DELAY_SECONDS,
            schema.bans.c.until: self.now + longest_ban,
        }
        for column, limit in latest.items():
            key = column.table.primary_key.columns
            late = select(*key).where(column > limit).with_for_update(skip_locked=True, key_share=True)
            self._connection.execute(update(column.table).where(tuple_(*key).in_(late)).values({column: limit}))

    def count_by_state(self) -> dict[str, dict[str, int]]:
        """Counts the sweeps and trials in each state, and the attempts with each ending."""
        kinds = schema.sweeps.c.state, schema.trials.c.state, schema.attempts.c.ending
        rows = {kind.table.name: self._connection.execute(select(kind, func.count()).group_by(kind)) for kind in kinds}
        return {table: {row[0]: row[1] for row in counts} for table, counts in rows.items()}


class Store:
    def __init__(self, database: str, *, create: bool = True, clock: Clock | None = None) -> None:
        """Opens and migrates `database`, a URL or an SQLite file's path. `clock` replaces the database's clock."""
        self.outages = 0  # how many transactions have failed because the database was unavailable
        self.clock: Callable[[Connection], float] = (lambda _: clock()) if clock else _DatabaseClock().now
        url = parse_url(database)
        self.location = url.database if url.drivername == "sqlite" else str(url.set(drivername="postgresql", query={}))
        if url.drivername == "sqlite" and not (create or Path(url.database or "").exists()):
            raise InputError(f"There is no database at {self.location}. Check --db or SWEEPD_DB.")
        self._writer = make_engine(url)
        self._write_lock = threading.Lock()
        self._reader = self._writer.execution_options(reads=True)
        self._plain_reader = self._writer.execution_options(reads=True, snapshot=False)
        self._reserve = Reserve(url.database or "") if url.drivername == "sqlite" else None
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._open()
            except DatabaseFull:  # even a reader needs a little space, and must be able to find the sweep to delete
                with self.using_reserve():
                    self._open()
            on_failure.pop_all()

    def read(self, *, snapshot: bool = True) -> AbstractContextManager[Transaction]:
        """Without a `snapshot`, each statement sees the latest commit, and Postgres takes two round trips fewer."""
        return self._transaction(self._reader if snapshot else self._plain_reader)

    def write(self) -> AbstractContextManager[Transaction]:
        return self._transaction(self._writer)

    def keep_reserve(self) -> None:
        """Sets aside the disk space that it takes to delete a sweep from a full disk."""
        if self._reserve:
            self._reserve.fill()

    @contextmanager
    def using_reserve(self) -> Iterator[None]:
        with self._reserve.released() if self._reserve else nullcontext():
            try:
                yield
            finally:
                self.empty_log(shrink=True)  # which gives the space back

    def empty_log(self, *, shrink: bool = False) -> None:
        """Checkpoints SQLite's write-ahead log without waiting, so that the log is reused instead of growing."""
        if self._writer.name == "sqlite":
            with suppress(sqlite3.Error), closing(sqlite3.connect(self.location or "", timeout=0)) as connection:
                connection.execute(f"PRAGMA wal_checkpoint({'TRUNCATE' if shrink else 'PASSIVE'})")

    def close(self) -> None:
        self._writer.dispose()

    def _open(self) -> None:
        try:
            with self._reader.begin() as connection:
                current = migrate.is_current(connection)
            if not current:
                migrate.migrate(self._writer.url)
        except (DBAPIError, self._writer.dialect.loaded_dbapi.Error) as error:
            problem = f"Cannot open the database at {self.location}: {_cause(error)}."
            if _may_be_full(error):
                raise DatabaseFull(f"{problem} If its disk is full, free some room.") from error
            raise InputError(f"{problem} Check --db or SWEEPD_DB.") from error

    @contextmanager
    def _transaction(self, engine: Engine) -> Iterator[Transaction]:
        writes, driver = engine is self._writer, engine.dialect.loaded_dbapi
        try:
            with self._queue_to_write() if writes else nullcontext(), engine.begin() as connection:
                yield Transaction(self, connection, writes=writes)
        except (DBAPIError, PoolTimeout, driver.Error) as error:
            cause = getattr(error, "orig", error)
            code = getattr(cause, "sqlstate", None)
            is_cut_off = code in (_ENDED_AS_IDLE, _READ_ONLY) or getattr(error, "connection_invalidated", False)
            if not (is_cut_off or isinstance(cause, (driver.OperationalError, PoolTimeout))):
                raise
            if code == _READ_ONLY:  # a failover has made it a standby, and new connections may reach the new primary
                self._writer.dispose()
            self.outages += 1
            problem = f"The server's database is unavailable: {_cause(error)}"
            if _may_be_full(error):
                self.empty_log()  # the database itself may have room, where a deleted sweep was
                advice = "if its disk is full, free some room, as with `sweepd delete`, and work will go on"
                raise DatabaseFull(f"{problem}; {advice}.") from error
            raise Unavailable(f"{problem}.") from error

    @contextmanager
    def _queue_to_write(self) -> Iterator[None]:
        """SQLite makes waiting writers poll at growing intervals, so this server's writers queue on a lock instead."""
        has_lock = self._writer.name == "sqlite" and self._write_lock.acquire(timeout=BUSY_SECONDS)
        try:
            yield
        finally:
            if has_lock:
                self._write_lock.release()


class Reserve:
    def __init__(self, database: str) -> None:
        self._file = Path(f"{database}-reserve")

    def fill(self) -> None:
        """Takes what space it can. The bytes are random, since some file systems do not store zeros."""
        with contextlib.suppress(OSError), self._file.open("ab") as file:
            free = shutil.disk_usage(self._file).free
            lacking = min(RESERVE_BYTES - file.tell(), max(free - WORKING_BYTES, free // 2))
            file.write(random.randbytes(max(lacking, 0)))

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # only a server makes one
                self._file.unlink()
                stack.callback(self.fill)
            yield


@dataclass(frozen=True)
class BatchedDeletion:
    connection: Connection

    def delete_batch(self, sweep_id: str, most_rows: int) -> bool:
        """Deletes some of a sweep's rows, from its last trials back. Returns False once the rest can go at once."""
        if self.connection.dialect.name != "sqlite":
            return False
        last = select(trials.c.id).where(trials.c.sweep_id == sweep_id).order_by(trials.c.number.desc())
        trial_ids = self.connection.scalars(last.limit(most_rows // ROWS_PER_TRIAL + 1)).all()
        attempt_ids = select(attempts.c.id).where(attempts.c.trial_id.in_(trial_ids))
        conditions = {
            points: points.c.attempt_id.in_(attempt_ids),
            layers: layers.c.attempt_id.in_(attempt_ids),
            logs: logs.c.trial_id.in_(trial_ids),
            trials: trials.c.id.in_(trial_ids),
            events: events.c.sweep_id == sweep_id,
        }
        return any(self._delete(table, condition, most_rows) for table, condition in conditions.items())

    def _delete(self, table: Table, condition: ColumnElement[bool], limit: int) -> int:
        chosen = select(*table.primary_key).where(condition).limit(limit).correlate(None)
        return self.connection.execute(delete(table).where(tuple_(*table.primary_key).in_(chosen))).rowcount


class _DatabaseClock:
    """The only clock that every server shares. With SQLite it is this machine's.

    Postgres's clock is read now and then, and its offset is added to this machine's in between.
    """

    def __init__(self) -> None:
        self._read_at = self._offset = 0.0

    def now(self, connection: Connection) -> float:
        if connection.dialect.name != "sqlite" and abs((asked := time.time()) - self._read_at) > CLOCK_CHECK_SECONDS:
            theirs = float(connection.execute(_NOW).scalar_one())
            self._read_at = time.time()
            # Corrected only as far as the answer proves it wrong, so that a slow answer moves nothing.
            self._offset = min(max(self._offset, theirs - self._read_at), theirs - asked)
        return time.time() + self._offset


def _may_be_full(error: Exception) -> bool:
    return bool(re.search("is full|No space|disk I/O", _cause(error)))


def _cause(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
