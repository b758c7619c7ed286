"""The time that a sweep is charged for, which is only time in which a worker was sending heartbeats for it.

It is summed from the gaps between a worker's calls, and never taken from two distant readings of the clock. So a
sleep, a power cut and a clock that jumps cost nothing.

A sweep's `elapsed` is the time in which at least one trial ran. To keep reports from all writing to the sweep's row,
each attempt takes a copy as it starts, adds its own time to that, and writes it back as it ends. The largest holds.
"""

from typing import Any

from sweepd.protocol import HEARTBEAT_SECONDS, Write
from sweepd_api.store import AttemptRow, SweepRow, Transaction, TrialRow

MISSED_HEARTBEATS = 4  # a longer silence is not charged; a guess


def elapsed(tx: Transaction, sweep: SweepRow) -> float:
    furthest = tx.attempts.furthest_open(sweep.id)
    return max(sweep.elapsed, furthest[0]) if furthest else sweep.elapsed


def at_start(tx: Transaction, sweep: SweepRow, trial: TrialRow) -> float | None:
    """A new attempt's `elapsed`. Retries and the runs of `confirm` are beyond the budget, and so have none."""
    if trial.is_extra:
        return None
    seconds, heard_at = tx.attempts.furthest_open(sweep.id) or (0, tx.now)
    silence = tx.now - heard_at  # or each start would lose the time since the last heartbeat
    return max(sweep.elapsed, seconds + silence if 0 < silence <= 1.5 * HEARTBEAT_SECONDS else seconds)


def at_write(attempt: AttemptRow, write: Write, now: float, lease: float) -> dict[str, Any]:
    """The changes to an attempt whose worker has just called."""
    gap = now - attempt.heard_at
    longest = min(MISSED_HEARTBEATS * (write.heartbeat_seconds or lease), lease)
    charged = gap if 0 <= gap <= longest else 0
    return {
        "heard_at": now,
        "seconds": attempt.seconds + charged,
        "shared_seconds": attempt.shared_seconds + charged * (1 - write.share),
        "elapsed": None if attempt.elapsed is None else attempt.elapsed + charged,
        "paused_at": attempt.paused_at and attempt.paused_at + gap - charged,  # a pause's cost is measured from it
    }


def at_end(tx: Transaction, attempt: AttemptRow) -> None:
    if attempt.elapsed and attempt.elapsed > tx.sweeps.get(attempt.sweep_id).elapsed:
        tx.sweeps.update(attempt.sweep_id, elapsed=attempt.elapsed)
