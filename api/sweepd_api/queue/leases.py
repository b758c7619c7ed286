"""The loop that takes trials back from workers that have gone silent."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

from sweepd.errors import Unavailable
from sweepd_api.queue.transitions import extend_leases, requeue_expired
from sweepd_api.store import Store

log = logging.getLogger(__name__)


class LeaseWatcher:
    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._last_pass = -math.inf

    def check(self, now: float) -> None:
        """One pass. After a gap (a restart, a database outage, a laptop's sleep) the silence was ours."""
        if now - self._last_pass > self._lease / 2:
            extend_leases(self._store, self._lease)
        requeue_expired(self._store)
        self._last_pass = now

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._run, args=[done], name="leases")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _run(self, done: threading.Event) -> None:
        while not done.is_set():
            try:
                self.check(time.time())  # the monotonic clock stands still while a machine sleeps
            except Unavailable as error:
                log.warning("%s", error)
            except Exception:
                log.exception("Could not check the leases; will try again.")
            done.wait(min(self._lease / 4, 5))
