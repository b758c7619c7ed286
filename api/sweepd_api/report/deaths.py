"""Every death, grouped by its cause as the terminal and the page group them, with the values that go with each."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sweepd.protocol.report import Remark
from sweepd.text import by_cause, counted, listed
from sweepd_api.report.boundaries import CHANCE, Finding
from sweepd_api.report.evidence import Evidence
from sweepd_api.report.regions import Condition, Fate, Region, deadly_regions, exact_match
from sweepd_api.store import TrialRow

MOST_CAUSES = 10

_VERBS = {"nan": "went NaN", "oom": "ran out of memory", "lost": "lost their workers"}


class Cause(NamedTuple):
    rows: list[TrialRow]
    regions: list[Region]
    is_tested: bool  # else its region only fits a few trials exactly


class Deaths(NamedTuple):
    conditions: list[Condition]  # that are known to kill
    remarks: list[Remark]
    advice: list[Remark]


def account(evidence: Evidence, unstable: Finding, out_of_memory: Finding) -> Deaths:
    groups = by_cause(evidence.rows)
    chance = CHANCE / max(sum(len(rows) > 1 for rows in groups[:MOST_CAUSES]), 1)
    causes = [_examine(evidence, rows, chance) for rows in groups[:MOST_CAUSES]]
    remarks = [Remark(text=" ".join(_describe(evidence, cause))) for cause in causes]
    if rest := groups[MOST_CAUSES:]:
        rarer = f"{counted(sum(map(len, rest)), 'more trial')} died of {counted(len(rest), 'rarer cause')}"
        remarks.append(Remark(text=f"{rarer}, which `sweepd trials` lists."))

    # One value can kill in several ways, none of which is frequent enough to show it.
    explained = [region for cause in causes for region in cause.regions]
    scattered = [row for rows in groups for row in rows if not any(each.holds(row.params) for each in explained)]
    if len(by_cause(scattered)) > 1 and (pooled := _examine(evidence, scattered, CHANCE / 2)).regions:
        causes.append(pooled)
        remarks.append(Remark(text=" ".join(_where(evidence, pooled))))

    tally = [*_tally(evidence), *unstable.sentences, *out_of_memory.sentences]
    return Deaths(
        conditions=[it for cause in causes if cause.is_tested for region in cause.regions for it in region.conditions],
        remarks=[Remark(text=" ".join(tally)), *unstable.tables, *remarks] if tally else [],
        advice=_advice(evidence, [cause for cause in causes if cause.is_tested]),
    )


def _examine(evidence: Evidence, rows: list[TrialRow], chance: float) -> Cause:
    """Compares the dead with the trials that got past that point. One that ended sooner might have died so too."""
    numbers = {row.number for row in rows}
    dead = [trial for trial in evidence.trials if trial.number in numbers and trial.state != "lost"]
    if not dead:
        return Cause(rows, [], is_tested=False)
    reach = statistics.median(trial.progress or 0 for trial in dead)
    fates: list[Fate] = [(trial.params, True) for trial in dead]
    fates += [
        (trial.params, False)
        for trial in evidence.trials
        if trial.number not in numbers and (trial.state == "completed" or (trial.progress or 0) > reach)
    ]
    axes = evidence.spec.space.axes
    if regions := deadly_regions(fates, axes, chance):
        return Cause(rows, regions, is_tested=True)
    return Cause(rows, list(filter(None, [exact_match(fates, axes)])), is_tested=False)


def _tally(evidence: Evidence) -> Iterator[str]:
    started = [row for row in evidence.rows if row.state != "queued"]
    states = Counter(row.state for rows in by_cause(started) for row in rows)
    among = f"the {'sweep' if any(row.is_extra for row in started) else 'search'}'s {counted(len(started), 'trial')}"
    if len(states) > 1:
        ways = listed(f"{count:,} {_verb(state, count)}" for state, count in states.most_common())
        yield f"{states.total():,} of {among} died: {ways}."
    elif states:
        yield f"{states.total():,} of {among} {_verb(*states.most_common()[0])}."
    elif started:
        yield f"None of {among} died."
    if states and states.total() == len(started):
        yield "So far no setting survived."


def _describe(evidence: Evidence, cause: Cause) -> Iterator[str]:
    first, others = cause.rows[0], len(cause.rows) - 1
    reason = first.reason or "No reason was recorded."
    yield f"Trial {first.number}{f' and {others:,} like it' if others else ''} {_verb(first.state, len(cause.rows))}:"
    yield reason if reason.endswith((".", "?")) else f"{reason}."
    yield from _where(evidence, cause)


def _where(evidence: Evidence, cause: Cause) -> Iterator[str]:
    for region in cause.regions:
        inside = [
            row for row in evidence.rows if row.ended_at and row.state != "cancelled" and region.holds(row.params)
        ]
        states = {row.state for rows in by_cause(inside) for row in rows}
        dead, own = sum(map(len, by_cause(inside))), sum(region.holds(row.params) for row in cause.rows)
        share = f"{dead:,} of the {len(inside):,}" if dead < len(inside) else "Both" if dead == 2 else f"All {dead:,}"
        verb = _verb(states.pop(), dead) if len(states) == 1 else "died"
        in_this_way = f", {own:,} of them in this way" if own < dead else ""
        doubt = "" if cause.is_tested else ", though so few may be chance"
        yield f"{share} trials with {region} {verb}{in_this_way}{doubt}."


def _advice(evidence: Evidence, causes: Sequence[Cause]) -> list[Remark]:
    """For the regions that the sweep can still reach."""
    axes, examples = evidence.spec.space.axes, dict[str, int]()
    for cause in causes:
        for region, row in itertools.product(cause.regions, cause.rows):
            names = (each.parameter for each in region.conditions)
            if region.holds(row.params) and all(axes[name].admits(row.params[name]) for name in names):
                examples.setdefault(str(region), row.number)
    return [
        Remark(
            text=f"Trials with {region} die. Mend what ended trial {number}, or leave those values out of the sweep."
        )
        for region, number in examples.items()
    ]


def _verb(state: str, count: int) -> str:
    return "lost its worker" if (state, count) == ("lost", 1) else _VERBS.get(state, state)
