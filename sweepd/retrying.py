"""Repeats a request while the server is away."""

import itertools
import random
import time
from collections.abc import Callable
from typing import TypeVar

from sweepd.errors import NoRoom, Unavailable

Result = TypeVar("Result")


def persist(
    request: Callable[[], Result],
    goes_on: Callable[[Unavailable, float], bool],
    *,
    longest_pause: float = 3,
) -> Result:
    """`goes_on` is given each failure and the seconds since the first. A full disk is left to the caller."""
    first_failure = None
    for failures in itertools.count():
        try:
            return request()
        except NoRoom:
            raise
        except Unavailable as error:
            now = time.monotonic()
            first_failure = first_failure or now
            if not goes_on(error, now - first_failure):
                raise
        # With jitter, so that a restarted server is not met by every worker at once.
        time.sleep(min(0.1 * 2.0 ** min(failures, 10), longest_pause) * random.uniform(0.5, 1))
    raise AssertionError("unreachable")
