"""The settings that a sweep allows: its parameters, less what its conditions and constraints rule out."""

import functools
import graphlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from sweepd.spec.expression import Expression, parse
from sweepd.spec.mistakes import Key, Mistake
from sweepd.spec.parameters import Axis, Case, Cases, Choice, Constant, Parameter, Range
from sweepd.spec.values import identity
from sweepd.text import brief, did_you_mean, listed

MOST_ENUMERATED = 50_000  # cells; a larger space is sampled
DRAWS = 20_000
OVERLAP_DRAWS = 4_000  # an overlap that is rarer goes to the first of its cases
FILLS = 200

Params = dict[str, Any]


def parts_of(parameter: Parameter) -> Iterator[tuple[Key, Parameter]]:
    """Itself and its cases, each with its key below the parameter's."""
    yield (), parameter
    if isinstance(parameter, Cases):
        yield from ((("cases", place), case) for place, case in enumerate(parameter.cases))


class Space:
    """A parameter with cases is one axis, and a share along it is taken within whichever case holds."""

    def __init__(self, parameters: Mapping[str, Parameter], constraints: Sequence[str]) -> None:
        self.parameters = parameters
        self.cases = {name: each for name, each in parameters.items() if isinstance(each, Cases)}
        self.axes: dict[str, Axis] = {
            name: each.span if isinstance(each, Cases) else each
            for name, each in parameters.items()
            if not (isinstance(each, Constant) or (isinstance(each, Cases) and each.size == 1))
        }
        self.conditions: dict[Key, Expression] = {
            ("parameters", name, *place, "when"): parse(part.when)
            for name, each in parameters.items()
            for place, part in parts_of(each)
            if part.when
        }
        self._constraints = [parse(text) for text in constraints]
        sizes = [parameters[name].size for name in self.axes]
        self.cells = None if None in sizes else math.prod(filter(None, sizes))

    @cached_property
    def size(self) -> int | None:
        """How many distinct settings there are; at most how many, if the cells are too many to go through."""
        if self.cells is None or self.cells > MOST_ENUMERATED or not (self.conditions or self._constraints):
            return self.cells
        return len({identity(params) for params in map(self.cell, range(self.cells)) if self.allows(params)})

    @property
    def is_weighted(self) -> bool:
        parts = (part for each in self.parameters.values() for _, part in parts_of(each))
        return any(isinstance(part, Choice) and part.weights for part in parts)

    @property
    def names(self) -> set[str]:
        """Of its parameters, and of their groups."""
        return {*self.parameters, *(".".join(group) for group in self._groups)}

    def nested(self, params: Mapping[str, Any]) -> Params:
        """As the training code gets them, with each group as a mapping."""
        tree: Params = {}
        for name, value in params.items():
            *groups, last = (name in self.parameters and self.parameters[name].path) or [name]
            functools.reduce(lambda branch, group: branch.setdefault(group, {}), groups, tree)[last] = value
        return tree

    def case_of(self, name: str, params: Mapping[str, Any]) -> Case | None:
        """What `name` is drawn from beside these other parameters; None if it is absent there."""
        parameter = self.parameters[name]
        if parameter.when and not parse(parameter.when).holds(params):
            return None
        if isinstance(parameter, Cases):
            return next((parameter.cases[place] for place in parameter.holding(params)), None)
        return parameter

    def configuration(self, pick: Callable[[str, Axis], Any]) -> Params:
        """The constants, and what `pick` takes from each axis, less the parameters whose conditions do not hold."""
        params: Params = {}
        for name in self._order:
            if case := self.case_of(name, params):
                params[name] = (
                    pick(name, case) if name in self.axes and not isinstance(case, Constant) else _nth(case, 0)
                )
        return {name: params[name] for name in self.parameters if name in params}

    def allows(self, params: Params) -> bool:
        """A constraint on a parameter that is absent does not apply."""
        return all(constraint.holds(params) is not False for constraint in self._constraints)

    def contains(self, params: Params) -> bool:
        """For settings that come from elsewhere, or from before an edit."""
        is_known = all(name in self.parameters and self.parameters[name].admits(each) for name, each in params.items())
        return is_known and self.filled(params) == params and self.allows(params)

    def cell(self, index: int) -> Params:
        """The grid's cells, in the order of loops nested as the parameters were written. Conditions make some alike."""
        places = {}
        for name in reversed(self.axes):
            index, places[name] = divmod(index, self.parameters[name].size or 1)
        return self.configuration(lambda name, axis: _nth(axis, places[name] % (axis.size or 1)))

    def at(self, shares: Sequence[float], given: Mapping[str, Any] | None = None) -> Params:
        """Evenly spread shares, from 0 to 1 on each axis, give evenly spread settings, but for `given` values."""
        by_name, point = dict(zip(self.axes, shares, strict=True)), given or {}
        return self.configuration(
            lambda name, axis: (
                axis.own(point[name]) if name in point and axis.admits(point[name]) else axis.quantile(by_name[name])
            )
        )

    def filled(self, point: Mapping[str, Any]) -> Params:
        """What `point` leaves out comes from the middle, or else from wherever the constraints and its cases allow."""
        generator, middle = random.Random(0), self.at([0.5] * len(self.axes), point)
        draws = (
            self.at([generator.random() for _ in self.axes], point)
            for _ in range(FILLS if self.axes.keys() - point.keys() else 0)
        )
        allowed = filter(self.allows, itertools.chain([middle], draws))
        return next((params for params in allowed if not self._outside_its_case(point, params)), middle)

    def survey(self, seed: int) -> Iterator[Params]:
        """The allowed settings among all of a small space's cells, or among many draws from a larger one."""
        generator = random.Random(seed)
        if self.cells and self.cells <= MOST_ENUMERATED:
            return filter(self.allows, map(self.cell, generator.sample(range(self.cells), self.cells)))
        draws = min(DRAWS, 20 * DRAWS // len(self.axes))
        return filter(self.allows, (self.at([generator.random() for _ in self.axes]) for _ in range(draws)))

    def mistakes(self, start_with: Sequence[Params]) -> Iterator[Mistake]:
        """In how the keys refer to each other. Each kind is looked for only if those before it are absent."""
        found = list(self._clashes()) or list(self._unknown_names()) or list(self._circles())
        yield from found or (each for index, point in enumerate(start_with) for each in self._misfits(index, point))

    def impossibilities(self) -> Iterator[Mistake]:
        """Takes up to a second, so it is asked when a sweep is submitted or edited, and not each time it is read."""
        if self._constraints and next(self.survey(0), None) is None:
            few = (
                "no setting" if self.cells and self.cells <= MOST_ENUMERATED else "none of thousands of random settings"
            )
            yield Mistake(
                ("constraints",), f"{few} meets the constraints; loosen them, or move the ranges to fit them."
            )
        else:
            yield from self._overlaps()

    def _overlaps(self) -> Iterator[Mistake]:
        survey = list(itertools.islice(self.survey(0), None if self.cells else OVERLAP_DRAWS)) if self.cases else []
        for name, parameter in self.cases.items():
            if params := next((it for it in survey if name in it and len(parameter.holding(it)) > 1), None):
                first, second, *_ = parameter.holding(params)
                facts = [f"`{it}` is {brief(params[it])}" for it in params if it in self._needs[name]]
                where = f" where {listed(facts)}" if facts else ""
                yield Mistake(
                    ("parameters", name, "cases", second, "when"),
                    f"this and `{parameter.cases[first].when}` both hold{where}; narrow one of the two.",
                )

    @cached_property
    def _needs(self) -> dict[str, set[str]]:
        """The parameters that each one's conditions name."""
        return {
            name: {needed for _, part in parts_of(each) if part.when for needed in parse(part.when).names}
            for name, each in self.parameters.items()
        }

    @cached_property
    def _order(self) -> list[str]:
        return list(graphlib.TopologicalSorter(self._needs).static_order())

    @cached_property
    def _groups(self) -> set[tuple[str, ...]]:
        paths = [each.path for each in self.parameters.values() if each.path]
        return {tuple(path[:depth]) for path in paths for depth in range(1, len(path))}

    def _clashes(self) -> Iterator[Mistake]:
        for name, parameter in self.parameters.items():
            path = parameter.path or [name]
            if tuple(path) in self._groups or ".".join(path) != name:
                yield Mistake(("parameters", name), "this name clashes with a group of parameters; rename one.")

    def _unknown_names(self) -> Iterator[Mistake]:
        places = {key: condition.names for key, condition in self.conditions.items()}
        places |= {("constraints", index): each.names for index, each in enumerate(self._constraints)}
        for key, names in places.items():
            for name in sorted(names - self.parameters.keys()):
                fix = did_you_mean(name, self.parameters).rstrip(".") or f"; if it is text, write '{name}'."
                yield Mistake(key, f"there is no parameter `{name}`{fix}")

    def _circles(self) -> Iterator[Mistake]:
        try:
            _ = self._order
        except graphlib.CycleError as error:
            circle = error.args[1]
            yield Mistake(
                ("parameters", circle[0], "when"), f"it depends on itself ({' on '.join(circle)}); remove one."
            )

    def _misfits(self, index: int, point: Params) -> Iterator[Mistake]:
        misfits = {
            name: it for name, it in point.items() if not (name in self.parameters and self.parameters[name].admits(it))
        }
        for name, value in misfits.items():
            key = ("start_with", index, name)
            if name in self.parameters:
                yield Mistake(key, f"`{brief(value)}` is not {self.parameters[name].describe()}; widen the parameter.")
            else:
                yield Mistake(key, f"there is no such parameter{did_you_mean(name, self.parameters)}")
        if misfits:
            return
        if outside := self._outside_its_case(point, params := self.filled(point)):
            name, case = outside
            yield Mistake(
                ("start_with", index, name),
                f"`{brief(point[name])}` is not {case.describe()}, as it must be when {case.when}; change one.",
            )
        elif not self.allows(params):
            yield Mistake(("start_with", index), "this point breaks a constraint; change it, or loosen that.")

    def _outside_its_case(self, point: Mapping[str, Any], params: Params) -> tuple[str, Case] | None:
        cases = ((name, self.case_of(name, params)) for name in self.cases if name in point)
        return next(((name, case) for name, case in cases if case and not case.admits(point[name])), None)


def _nth(case: Case, place: int) -> Any:
    if isinstance(case, Range):
        return case.at(place)
    assert isinstance(case, Choice | Constant)
    return case.values[place] if isinstance(case, Choice) else case.value
