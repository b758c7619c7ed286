"""Gathers what is logged into rows, as W&B does, and sends each to the trial."""

from __future__ import annotations

import atexit
import contextlib
import fnmatch
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_SUMMARIES: dict[str, Any] = {
    "min": min,
    "max": max,
    "first": lambda so_far, latest: so_far,
    "last": lambda so_far, latest: latest,
    "mean": lambda so_far, latest: so_far + latest,
}


class History:
    def __init__(self) -> None:
        self.step = 0
        self._row: dict[str, float] = {}
        self._wanted: dict[str, list[str]] = {}  # the summaries of each pattern of names
        self._summaries: dict[str, tuple[float, int]] = {}
        send(logs_to_wandb=True)
        atexit.register(self.commit)

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        if step is not None and step < self.step:
            print(f"wandb: step {step} is behind step {self.step}, so its figures are dropped.", file=sys.stderr)
            return
        if step is not None and step > self.step:
            self.commit()
            self.step = int(step)
        self._row.update(numbers_in(data))
        if commit or (commit is None and step is None):
            self.commit()
            self.step += 1

    def commit(self) -> None:
        row, self._row = self._row, {}
        if row:
            send(values={**row, **dict(self._summarised(row))}, step=self.step)

    def define(self, pattern: str, summary: str | None) -> None:
        self._wanted[pattern] = [kind for kind in (summary or "").replace(" ", "").split(",") if kind in _SUMMARIES]

    def _summarised(self, row: Mapping[str, float]) -> Iterator[tuple[str, float]]:
        for pattern, kinds in self._wanted.items():
            for name in (name for name in row if kinds and (name == pattern or fnmatch.fnmatchcase(name, pattern))):
                for kind in kinds:
                    so_far, count = self._summaries.get(f"{name}.{kind}", (math.nan, 0))
                    so_far = _SUMMARIES[kind](so_far, row[name]) if count else row[name]
                    self._summaries[f"{name}.{kind}"] = so_far, count + 1
                    yield f"{name}.{kind}", so_far / (count + 1 if kind == "mean" else 1)


def numbers_in(data: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, float]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{above}{key}.")
        elif hasattr(type(value), "__float__") and not isinstance(value, str):
            with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):  # it holds several
                yield f"{above}{key}", float(value.item() if hasattr(value, "item") else value)


def send(**news: Any) -> None:
    """Through the hook, or else a file. In a function's trial there is neither, but a `sweepd` that is imported."""
    if "_sweepd_hook.channel" in sys.modules:
        sys.modules["_sweepd_hook.channel"].send(**json.loads(json.dumps(news)))
        return
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) != "0":
        return
    if path := os.environ.get("SWEEPD_REPORTS"):
        with open(path, "ab", buffering=0) as file:  # noqa: PTH123
            file.write(json.dumps(news).encode() + b"\n")
    elif news.get("values") and "sweepd.current" in sys.modules:
        sys.modules["sweepd.current"].report(news["values"], step=news.get("step"))
