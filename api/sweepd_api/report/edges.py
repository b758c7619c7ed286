"""Whether the best point lies at the end of a range or beside the unstable region, and the edit that looks further."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from sweepd.errors import SpecError
from sweepd.protocol.report import Boundary, Edge, Importance, Remark
from sweepd.spec import Axis, Choice, Distribution, Range
from sweepd.spec.editing import edited
from sweepd.spec.values import is_number
from sweepd.text import brief
from sweepd_api.report.evidence import Evidence
from sweepd_api.search.history import UNDER_WAY

EDGE_SHARE = 0.05  # of a range
NEAR_FACTOR = 4  # on a log scale
NEAR_SHARE = 0.15  # on a linear one
MORE_TRIALS = 10

End = Literal["min", "max"]


def find(
    evidence: Evidence, weights: Sequence[Importance], unstable: Boundary | None, out_of_memory: Boundary | None
) -> tuple[list[Edge], list[Remark]]:
    if (best := evidence.info.best) is None:
        return [], []
    space = evidence.spec.space
    cases = {name: space.case_of(name, best.params) for name in space.cases}
    axes = space.axes | {name: case for name, case in cases.items() if isinstance(case, Axis)}
    walls = {(each.parameter, "max" if each.side == "above" else "min") for each in (unstable, out_of_memory) if each}
    found: list[tuple[str, str, dict[str, Any], str]] = []
    for name in (each.parameter for each in weights if each.verdict == "matters" and each.share is not None):
        for end, change in _ends(axes[name], best.params.get(name)):
            if (name, end) not in walls and not _has_looked_beyond(evidence, name, axes[name], end):
                text = f"lies at the {'top' if end == 'max' else 'bottom'} of its range, so a better one may lie beyond"
                found.append((name, end, change, text))
    if unstable and (closer := _beside(axes[unstable.parameter], best.params.get(unstable.parameter), unstable)):
        text = (
            f"lies beside the unstable region at {brief(unstable.fatal)}, so a longer training may diverge; look closer"
        )
        found.append((unstable.parameter, "unstable", closer, text))

    edges, remarks = [], []
    for name, kind, change, text in found:
        case = (
            "".join(f"cases.{place}." for place in space.cases[name].holding(best.params)[:1]) if name in cases else ""
        )
        if edge := _edge(evidence, name, kind, {f"{case}{key}": value for key, value in change.items()}):
            edges.append(edge)
            remarks.append(Remark(text=f"The best `{name}`, {brief(best.params[name])}, {text}:", paste=edge.command))
    return edges, remarks


def _has_looked_beyond(evidence: Evidence, name: str, axis: Axis, end: End) -> bool:
    """Before an edit narrowed the range. Those trials lost, so there is no cause to go back."""
    space, sign = evidence.spec.space, 1 if end == "max" else -1
    ended = (trial.params for trial in evidence.trials if trial.state not in (*UNDER_WAY, "cancelled", "lost"))
    values = [
        params.get(name, "") for params in ended if name not in space.cases or space.case_of(name, params) == axis
    ]
    tried = [(sign * value, axis.admits(value)) for value in values if is_number(value)]
    return bool(tried) and not max(tried)[1]


def _ends(axis: Axis, value: Any) -> Iterator[tuple[End, dict[str, Any]]]:
    """Zero is taken for a natural end, and so is 1 for a count or a share."""
    if isinstance(axis, Distribution) or not (is_number(value) and axis.admits(value)):  # as after an edit
        return
    if isinstance(axis, Choice):
        values = axis.in_search_order if axis.ordered else []
        steps: tuple[tuple[End, int], ...] = (("min", 1), ("max", -1))
        for end, step in steps if len(values) >= 3 else ():
            last, before = values[::step][:2]
            if last == value and is_number(before) and min(last, before) > 0:
                further = _rounded(last * last / before, isinstance(last, int) and isinstance(before, int))
                if further > 0 and further not in values and not before < last < 1 < further:
                    yield end, {"values": [*axis.values, further]}
        return
    scale, is_whole, span = math.log if axis.log else float, axis.type == "int", axis.max - axis.min
    share = (scale(value) - scale(axis.min)) / (scale(axis.max) - scale(axis.min))
    reach = math.ceil(span / 2 / axis.step) * axis.step if axis.step else span / 2
    factor = min(axis.max / axis.min, 4 if is_whole else 10) if axis.log else 1
    if share <= EDGE_SHARE and axis.min != (1 if is_whole and axis.min > 0 else 0):
        lowest = (1 if is_whole else 0) if axis.min > 0 and not (axis.log and not is_whole) else -math.inf
        yield "min", {"min": _rounded(max(axis.min / factor if axis.log else axis.min - reach, lowest), is_whole)}
    if share >= 1 - EDGE_SHARE and (axis.log or axis.max != 1):
        highest = 1 if 0 <= axis.min < axis.max < 1 and not axis.log else math.inf
        yield "max", {"max": _rounded(min(axis.max * factor if axis.log else axis.max + reach, highest), is_whole)}


def _beside(axis: Axis, value: Any, unstable: Boundary) -> dict[str, Any] | None:
    if isinstance(axis, Distribution) or not (is_number(value) and min(value, unstable.fatal) > 0):
        return None
    ratio = max(value / unstable.fatal, unstable.fatal / value)
    if isinstance(axis, Range) and not axis.log:
        margin = NEAR_SHARE * (axis.max - axis.min)
        is_near, far = (
            abs(value - unstable.fatal) <= margin,
            (max(value - margin, axis.min), min(value + margin, axis.max)),
        )
    else:
        is_near, far = ratio <= NEAR_FACTOR, (value / NEAR_FACTOR, value * NEAR_FACTOR)
    if not is_near or (isinstance(axis, Range) and axis.size):
        return None
    low, high = (
        (far[0], max(value, unstable.fatal)) if unstable.side == "above" else (min(value, unstable.fatal), far[1])
    )
    if isinstance(axis, Choice):
        between = _rounded(math.sqrt(value * (low if unstable.side == "above" else high)), isinstance(value, int))
        return None if axis.admits(between) else {"values": [*axis.values, between]}
    return {"min": _rounded(low, False), "max": _rounded(high, False)}


def _edge(evidence: Evidence, name: str, kind: str, change: dict[str, Any]) -> Edge | None:
    """None if the sweep would refuse it."""
    changes = {"parameters": {name: change}, "budget": _more_budget(evidence)}
    try:
        edited(evidence.spec, changes)
    except SpecError:
        return None
    owner = f"parameters.{name}" if name.partition(".")[0] in type(evidence.spec).model_fields else name
    words = [f"{owner}.{key}={json.dumps(value)}" for key, value in change.items()]
    words += [f"budget.{key}={value}" for key, value in changes["budget"].items()]
    command = shlex.join(["sweepd", "edit", evidence.sweep.id, *words])
    return Edge.model_validate({"parameter": name, "kind": kind, "changes": changes, "command": command})


def _more_budget(evidence: Evidence) -> dict[str, Any]:
    """Half as much again."""
    budget = evidence.spec.budget.model_dump(exclude_none=True)
    more = {key: math.ceil(1.5 * amount) for key, amount in budget.items()}
    return more | ({"trials": max(more["trials"], budget["trials"] + MORE_TRIALS)} if "trials" in budget else {})


def _rounded(value: float, is_whole: bool) -> int | float:
    return round(value) if is_whole else float(f"{value:.3g}")
