"""Maps parameters to and from Optuna's distributions.

Choices and stepped ranges are sampled by index: Optuna compares categories with `==`, which confuses
`true` with 1 and cannot hash a list, and an index lets a list of numbers keep its order. A named
distribution is sampled by quantile, and so is a parameter with cases, within the one that holds.
"""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, create_trial

from sweepd.spec import Axis, Choice, Distribution
from sweepd.spec.space import Params, Space
from sweepd.spec.values import identity


class Distributions:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._axes = dict(sorted(space.axes.items()))  # because the order changes what a seeded sampler draws
        self.by_name = {
            name: FloatDistribution(0, 1) if name in space.cases else _distribution(axis)
            for name, axis in self._axes.items()
        }

    def decode(self, drawn: Mapping[str, Any]) -> Params:
        return self._space.configuration(
            lambda name, axis: axis.quantile(drawn[name]) if name in self._space.cases else _decode(axis, drawn[name])
        )

    def encode(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """An absent parameter is put in the middle, since Optuna models only those that every trial has."""
        return {
            name: self._share_in_case(name, params)
            if name in self._space.cases
            else _encode(axis, params.get(name, axis.quantile(0.5)))
            for name, axis in self._axes.items()
        }

    def holds(self, params: Mapping[str, Any]) -> bool:
        space = self._space
        axes = {name: space.case_of(name, params) if name in space.cases else axis for name, axis in self._axes.items()}
        return all(axis and axis.admits(params[name]) for name, axis in axes.items() if name in params)

    def frozen(self, params: Mapping[str, Any], **fields: Any) -> FrozenTrial:
        return create_trial(params=self.encode(params), distributions=self.by_name, **fields)

    def _share_in_case(self, name: str, params: Mapping[str, Any]) -> float:
        case = self._space.case_of(name, params)
        return case.share_of(params[name]) if name in params and isinstance(case, Axis) else 0.5


def _distribution(axis: Axis) -> BaseDistribution:
    if isinstance(axis, Distribution):
        return FloatDistribution(0, 1)
    if isinstance(axis, Choice):
        return IntDistribution(0, axis.size - 1) if axis.ordered else CategoricalDistribution(range(axis.size))
    if axis.size is None:
        return FloatDistribution(axis.min, axis.max, log=axis.log)
    return IntDistribution(int(axis.min), int(axis.max), log=True) if axis.log else IntDistribution(0, axis.size - 1)


def _decode(axis: Axis, coordinate: Any) -> Any:
    if isinstance(axis, Distribution):
        return axis.quantile(coordinate)
    if isinstance(axis, Choice):
        return axis.in_search_order[coordinate]
    return coordinate if axis.size is None or axis.log else axis.at(coordinate)


def _encode(axis: Axis, value: Any) -> Any:
    if isinstance(axis, Distribution):
        return axis.share_of(value)
    if isinstance(axis, Choice):
        return [identity(option) for option in axis.in_search_order].index(identity(value))
    return value if axis.size is None or axis.log else axis.index_of(value)
