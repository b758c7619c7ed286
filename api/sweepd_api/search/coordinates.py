"""Places settings in a unit cube, where distance means something. Settings from before an edit may lie outside it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sweepd.spec import Axis, Choice, Distribution, Range
from sweepd.spec.space import Params, Space
from sweepd.spec.values import identity, is_number
from sweepd_api.search.history import Array

ABSENT = 0.5
FARTHEST = 0.5  # beyond the cube
_BATCH_FACTORS = ("batch_size", "accumulation_steps")


class Cube:
    """A *position* has one share for each axis. Its *features*, which the model sees, have a column for each
    category, and one for the effective batch."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._axes = space.axes
        self._spans = _batch_spans(space)
        self._widths = {name: 1 if name in space.cases else _width(axis) for name, axis in self._axes.items()}
        self.owners = [name for name, width in self._widths.items() for _ in range(width)]
        self.owners += ["effective batch"] * bool(self._spans)

    def positions(self, settings: Sequence[Mapping[str, Any]]) -> Array:
        columns = [
            [self._share_in_case(name, each) for each in settings]
            if name in self._space.cases
            else _shares(axis, name, settings)
            for name, axis in self._axes.items()
        ]
        return np.array(columns, dtype=float).T

    def settings(self, position: Array) -> Params:
        shares = dict(zip(self._axes, position.tolist(), strict=True))
        return self._space.configuration(lambda name, axis: _value(axis, shares[name]))

    def snapped(self, positions: Array) -> Array:
        """Moved to where a setting is."""
        positions = positions.clip(0, 1)
        if self._space.conditions or any(map(_is_stepped, self._axes.values())):
            return self.positions([self.settings(position) for position in positions])
        for column, axis in zip(positions.T, self._axes.values(), strict=True):
            if axis.size:
                column[:] = np.minimum(np.floor(column * axis.size), axis.size - 1) / max(axis.size - 1, 1)
        return positions

    def features(self, positions: Array) -> Array:
        columns = dict(zip(self._axes, positions.T, strict=True))
        features = []
        for name, width in self._widths.items():
            if width == 1:
                features.append(columns[name])
            else:
                features += [0.5 * np.isclose(columns[name] * (width - 1), place) for place in range(width)]
        if self._spans:
            features.append(sum(columns[name] * span for name, span in self._spans.items()) / sum(self._spans.values()))
        return np.array(features, dtype=float).T

    def _share_in_case(self, name: str, params: Mapping[str, Any]) -> float:
        case = self._space.case_of(name, params)
        return _shares(case, name, [params])[0] if isinstance(case, Axis) else ABSENT


def _is_stepped(axis: Axis) -> bool:
    return bool(axis.round if isinstance(axis, Distribution) else isinstance(axis, Range) and axis.size)


def _width(axis: Axis) -> int:
    return axis.size if isinstance(axis, Choice) and not axis.ordered and axis.size > 2 else 1


def _batch_spans(space: Space) -> dict[str, float]:
    """How many doublings each factor of the effective batch covers, if both are swept."""
    spans = {}
    for name in _BATCH_FACTORS:
        axis = space.parameters.get(name)
        values = [axis.min, axis.max] if isinstance(axis, Range) else axis.values if isinstance(axis, Choice) else []
        if len(values) < 2 or not all(is_number(value) and value > 0 for value in values):
            return {}
        spans[name] = math.log2(max(values) / min(values))
    return spans


def _shares(axis: Axis, name: str, settings: Sequence[Mapping[str, Any]]) -> list[float]:
    if isinstance(axis, Distribution):
        return [axis.share_of(each[name]) if is_number(each.get(name)) else ABSENT for each in settings]
    if isinstance(axis, Range):
        scale = math.log if axis.log else float
        low, span = scale(axis.min), scale(axis.max) - scale(axis.min)
        values = (each.get(name, "") for each in settings)
        shares = (
            (scale(value) - low) / span if is_number(value) and (value > 0 or not axis.log) else ABSENT
            for value in values
        )
        return [min(max(share, -FARTHEST), 1 + FARTHEST) for share in shares]
    places = {identity(value): place / max(axis.size - 1, 1) for place, value in enumerate(axis.in_search_order)}
    known = (places.get(identity(each[name])) if name in each else ABSENT for each in settings)
    return [
        _unlisted(axis, each[name]) if share is None else share for share, each in zip(known, settings, strict=True)
    ]


def _unlisted(axis: Choice, value: Any) -> float:
    if not (axis.ordered and (value is None or is_number(value))):
        return -FARTHEST
    below = sum(each is not None and (value is None or each < value) for each in axis.values)
    return (below - 0.5) / max(axis.size - 1, 1)


def _value(axis: Axis, share: float) -> Any:
    if not isinstance(axis, Range):
        return axis.quantile(share)
    return axis.own(axis.min ** (1 - share) * axis.max**share if axis.log else axis.min + share * (axis.max - axis.min))
