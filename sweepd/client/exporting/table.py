"""Trials as rows."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from sweepd.protocol import SweepInfo, TrialInfo

_FIRST = ("number", "state", "value")
_LAST = (
    "reason",
    "progress",
    "attempts",
    "seed",
    "retry_of",
    "confirms",
    "worker",
    "started_at",
    "ended_at",
    "space_version",
)
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def columns(info: SweepInfo, trials: Sequence[TrialInfo]) -> list[str]:
    """The prefixes keep users' names apart from ours, and from the start of a cell."""
    params = dict.fromkeys([*info.spec.parameters, *(name for trial in trials for name in trial.params)])
    metrics = sorted({name for trial in trials for name in trial.metrics})
    return [*_FIRST, *(f"params.{name}" for name in params), *(f"metrics.{name}" for name in metrics), *_LAST]


def row(trial: TrialInfo) -> dict[str, Any]:
    own = {name: getattr(trial, name) for name in (*_FIRST, *_LAST)}
    params = {f"params.{name}": value for name, value in trial.params.items()}
    return own | params | {f"metrics.{name}": value for name, value in trial.metrics.items()}


def as_csv(info: SweepInfo, trials: Sequence[TrialInfo]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns(info, trials), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _cell(name, value) for name, value in row(trial).items()} for trial in trials)
    return text.getvalue()


def _cell(name: str, value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")) else value
    if isinstance(value, list | dict | bool) or (value is None and name.startswith("params.")):
        return json.dumps(value, ensure_ascii=False)
    return value.isoformat() if hasattr(value, "isoformat") else value
