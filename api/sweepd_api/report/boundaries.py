"""Where training becomes unstable, and where memory runs out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from scipy.stats import hypergeom

from sweepd.protocol.report import Boundary, Limit, Remark
from sweepd.spec.parameters import is_number
from sweepd.text import brief, counted
from sweepd_api.report.evidence import Evidence, effective_batch

CHANCE = 0.005  # of seeing a boundary in deaths that fall at random
MOST_GROUPS = 4
RATES = ("lr", "learning_rate")

Fate = tuple[Mapping[str, Any], bool]  # settings, and whether they were fatal
Side = Literal["above", "below"]


def instability(evidence: Evidence) -> tuple[Boundary | None, list[Remark]]:
    fates = [
        (trial.params, not trial.is_alive)
        for trial in evidence.trials
        if trial.state in ("nan", "diverged", "completed") or (trial.is_alive and trial.rungs)
    ]
    deaths = sum(is_fatal for _, is_fatal in fates)
    if not deaths:
        return None, [Remark(text=f"None of {counted(len(fates), 'trial')} went NaN or diverged.")] if fates else []
    tally = f"{deaths} of {counted(len(fates), 'trial')} went NaN or diverged"
    boundary = _find(fates, list(evidence.spec.space.axes), RATES)
    if boundary is None:
        why = (
            "no setting survived" if deaths == len(fates) else "they are too few, or too scattered, to show a boundary"
        )
        return None, [Remark(text=f"{tally}; {why}.")]
    boundary.by = {label: limits for label, limits in _by_group(fates, boundary) if len(limits) > 1}
    remarks = [Remark(text=f"{tally}. Training turns unstable {_where(boundary)}{_exceptions(fates, boundary)}.")]
    for label, limits in boundary.by.items():
        rows = (f"{group}: {_between(limit)} ({counted(limit.trials, 'trial')})" for group, limit in limits.items())
        remarks.append(Remark(text=f"The first deaths, by {label}:", paste="\n".join(rows)))
    return boundary, remarks


def memory(evidence: Evidence) -> tuple[Boundary | None, list[Remark]]:
    """A batch that had to be cut did not fit, and what it was cut to did."""
    fates: list[Fate] = []
    for trial in evidence.trials:
        if trial.state == "oom" or evidence.rows[trial.number].split:
            fates.append((trial.params, True))
        if trial.state == "completed" or (trial.state != "oom" and trial.rungs):
            fates.append((evidence.settings(trial), False))
    if not (deaths := sum(is_fatal for _, is_fatal in fates)):
        return None, []
    tally = f"{counted(deaths, 'trial')} ran out of memory, or had to cut {'its' if deaths == 1 else 'their'} batches"
    # That a larger batch takes more memory needs no proof, so one clean step is enough.
    sizes = [(params["batch_size"], is_fatal) for params, is_fatal in fates if is_number(params.get("batch_size"))]
    fitted, failed = ([size for size, is_fatal in sizes if is_fatal == wanted] for wanted in (False, True))
    if fitted and failed and max(fitted) < min(failed):
        limit = {"safe": max(fitted), "fatal": min(failed), "trials": len(sizes)}
        boundary: Boundary | None = Boundary(parameter="batch_size", side="above", by={}, **limit)
    else:
        boundary = _find(fates, list(evidence.spec.space.axes), ["batch_size"])
    if boundary is None:
        return None, [Remark(text=f"{tally}; no one parameter sets them apart, so read their reasons.")]
    return boundary, [Remark(text=f"{tally}. Memory runs out {_where(boundary)}{_exceptions(fates, boundary)}.")]


def _find(fates: Sequence[Fate], names: Sequence[str], suspects: Sequence[str]) -> Boundary | None:
    """The cut that chance explains least, allowing for how many were tried. The usual suspects need less proof."""
    found = []
    sides: tuple[Side, Side] = ("above", "below")
    for name, side in ((name, side) for name in names for side in sides):
        if cut := _cut(fates, name, side):
            chance, limit = cut
            chance *= 1 if name in suspects and side == "above" else 2 * len(names)
            found.append((chance, Boundary(parameter=name, side=side, by={}, **limit.model_dump())))
    chance, boundary = min(found, key=lambda each: each[0], default=(1, None))
    return boundary if chance < CHANCE else None


def _cut(fates: Sequence[Fate], name: str, side: Side) -> tuple[float, Limit] | None:
    """Fisher's exact test at each value where a trial died."""
    sign = 1 if side == "above" else -1
    known = [(sign * params[name], is_fatal) for params, is_fatal in fates if is_number(params.get(name))]
    living, dead = (np.sort([value for value, is_fatal in known if is_fatal == wanted]) for wanted in (False, True))
    if not (len(living) and len(dead)):
        return None
    cuts = np.unique(dead)
    dead_beyond, living_beyond = (len(each) - np.searchsorted(each, cuts) for each in (dead, living))
    logs = hypergeom.logsf(dead_beyond - 1, len(known), len(dead), dead_beyond + living_beyond)
    fatal = cuts[np.argmin(logs)]
    safe = sign * living[living < fatal].max() if living[0] < fatal else None
    return math.exp(logs.min()) * len(cuts), Limit(safe=safe, fatal=sign * fatal, trials=len(known))


