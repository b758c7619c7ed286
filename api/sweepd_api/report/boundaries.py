"""Where training becomes unstable, and where memory runs out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.stats import hypergeom

from sweepd.protocol.report import Boundary, Limit, Remark
from sweepd.spec import Axis, Choice
from sweepd.spec.values import identity, is_number
from sweepd.text import brief, counted
from sweepd_api.report.evidence import Evidence, effective_batch
from sweepd_api.report.regions import Fate

CHANCE = 0.005  # of seeing a boundary in deaths that fall at random
MOST_GROUPS = 4
RATES = ("lr", "learning_rate")

Side = Literal["above", "below"]


class Finding(NamedTuple):
    boundary: Boundary | None
    deadly: dict[str, list[Any]]  # categories, and nulls
    sentences: list[str]
    tables: list[Remark]

    @property
    def parameters(self) -> list[str]:
        return [*self.deadly, *([self.boundary.parameter] if self.boundary else [])]


def instability(evidence: Evidence) -> Finding:
    fates = [
        (trial.params, not trial.is_alive)
        for trial in evidence.trials
        if trial.state in ("nan", "diverged", "completed") or (trial.is_alive and trial.rungs)
    ]
    if not any(is_fatal for _, is_fatal in fates):
        return Finding(None, {}, [], [])
    boundary = _find(fates, list(evidence.spec.space.axes), RATES)
    found = _explain(evidence, fates, boundary, "Training turns unstable")
    if boundary:
        boundary.by = {label: limits for label, limits in _by_group(fates, boundary) if len(limits) > 1}
        for label, limits in boundary.by.items():
            rows = (f"{group}: {_between(it)} (of {counted(it.trials, 'trial')})" for group, it in limits.items())
            text = f"The `{boundary.parameter}` of the first death, by {label}:"
            found.tables.append(Remark(text=text, paste="\n".join(rows)))
    return found


def memory(evidence: Evidence) -> Finding:
    """A batch that had to be cut did not fit, and what it was cut to did."""
    fates: list[Fate] = []
    for trial in evidence.trials:
        if trial.state == "oom" or evidence.rows[trial.number].split:
            fates.append((trial.params, True))
        if trial.state == "completed" or (trial.state != "oom" and trial.rungs):
            fates.append((evidence.settings(trial), False))
    if not any(is_fatal for _, is_fatal in fates):
        return Finding(None, {}, [], [])
    # That a larger batch takes more memory needs no proof, so one clean step is enough if nothing else has one.
    steps = {name: step for name in {*evidence.spec.space.axes, "batch_size"} if (step := _clean_step(fates, name))}
    boundary = steps["batch_size"] if steps.keys() == {"batch_size"} else None
    boundary = boundary or _find(fates, list(evidence.spec.space.axes), ["batch_size"])
    found = _explain(evidence, fates, boundary, "Memory runs out")
    if cut := sum(bool(row.split) for row in evidence.rows):
        found.sentences.insert(
            0, f"{counted(cut, 'trial')} had to cut {'its' if cut == 1 else 'their'} batches to fit."
        )
    return found


def _explain(evidence: Evidence, fates: Sequence[Fate], boundary: Boundary | None, what: str) -> Finding:
    sentences = [f"{what} {_where(boundary)}{_exceptions(fates, boundary)}."] if boundary else []
    deadly: dict[str, list[Any]] = {}
    for name, value, died, tried in _deadly_values(fates, evidence.spec.space.axes):
        deadly.setdefault(name, []).append(value)
        sentences.append(f"{what} when `{name}` is `{brief(value)}`, in {died} of {counted(tried, 'trial')}.")
    return Finding(boundary, deadly, sentences, [])


def _deadly_values(fates: Sequence[Fate], axes: Mapping[str, Axis]) -> Iterator[tuple[str, Any, int, int]]:
    """Of those that have no place on a scale."""
    choices = {name: axis for name, axis in axes.items() if isinstance(axis, Choice)}
    suspects = [(name, it) for name, axis in choices.items() for it in axis.values if it is None or not axis.ordered]
    deaths = sum(is_fatal for _, is_fatal in fates)
    for name, value in suspects:
        own = [is_fatal for params, is_fatal in fates if name in params and identity(params[name]) == identity(value)]
        if any(own) and hypergeom.sf(sum(own) - 1, len(fates), deaths, len(own)) * len(suspects) < CHANCE:
            yield name, value, sum(own), len(own)


def _clean_step(fates: Sequence[Fate], name: str) -> Boundary | None:
    known = _along(fates, name, 1)
    fitted, failed = ([value for value, is_fatal in known if is_fatal == wanted] for wanted in (False, True))
    if not (fitted and failed and max(fitted) < min(failed)):
        return None
    return Boundary(parameter=name, side="above", by={}, safe=max(fitted), fatal=min(failed), trials=len(known))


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
    known = _along(fates, name, sign)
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
    known = _along(fates, name, sign)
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


def _along(fates: Sequence[Fate], name: str, sign: int) -> list[tuple[float, bool]]:
    """Each trial's number for one parameter, signed so that deaths lie above."""
    return [(sign * params[name], is_fatal) for params, is_fatal in fates if is_number(params.get(name))]


def _where(boundary: Boundary) -> str:
    return f"as `{boundary.parameter}` {'rises' if boundary.side == 'above' else 'falls'}, {_between(boundary)}"


def _between(limit: Limit) -> str:
    return f"by {brief(limit.fatal)}" if limit.safe is None else f"between {brief(limit.safe)} and {brief(limit.fatal)}"


def _exceptions(fates: Sequence[Fate], boundary: Boundary) -> str:
    sign, name = 1 if boundary.side == "above" else -1, boundary.parameter
    beyond = [(value >= sign * boundary.fatal, is_fatal) for value, is_fatal in _along(fates, name, sign)]
    lucky, unlucky = beyond.count((True, False)), beyond.count((False, True))
    parts = [f"{lucky} survived beyond that"] * bool(lucky) + [f"{unlucky} did not survive short of it"] * bool(unlucky)
    return f" ({', and '.join(parts)})" if parts else ""
