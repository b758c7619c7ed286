"""`sweepd run --try`: the start of one trial, to see that the parameters go in and the metric comes out."""

import hashlib
import time
from collections import Counter

from sweepd.findings import Findings
from sweepd.hook.names import gist
from sweepd.memory import CURVES as MEMORY_CURVES
from sweepd.protocol import Assignment, Outcome, Report, Rules
from sweepd.spec.load import LoadedSweep
from sweepd.text import brief, counted, did_you_mean, duration, printable
from sweepd_workers.foreground.terminal import Terminal, Wishes, run_here, say

ENOUGH_REPORTS = 3
USUAL_SECONDS = 120
LONGEST_SECONDS = 1_800  # for one that is training, and has yet to evaluate

_ENOUGH = Outcome(state="pruned", reason="It has shown enough.")
_HELD_OUT = {"val", "eval", "dev", "test"}
_SPEC_KEYS = ("seed", "run", "command", "cwd", "hook", "wandb", "data", "env", "preload", "resources")


def try_sweep(loaded: LoadedSweep, gpu: str | None, cpu: bool) -> int:
    """Returns the exit status. Nothing is stored."""
    spec, archive = loaded.spec, loaded.shipment.pack() if loaded.shipment else b""
    params = spec.space.filled(next(iter(spec.start_with), {}))
    assignment = Assignment(
        **{key: getattr(spec, key) for key in _SPEC_KEYS},
        token="",
        lease_seconds=0,
        sweep="try",
        number=0,
        params=spec.space.nested(params if spec.space.allows(params) else next(spec.space.survey(spec.seed))),
        code=hashlib.sha256(archive).hexdigest() if archive else None,
        rules=Rules(metric=spec.metric, rungs=[], length=spec.metric.reports, stops_divergence=False),
    )
    link = _Listening(assignment.rules)
    try:
        outcome = run_here("Trying one trial", assignment, lambda _: archive, link, Wishes(gpu, cpu, keeps_files=False))
    except KeyboardInterrupt:
        outcome = _ENOUGH
    print("\n".join(map(printable, _findings(assignment, link, outcome))))
    return 0 if outcome.state in ("completed", "pruned") and link.has_metric(outcome) else 1


class _Listening(Terminal):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.counts: Counter[str] = Counter()
        self.latest: dict[str, float] = {}
        self.notes: dict[str, str] = {}
        self.share: float | None = None  # of the training, at the metric's last report
        self._is_waiting = False

    def send(self, report: Report, *, verdict_due: bool) -> None:
        super().send(report, verdict_due=verdict_due)
        figures = {name: value for name, (_, value) in report.values.items() if name not in MEMORY_CURVES}
        self.counts.update(figures.keys())
        self.latest |= figures
        if self._metric.name in figures:
            self.share = report.length and report.position / report.length

    def tell(self, findings: Findings) -> None:
        self.notes |= {note.kind: note.message for note in findings.notes}

    def stopped(self) -> Outcome | None:
        seconds = time.monotonic() - self._began
        if self.counts[self._metric.name] >= ENOUGH_REPORTS:
            self.stop(_ENOUGH)
        if seconds > USUAL_SECONDS and super().stopped() is None:
            if seconds > LONGEST_SECONDS or not self._awaits_evaluation():
                say(f"Stopping it, after {duration(seconds)}.")
                self.stop(_ENOUGH)
            elif not self._is_waiting:
                self._is_waiting = True
                say(f"It is training, so this waits for its first `{self._metric.name}`. Ctrl-C stops it.")
        return super().stopped()

    def has_metric(self, outcome: Outcome) -> bool:
        return self._metric.name in self.counts or outcome.value is not None

    def _awaits_evaluation(self) -> bool:
        is_training = self.counts or (self.script and self.script.is_stepping)
        return bool(is_training) and self._metric.name not in self.counts and not any(map(_is_held_out, self.counts))


def _findings(assignment: Assignment, link: _Listening, outcome: Outcome) -> list[str]:
    metric = assignment.rules.metric
    flags, origins = (link.script.delivery.flags, link.script.sources.origins) if link.script else ({}, {})
    width = max(map(len, [*assignment.params, *link.counts]), default=0)
    lines = ["", "Parameters that went in"]
    for name, value in assignment.params.items():
        lines.append(f"  {name:{width}}  {brief(value)}" + (f" (the parser's {flags[name]})" if name in flags else ""))
    lines += ["Metrics that were understood" + ": none" * (not link.counts)]
    for name in sorted(link.counts, key=lambda name: name != metric.name):
        role = f"; the sweep will {metric.goal} this" if name == metric.name else ""
        origin = f", from {origins[name]}" if name in origins else ""
        lines.append(
            f"  {name:{width}}  {brief(link.latest[name])} ({counted(link.counts[name], 'report')}{role}){origin}"
        )
    if link.share is not None:
        lines.append(f"The last `{metric.name}` came at {link.share:.0%} of the training.")
    lines += [f"Note: {message}" for message in link.notes.values()]
    if outcome.state not in ("completed", "pruned") and not link.lacks_only_metric:
        return [*lines, f"It ended as {outcome.state}. {outcome.reason or ''}"]
    if link.has_metric(outcome):
        verdict = "It runs; mind the notes, and then" if link.notes else "It works;"
        return [*lines, *(f"Nothing read `{name}`." for name in outcome.unread), f"{verdict} run it without --try."]
    # A training loss is no substitute for a validation's.
    alike = [name for name in link.counts if _is_held_out(name) or not _is_held_out(metric.name)]
    if outcome is _ENOUGH and not alike:
        return [*lines, f"`{metric.name}` was not seen by then, nor any other evaluation; it may come later."]
    fix = did_you_mean(metric.name, alike).rstrip(".") or "; set `metric` to a name above, or give it a `pattern`."
    return [*lines, f"`{metric.name}` was not {'seen by then' if outcome is _ENOUGH else 'among them'}{fix}"]


def _is_held_out(name: str) -> bool:
    return bool(_HELD_OUT & {*gist(name)})
