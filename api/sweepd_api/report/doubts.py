"""Reasons not to take a trial's result at its word."""

from collections.abc import Iterator

from sweepd.divergence import blew_up_before_reporting
from sweepd.findings import DOUBTFUL_SCORE, WEIGHTS_MOMENT
from sweepd.protocol.report import Remark
from sweepd.text import brief, listed
from sweepd_api.report.evidence import Evidence

MOST_NAMED = 5

_ABOUT_THE_RESULT = {
    DOUBTFUL_SCORE: "Its score may have been misread.",
    WEIGHTS_MOMENT: "Its weights may not be those that earned its score.",
}


def about_the_winner(evidence: Evidence) -> Iterator[Remark]:
    if (best := evidence.info.best) is None:
        return
    for kind, warning in _ABOUT_THE_RESULT.items():
        yield from (Remark(text=f"{warning} {note.message}") for note in best.notes if note.kind == kind)
    rivals = {
        row.number: note["message"]
        for row in evidence.rows
        if row.state == "completed" and row.number != best.number
        for note in row.notes or ()
        if note["kind"] == DOUBTFUL_SCORE
    }
    if rivals:
        first, *others = rivals
        scores, who = ("scores", "one of them") if others else ("score", "it")
        doubt = f"The {scores} of {_named([*rivals])} may have been misread, so {who} might be the real winner."
        yield Remark(text=f"{doubt} Trial {first}: {rivals[first]}")


def about_first_losses(evidence: Evidence) -> Iterator[Remark]:
    """A blow-up is measured from a curve's own start, so one that came sooner shows only beside other trials."""
    losses = evidence.first_losses
    if blown_up := blew_up_before_reporting(losses):
        usual = min(losses.values(), key=abs)
        yield Remark(
            text=f"The first `loss` of {_named(blown_up)} was {'at least ' * (len(blown_up) > 1)}"
            f"{min(losses[number] for number in blown_up):,.0f}, where others began as low as {brief(usual)}. That "
            "looks like a blow-up before the first report; try a lower learning rate or a warm-up."
        )


def _named(numbers: list[int]) -> str:
    more = [f"{len(numbers) - MOST_NAMED:,} more"] if numbers[MOST_NAMED:] else []
    return f"trial{'s' * (len(numbers) > 1)} {listed([*map(str, numbers[:MOST_NAMED]), *more])}"
