"""Maps parameters to and from the coordinates that samplers work in.

Choices and stepped ranges are sampled by index: Optuna compares categories with `==`, which confuses
`true` with 1 and cannot hash a list, and an index lets a list of numbers keep its order.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sweepd.spec import Choice, Constant, Parameter, Range
from sweepd.spec.parameters import identity

Params = dict[str, Any]


class Space:
    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        # Sorted, because the order changes what a seeded sampler draws.
        self._axes = {name: axis for name, axis in sorted(parameters.items()) if not isinstance(axis, Constant)}
        self.distributions = {name: _distribution(axis) for name, axis in self._axes.items()}

    def decode(self, coordinates: Mapping[str, Any]) -> Params:
        return self._with_constants({name: _decode(axis, coordinates[name]) for name, axis in self._axes.items()})

    def encode(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode(axis, params[name]) for name, axis in self._axes.items()}

    def cell(self, index: int) -> Params:
        """The grid's cells, in the order of loops nested as the parameters were written."""
        values = {}
        for name, axis in reversed(list(self._parameters.items())):
            if not isinstance(axis, Constant):
                index, place = divmod(index, axis.size or 1)
                values[name] = axis.values[place] if isinstance(axis, Choice) else axis.at(place)
        return self._with_constants(values)

    def from_unit_cube(self, point: Sequence[float]) -> Params:
        shares = zip(self.distributions.items(), point, strict=True)
        return self.decode({name: _quantile(distribution, share) for (name, distribution), share in shares})

    def _with_constants(self, values: Mapping[str, Any]) -> Params:
        return {
            name: parameter.value if isinstance(parameter, Constant) else values[name]
            for name, parameter in self._parameters.items()
        }


def _distribution(axis: Range | Choice) -> BaseDistribution:
    if isinstance(axis, Choice):
        return IntDistribution(0, axis.size - 1) if axis.ordered else CategoricalDistribution(range(axis.size))
    if axis.size is None:
        return FloatDistribution(axis.min, axis.max, log=axis.log)
    return IntDistribution(int(axis.min), int(axis.max), log=True) if axis.log else IntDistribution(0, axis.size - 1)


def _decode(axis: Range | Choice, coordinate: Any) -> Any:
    if isinstance(axis, Choice):
        return axis.in_search_order[coordinate]
    return coordinate if axis.size is None or axis.log else axis.at(coordinate)


def _encode(axis: Range | Choice, value: Any) -> Any:
    if isinstance(axis, Choice):
        return [identity(option) for option in axis.in_search_order].index(identity(value))
    return value if axis.size is None or axis.log else axis.index_of(value)


def _quantile(distribution: BaseDistribution, share: float) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return int(share * len(distribution.choices))
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    whole = isinstance(distribution, IntDistribution)
    margin = 0.5 if whole else 0.0  # so that the two ends are as likely as their neighbours
    low, high = distribution.low - margin, distribution.high + margin
    if distribution.log:
        value = math.exp(math.log(low) + share * (math.log(high) - math.log(low)))
    else:
        value = low + share * (high - low)
    return min(max(round(value) if whole else value, distribution.low), distribution.high)
