"""Trains several calls of `fit` as one fused group, in this process and with no worker."""

import greenlet

import sweepd
from sweepd.context import StandaloneContext
from sweepd.errors import TrainingError, TrialStopped
from sweepd.protocol import Outcome
from sweepd.training.fusion import FusedLoop, sizing
from sweepd.training.fusion.member import Member


class Context(StandaloneContext):
    """Keeps what a sweep would be told, and prunes its trial at the first report from `pruned_at` on."""

    def __init__(self, pruned_at=None, *, is_fused=False):
        super().__init__()
        self.pruned_at, self.is_fused = pruned_at, is_fused
        self.reports, self.notes, self.layers = [], {}, []

    def report(self, metrics, step, position):
        super().report(metrics, step, position)
        self.reports.append((step, dict(metrics)))
        if self.pruned_at and step >= self.pruned_at:
            self.finish(Outcome(state="pruned", reason="Pruned."))

    def annotate(self, findings):
        self.notes |= {note.kind: note.message for note in findings.notes}
        self.layers += [findings.layers] * bool(findings.layers)

    def train_fused(self, trainer, steps):
        if not self.is_fused:
            return False
        member = Member(trainer, steps)
        member.train_first_steps()
        if not member.is_done:
            greenlet.getcurrent().parent.switch(member)
        if member.error:
            raise member.error
        return member.is_done


class Run:
    """One call of `fit`. `arguments` may have `pruned_at`, or a `context` of its own."""

    def __init__(self, arguments, *, is_fused=False):
        self.arguments, self.model, self.error = dict(arguments), arguments["model"], None
        pruned_at = self.arguments.pop("pruned_at", None)
        self.context = self.arguments.pop("context", None) or Context(pruned_at)
        self.context.is_fused = is_fused
        self.function = greenlet.greenlet(self._fit)
        self.member = self.function.switch()

    def _fit(self):
        try:
            sweepd.fit(**self.arguments, progress=False, _context=self.context)
        except (TrainingError, TrialStopped, ZeroDivisionError) as error:
            self.error = error


def examine(member):
    """As a worker does for the first trial of a group. Raises `CannotFuse`."""
    member.check()
    with sizing.explaining_errors():
        return sizing.examine(member)


def fused(make, configurations):
    """Returns the runs, and the loop that trained them."""
    runs = [Run(make(**each), is_fused=True) for each in configurations]
    waiting = {run.member: run for run in runs if run.member}
    first, *others = map(examine, waiting)
    assert all(each == first for each in others)
    loop = FusedLoop([*waiting], watches_speed=False)
    for members in loop.run():
        for member in members:
            waiting[member].function.switch()
    return runs, loop
