"""Finds the values of the hyperparameters that go with a kind of death, such as "`width` of 256 or more"."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.stats import hypergeom

from sweepd.spec import Axis, Choice
from sweepd.spec.values import identity, is_number
from sweepd.text import brief, shortened

MOST_REGIONS = 3
MOST_CONDITIONS = 3

Params = Mapping[str, Any]
Fate = tuple[Params, bool]  # hyperparameters, and whether they were fatal


class Condition(NamedTuple):
    parameter: str
    kind: Literal["above", "below", "equal"]  # the first two include the value
    value: Any

    def holds(self, params: Params) -> bool:
        if self.parameter not in params:
            return False
        own = params[self.parameter]
        if self.kind == "equal":
            return identity(own) == identity(self.value)
        return is_number(own) and bool(own >= self.value if self.kind == "above" else own <= self.value)

    def __str__(self) -> str:
        if self.kind == "equal":
            return f"`{self.parameter}` set to `{shortened(brief(self.value), 60)}`"
        return f"`{self.parameter}` of {brief(self.value)} or {'more' if self.kind == 'above' else 'less'}"


class Region(NamedTuple):
    """Where all of its conditions hold."""

    conditions: list[Condition]

    def holds(self, params: Params) -> bool:
        return all(each.holds(params) for each in self.conditions)

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions))


class _Candidate(NamedTuple):
    condition: Condition
    trials: int
    deaths: int


def deadly_regions(fates: Sequence[Fate], axes: Mapping[str, Axis], chance: float) -> list[Region]:
    """Deaths that fall at random yield a region with at most this `chance`."""
    regions: list[Region] = []
    while len(regions) < MOST_REGIONS and (first := _likeliest(fates, axes, chance)):
        regions.append(_narrowed(first, fates, axes, chance))
        fates = [fate for fate in fates if not regions[-1].holds(fate[0])]
    return regions


def exact_match(fates: Sequence[Fate], axes: Mapping[str, Axis]) -> Region | None:
    """For a grid that is too small for a test: the one condition that all of the dead meet, and no other."""
    deaths = sum(is_fatal for _, is_fatal in fates)
    if not (2 <= deaths <= len(fates) - 2 and all(isinstance(axis, Choice) for axis in axes.values())):
        return None
    matches = [each.condition for each in _candidates(fates, axes) if each.trials == each.deaths == deaths]
    return Region(matches[:1]) if len({each.parameter for each in matches}) == 1 else None


def _narrowed(first: Condition, fates: Sequence[Fate], axes: Mapping[str, Axis], chance: float) -> Region:
    """Adds conditions while they set the survivors within apart. The first is then fitted again, given the others."""
    conditions = [first]

    def within(conditions: list[Condition]) -> list[Fate]:
        return [fate for fate in fates if Region(conditions).holds(fate[0])]

    while len(conditions) < MOST_CONDITIONS and (another := _likeliest(within(conditions), axes, 10 * chance)):
        conditions.append(another)
    if conditions[1:]:
        conditions[0] = _likeliest(within(conditions[1:]), {first.parameter: axes[first.parameter]}, 1) or first
    return Region(list({(each.parameter, each.kind): each for each in conditions}.values()))


def _likeliest(fates: Sequence[Fate], axes: Mapping[str, Axis], chance: float) -> Condition | None:
    """By Fisher's exact test, with Tarone's correction: only the candidates that could have done as well count."""
    deaths = sum(is_fatal for _, is_fatal in fates)
    if not (0 < deaths < len(fates) and (candidates := list(_candidates(fates, axes)))):
        return None
    sizes, hits = np.array([(each.trials, each.deaths) for each in candidates]).T
    # The tail is slow to sum, and its first term is a lower bound that rules most candidates out.
    logs = hypergeom.logpmf(hits, len(fates), deaths, sizes)
    logs[hits * len(fates) <= deaths * sizes] = 0
    shortlist = np.argsort(logs, kind="stable")[:10]
    tails = hypergeom.logsf(hits[shortlist] - 1, len(fates), deaths, sizes[shortlist])
    attainable = hypergeom.logpmf(np.minimum(sizes, deaths), len(fates), deaths, sizes)
    rivals = max(np.count_nonzero(attainable <= tails.min() + 1e-9), 1)
    return candidates[shortlist[tails.argmin()]].condition if np.exp(tails.min()) * rivals < chance else None


def _candidates(fates: Sequence[Fate], axes: Mapping[str, Axis]) -> Iterator[_Candidate]:
    for name, axis in axes.items():
        known = [(params[name], is_fatal) for params, is_fatal in fates if name in params]
        is_scale = not isinstance(axis, Choice) or axis.ordered
        numbers = sorted(each for each in known if is_number(each[0])) if is_scale else []
        yield from _thresholds(name, "below", numbers)
        yield from _thresholds(name, "above", numbers[::-1])
        ends = [each[0] for each in numbers[:1] + numbers[-1:]]  # the thresholds cover these
        by_value: dict[str, list[tuple[Any, bool]]] = {}
        for value, is_fatal in known if isinstance(axis, Choice) else ():
            if value not in ends:
                by_value.setdefault(identity(value), []).append((value, is_fatal))
        for alike in by_value.values():
            yield _Candidate(Condition(name, "equal", alike[0][0]), len(alike), sum(each[1] for each in alike))


def _thresholds(name: str, kind: Literal["above", "below"], ordered: list[tuple[Any, bool]]) -> Iterator[_Candidate]:
    trials = deaths = 0
    for value, alike in itertools.groupby(ordered, key=lambda each: each[0]):
        fatal = [is_fatal for _, is_fatal in alike]
        trials, deaths = trials + len(fatal), deaths + sum(fatal)
        yield _Candidate(Condition(name, kind, value), trials, deaths)
