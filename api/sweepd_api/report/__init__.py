"""Says what a sweep has learned, and no more than its trials support."""

from sweepd.protocol.report import Chapter, SweepReport
from sweepd_api.report import boundaries, deaths, doubts, edges, importance, leaders, spending, tuning
from sweepd_api.report.evidence import Evidence, gather
from sweepd_api.store import Store


def report(store: Store, sweep_id: str) -> SweepReport:
    with store.read() as tx:
        evidence = gather(tx, sweep_id)
    return _write(evidence)


def _write(evidence: Evidence) -> SweepReport:
    confirmation, on_seeds = leaders.confirmation(evidence)
    good_values, on_best = leaders.good_values(evidence, confirmation)
    unstable, out_of_memory = boundaries.instability(evidence), boundaries.memory(evidence)
    died = deaths.account(evidence, unstable, out_of_memory)
    deadly = [*unstable.parameters, *out_of_memory.parameters, *(each.parameter for each in died.conditions)]
    weights, on_weights = importance.weigh(evidence, deadly)
    found_edges, on_edges = edges.find(evidence, weights, unstable.boundary, out_of_memory.boundary)
    clip_norm, on_clipping = tuning.clip_norm(evidence, weights)
    split, on_split = tuning.fastest_split(evidence)
    compute, on_compute = spending.add_up(evidence)
    chapters = {
        "Best settings": [on_best[0], *doubts.about_the_winner(evidence), *on_best[1:]],
        "On fresh seeds": on_seeds,
        "What mattered": on_weights,
        "Where trials die": [*died.remarks, *doubts.about_first_losses(evidence)],
        "What to try next": on_edges + died.advice + on_clipping + on_split,
        "Compute": on_compute,
    }
    return SweepReport(
        id=evidence.info.id,
        name=evidence.info.name,
        state=evidence.info.state,
        best=evidence.info.best,
        good_values=good_values,
        confirmation=confirmation,
        importance=weights,
        unstable=unstable.boundary,
        unstable_values=unstable.deadly,
        out_of_memory=out_of_memory.boundary,
        out_of_memory_values=out_of_memory.deadly,
        edges=found_edges,
        clip_norm=clip_norm,
        fastest_split=split,
        compute=compute,
        chapters=[Chapter(title=title, remarks=remarks) for title, remarks in chapters.items() if remarks],
    )
