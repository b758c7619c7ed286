"""Refusals that several parts of the server give."""

from sweepd.errors import Refused
from sweepd.text import shortened


def no_such_sweep(sweep_id: str) -> Refused:
    return Refused(f"There is no sweep `{shortened(sweep_id, 60)}`; `sweepd status` lists them.", 404)
