"""Says what a sweep has learned, and no more than its trials support.

Each function that writes part of a chapter returns its findings as data, and the remarks that put them into words.
`benchmarks/report.py` counts how often the report invents a finding on pure noise, and how often it misses a real one.
"""

from collections.abc import Sequence

from sweepd.findings import GAVE_UP
from sweepd.protocol import TRIAL_STATES
from sweepd.protocol.report import Chapter, Compute, Cost, Remark, SweepReport
from sweepd.text import counted, duration
from sweepd_api.report import advice, best, deaths, importance
from sweepd_api.report.evidence import Evidence, gather
from sweepd_api.store import Store, TrialRow

_STOPPED_EARLY = ("pruned", "diverged", "nan", GAVE_UP)


def report(store: Store, sweep_id: str) -> SweepReport:
    with store.read() as tx:
        evidence = gather(tx, sweep_id)
    confirmation, on_seeds = best.confirmation(evidence)
    good_values, on_good_values = best.good_values(evidence, confirmation)
    unstable, out_of_memory = deaths.instability(evidence), deaths.memory(evidence)
    died = deaths.explain(evidence, unstable, out_of_memory)
    importances, on_importance = importance.estimate(evidence, died.parameters)
    edges, on_edges = advice.edges(evidence, importances, unstable.boundary, out_of_memory.boundary)
    if evidence.sweep.spec.has_tradeoffs or evidence.spec.population:  # no one direction is better there
        edges, on_edges = [], []
    clip_norm, on_clipping = advice.clip_norm(evidence, importances)
    split, on_split = advice.fastest_split(evidence)
    compute, on_compute = _compute(evidence)
    chapters = [
        (
            "best",
            "Best hyperparameters",
            [best.headline(evidence), *best.context(evidence), *best.caveats(evidence), *on_good_values],
        ),
        ("confirmation", "On fresh seeds", on_seeds),
        ("importance", "What mattered", on_importance),
        ("deaths", "Where trials die", died.remarks),
        ("advice", "What to try next", on_edges + died.advice + on_clipping + on_split + advice.fusing(evidence)),
        ("compute", "Compute", on_compute),
    ]
    return SweepReport(
        id=evidence.info.id,
        name=evidence.info.name,
        state=evidence.info.state,
        best=evidence.info.best,
        good_values=good_values,
        confirmation=confirmation,
        importance=importances,
        unstable=unstable.boundary,
        unstable_values=unstable.deadly_values,
        out_of_memory=out_of_memory.boundary,
        out_of_memory_values=out_of_memory.deadly_values,
        edges=edges,
        clip_norm=clip_norm,
        fastest_split=split,
        compute=compute,
        chapters=[Chapter(id=key, title=title, remarks=remarks) for key, title, remarks in chapters if remarks],
    )


def _compute(evidence: Evidence) -> tuple[Compute, list[Remark]]:
    """Adds up the compute that was spent, and what stopping trials early saved."""
    timing = evidence.timing
    groups = {state: [row for row in evidence.rows if row.state == state] for state in TRIAL_STATES}
    by_state = {state: _cost(evidence, rows) for state, rows in groups.items() if rows}
    stopped = [trial for trial in evidence.trials if trial.state in _STOPPED_EARLY and trial.progress is not None]
    stopped = [] if evidence.spec.population else stopped  # forks took their places
    # A short run overstates the seconds of a full training, so the sweep's mean is used where that is lower.
    trainings = sum(trial.progress or 0 for trial in evidence.trials)
    mean_seconds = sum(trial.seconds for trial in evidence.trials) / trainings if trainings else 0
    skipped = [(1 - (it.progress or 0), min(it.seconds_per_training or mean_seconds, mean_seconds)) for it in stopped]
    compute = Compute(
        **_cost(evidence, evidence.rows).model_dump(),
        by_state=by_state,
        saved_trainings=sum(share for share, _ in skipped),
        saved_seconds=sum(share * seconds for share, seconds in skipped),
        pausing_seconds=timing.pausing,
    )
    table = "\n".join(f"{state}: {_describe(cost)}" for state, cost in by_state.items())
    remarks = [Remark(text=f"In all, {_describe(compute)} of workers' time.", paste=table or None)]
    if compute.saved_trainings:
        saved = f"{compute.saved_trainings:.1f} full trainings, or about {duration(compute.saved_seconds)}"
        remarks.append(Remark(text=f"Stopping {counted(len(stopped), 'trial')} early saved {saved}."))
    if timing.pausing and timing.worked:
        remarks.append(Remark(text=f"Pausing and resuming took {timing.pausing / timing.worked:.1%} of the time."))
    return compute, remarks


def _cost(evidence: Evidence, rows: Sequence[TrialRow]) -> Cost:
    trainings = sum((row.progress_in(evidence.sweep) or 0) - row.inherited_in(evidence.sweep) for row in rows)
    return Cost(
        trials=len(rows), full_trainings=trainings, seconds=sum(evidence.worker_seconds[row.number] for row in rows)
    )


def _describe(cost: Cost) -> str:
    return f"{counted(cost.trials, 'trial')}, {cost.full_trainings:.1f} full trainings, {duration(cost.seconds)}"
