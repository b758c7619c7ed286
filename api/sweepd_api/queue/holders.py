"""Tells a trial's holder from a worker whose attempt is over."""

from sweepd.errors import Refused
from sweepd_api.store import AttemptRow

_REFUSALS = {
    "cancelled": "the sweep was cancelled",
    "expired": "its lease ran out",
    "finished": "it has already finished",
    "paused": "the trial was paused",
    "handed_back": "it was handed back",
    "set_aside": "it was left to another worker",
}


def known(attempt: AttemptRow | None) -> AttemptRow:
    if attempt is None:
        raise Refused("This attempt token is unknown, or its sweep was deleted; claim a trial to get one.", 409)
    return attempt


def holder(attempt: AttemptRow | None) -> AttemptRow:
    attempt = known(attempt)
    if attempt.ending:
        raise Refused(f"This attempt is over: {_REFUSALS[attempt.ending]}.", 409)
    return attempt