def _by_group(fates: Sequence[Fate], boundary: Boundary) -> Iterator[tuple[str, dict[str, Limit]]]:
    batches = [(effective_batch(params), (params, is_fatal)) for params, is_fatal in fates]
    clips = [
        (math.inf if each[0]["clip_norm"] is None else each[0]["clip_norm"], each)
        for each in fates
        if "clip_norm" in each[0]
    ]
    for label, keyed in {"effective batch": batches, "clip norm": clips}.items():
        groups = _grouped([(key, fate) for key, fate in keyed if is_number(key)])
        yield label, {group: limit for group, members in groups.items() if (limit := _first_death(members, boundary))}


def _first_death(fates: Sequence[Fate], boundary: Boundary) -> Limit | None:
    """A group is too small for a test, so this says only what was seen."""
    sign, name = 1 if boundary.side == "above" else -1, boundary.parameter
    known = [(sign * params[name], is_fatal) for params, is_fatal in fates if is_number(params.get(name))]
    if (fatal := min((value for value, is_fatal in known if is_fatal), default=None)) is None:
        return None
    safe = max((value for value, _ in known if value < fatal), default=None)
    return Limit(safe=None if safe is None else sign * safe, fatal=sign * fatal, trials=len(known))


def _grouped(keyed: list[tuple[float, Fate]]) -> dict[str, list[Fate]]:
    """Neighbouring values share a group when there are many. No clipping stands alone."""
    keys = sorted({key for key, _ in keyed} - {math.inf})
    labels = {math.inf: "none"}
    for part in np.array_split(np.arange(len(keys)), min(len(keys), MOST_GROUPS)) if keys else ():
        ends = dict.fromkeys([brief(keys[part[0]]), brief(keys[part[-1]])])
        labels |= {keys[index]: " to ".join(ends) for index in part}
    groups: defaultdict[str, list[Fate]] = defaultdict(list)
    for key, fate in sorted(keyed, key=lambda each: each[0]):
        groups[labels[key]].append(fate)
    return groups


def _where(boundary: Boundary) -> str:
    return f"as `{boundary.parameter}` {'rises' if boundary.side == 'above' else 'falls'}, {_between(boundary)}"


def _between(limit: Limit) -> str:
    return f"by {brief(limit.fatal)}" if limit.safe is None else f"between {brief(limit.safe)} and {brief(limit.fatal)}"


def _exceptions(fates: Sequence[Fate], boundary: Boundary) -> str:
    sign, name = 1 if boundary.side == "above" else -1, boundary.parameter
    beyond = [(sign * it[name] >= sign * boundary.fatal, is_fatal) for it, is_fatal in fates if is_number(it.get(name))]
    lucky, unlucky = beyond.count((True, False)), beyond.count((False, True))
    parts = [f"{lucky} survived beyond that"] * bool(lucky) + [f"{unlucky} did not survive short of it"] * bool(unlucky)
    return f" ({', and '.join(parts)})" if parts else ""
