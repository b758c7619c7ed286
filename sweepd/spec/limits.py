"""The sweep's keys that bound a trial: its memory, its time, its silences and its checkpoints."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sweepd.spec.mistakes import Section, got
from sweepd.spec.values import WHOLE

MAX_CHECKPOINT_BYTES = 200 * 10**9
TIME_LIMITS = ("timeout", "time_limit", "max_time", "walltime")  # what other tools call `resources.time`

_AMOUNT = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*", re.ASCII | re.IGNORECASE)
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400}
_BYTES = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1_000**power for power, prefix in enumerate("kmgt", 1)},
    # A bare letter is binary, as it is to Slurm and Docker.
    **{f"{prefix}{suffix}": 1_024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "i", "ib")},
}


def _amount(written: object, units: Mapping[str, int], least: float, most: float, expected: str) -> float:
    amount = math.nan
    if isinstance(written, int | float) and not isinstance(written, bool):
        amount = written
    elif isinstance(written, str) and (match := _AMOUNT.fullmatch(written)):
        amount = float(match[1]) * units.get(match[2].lower(), math.nan)
    if not least <= amount <= most:
        raise ValueError(f"expected {expected}, {got(written)}.")
    return amount


def _seconds(written: object) -> object:
    if written in ("auto", None):
        return written
    return _amount(written, _SECONDS, 0.1, 365 * 86_400, "`auto`, null, or a time such as `90s`, `10m` or `2h`")


def _span(written: object) -> float:
    return _amount(written, _SECONDS, 0.1, 365 * 86_400, "a time such as `90s`, `10m` or `2h`")


def _memory(written: object) -> int:
    return round(_amount(written, _BYTES, 10**6, 2**53, "a size of 1MB or more, such as `500MB` or `16GB`"))


def _checkpoint_size(written: object) -> int:
    return round(_amount(written, _BYTES, 0, MAX_CHECKPOINT_BYTES, "a size of up to 200GB, such as `500MB` or `2GB`"))


_WRITTEN_TIME = BeforeValidator(_seconds, json_schema_input_type=float | str | None)
Span = Annotated[float, BeforeValidator(_span, json_schema_input_type=float | str)]
StallTimeout = Annotated[float | Literal["auto"] | None, _WRITTEN_TIME]


class Resources(Section):
    example = "{gpus: 2, host_memory: 16GB}"
    hints = dict.fromkeys(TIME_LIMITS, "did you mean `time`?")

    gpus: Annotated[int, Field(strict=True, ge=0, le=64), WHOLE] | None = None  # by default one, if the worker has one
    processes: Annotated[int, Field(strict=True, ge=1, le=256), WHOLE] | None = None
    host_memory: Annotated[int, BeforeValidator(_memory, json_schema_input_type=int | str)] | None = None
    time: Span | None = Field(None, exclude_if=lambda time: time is None)  # then it is stopped, and its value stands


class Checkpoints(Section):
    example = "{keep: 3, max_size: 2GB}"

    keep: Annotated[int, Field(strict=True, ge=0, le=10**6)] = 3
    max_size: Annotated[int, BeforeValidator(_checkpoint_size, json_schema_input_type=int | str)] = 20 * 10**9
    every: Annotated[float | Literal["auto"] | None, _WRITTEN_TIME] = "auto"
