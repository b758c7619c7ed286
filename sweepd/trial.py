"""The object that a training function is given."""

import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sweepd.errors import InputError, TrialStopped
from sweepd.findings import Diagnosis, Findings
from sweepd.memory import MemoryLog
from sweepd.protocol import Assignment, Outcome, Report
from sweepd.spec.model import MAX_NAME_LENGTH
from sweepd.tracked_params import TrackedParams
from sweepd.watch import Watch

if TYPE_CHECKING:
    import torch

    from sweepd.training.history import History
    from sweepd.training.losses import LossFunction

MAX_METRIC_NAMES = 1_000
MEMORY_SECONDS = 30  # the longest gap in the memory curves of a trial that is making steps
FIT_PARAMETERS = (
    "lr",
    "batch_size",
    "accumulation_steps",
    "clip_norm",
    "weight_decay",
    "optimizer",
    "schedule",
    "warmup",
    "epochs",
)


class Link(Protocol):
    """A trial's line to its sweep."""

    def send(self, report: Report, *, verdict_due: bool) -> None:
        """Queue a report. When a verdict is due, wait a little for it."""

    def tell(self, findings: Findings) -> None: ...

    def stopped(self) -> Outcome | None:
        """Why the trial must stop, if it must. Never waits."""

    def stop(self, outcome: Outcome) -> None:
        """The trial has found that it must stop. Its first outcome stands, but a later one may add the diagnosis."""


class Trial:
    """One setting of the parameters, being trained. sweepd makes it and passes it to your function.

    Attributes:
        params: this trial's value of each parameter.
        number: its place in the sweep, from 0.
        seed: the sweep's seed, which Python, NumPy and torch have already been given.
        device: the worker's GPU, or the CPU.
        dir: a folder of its own for outputs, which outlives it.
    """

    def __init__(
        self, assignment: Assignment, link: Link, device: "torch.device", folder: Path, memory: MemoryLog
    ) -> None:
        self._params = TrackedParams(assignment.params)
        self.params: dict[str, Any] = self._params
        self.number = assignment.number
        self.seed = assignment.seed
        self.device = device
        self.dir = folder
        self._rules = assignment.rules
        self._link = link
        self._watch = Watch(assignment.rules)
        self._memory = memory
        self._memory_due = math.inf
        self._last_steps: dict[str, int] = {}
        self._position = 0.0
        self._length: int | None = None
        self._epoch_offset: int | None = None  # 1 if epochs are reported from 0; None if not at all

    def report(self, values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any) -> None:
        """Record figures: floats, one-element tensors or NumPy scalars.

        Without `step`, a figure takes the current step of `steps`, or else the one after its last.
        Raises `TrialStopped` when the sweep ends the trial.
        """
        if not isinstance(values, Mapping | None):
            raise InputError(f"`report` needs a name for each value, as in `report({self._rules.metric.name}=x)`.")
        figures = {name: _as_float(name, value) for name, value in {**(values or {}), **named}.items()}
        if self._length is None:
            self._advance_by(figures)
        report = self._make_report(figures, None if step is None else _whole_number("step", step, least=0))
        self._count_step("report")
        self._send(report, self._watch.non_finite(report))

    def steps(self, count: int, *, keep: Sequence[Any] | None = None) -> Iterator[int]:
        """Count like `range(count)`, and tell the sweep that this is a full training.

        `keep` lists what holds the training's state: objects with a `state_dict`, or plain dicts. It is
        checked but not saved, since this version stops trials and never pauses them.
        """
        if keep is not None and not (
            isinstance(keep, list | tuple)
            and all(isinstance(item, dict) or hasattr(item, "state_dict") for item in keep)
        ):
            raise InputError(
                "`keep` must be a list of dicts or objects with a `state_dict`, such as [model, optimizer]."
            )
        self._declare_length(_whole_number("count", count, least=1))
        return self._count(count)

    def fit(self, model: "torch.nn.Module", data: Any, loss: "LossFunction", **options: Any) -> "History":
        """`sweepd.fit`, with the swept `lr`, `batch_size` and so on filled in, and its figures reported."""
        from sweepd.training import fit

        options = {
            "seed": self.seed,
            "device": self.device,
            "progress": False,
            **self._swept_options(options),
            **options,
        }
        return fit(model, data, loss, **options, _listener=_FitListener(self))

    def _swept_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        swept = [name for name in FIT_PARAMETERS if name in self._params]
        for name in swept:
            if name in given and name in self._params.unread:
                raise InputError(
                    f"`{name}` is swept but also passed to `trial.fit`, which would ignore the sweep; "
                    "remove the argument."
                )
        if callable(given.get("optimizer")) and "weight_decay" not in self._params.unread:
            swept = [name for name in swept if name != "weight_decay"]  # the user's optimizer has it
        return {name: self._params[name] for name in swept}

    def _declare_length(self, length: int) -> None:
        if self._length is not None:
            raise InputError("A trial has one `steps` or one `fit`; use `range` or `sweepd.fit` for the other.")
        self._length = length
        self._position = 0

    def _count(self, count: int) -> Iterator[int]:
        for step in range(count):
            self._obey_stop()
            self._position = step + 1
            self._count_step("step")
            yield step

    def _count_step(self, kind: str) -> None:
        """Reports memory now and then. The worker calls this at each step of any optimizer."""
        if self._memory.count(kind) or time.monotonic() > self._memory_due:
            self._memory_due = time.monotonic() + MEMORY_SECONDS
            values = {name: (self._memory.steps, value) for name, value in self._memory.figures().items()}
            self._link.send(Report(values=values, position=self._position, length=self._length), verdict_due=False)

    def _advance_by(self, figures: Mapping[str, float]) -> None:
        if 0 <= figures.get("epoch", math.nan) < 1e30:
            if self._epoch_offset is None:
                self._epoch_offset = int(figures["epoch"] == 0)
            self._position = figures["epoch"] + self._epoch_offset
        elif self._rules.metric.name in figures and self._epoch_offset is None:
            self._position += 1

    def _make_report(self, figures: Mapping[str, float], step: int | None) -> Report:
        self._obey_stop()
        if len(self._last_steps) + sum(name not in self._last_steps for name in figures) > MAX_METRIC_NAMES:
            raise InputError(f"A trial may report {MAX_METRIC_NAMES:,} names; keep the step out of the name.")
        current = int(self._position) - 1 if self._length else 0
        for name in figures:
            self._last_steps[name] = max(current, self._last_steps.get(name, -1) + 1) if step is None else step
        values = {name: (self._last_steps[name], value) for name, value in figures.items()}
        return Report(values=values, position=self._position, length=self._length)

    def _send(self, report: Report, non_finite: Outcome | None) -> None:
        self._link.send(report, verdict_due=not non_finite and self._watch.verdict_due(report))
        if non_finite:
            self._link.stop(non_finite)
        self._obey_stop()

    def _obey_stop(self) -> None:
        if outcome := self._link.stopped():
            raise TrialStopped(outcome.reason)


class _FitListener:
    """Turns the training loop's figures into the trial's reports, with samples as the measure of progress."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.rungs: Sequence[float] = trial._rules.rungs
        self.metric: str | None = trial._rules.metric.name

    def begin(self, length: int) -> None:
        self._trial._declare_length(length)

    def hear(self, figures: Mapping[str, float], update: int, position: int) -> None:
        self._trial._position = position
        report = self._trial._make_report(figures, update)
        if math.isfinite(figures.get(self._trial._rules.metric.name, 0)):
            self._trial._send(report, None)
        else:  # `fit` ends the trial itself, with a diagnosis
            self._trial._link.send(report, verdict_due=False)

    def learn(self, findings: Findings) -> None:
        self._trial._link.tell(findings)

    def divergence(self) -> str | None:
        outcome = self._trial._link.stopped()
        return outcome.reason if outcome and outcome.state == "diverged" else None

    def explain(self, diagnosis: Diagnosis) -> None:
        self._trial._link.stop(Outcome(state="diverged", reason=diagnosis.reason, diagnosis=diagnosis.as_dict()))


def _as_float(name: object, value: Any) -> float:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InputError(f"A metric's name must be text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.60}.")
    if math.prod(getattr(value, "shape", ())) != 1:
        raise InputError(f"`{name}` has shape {tuple(value.shape)}; report one number, such as its `.mean()`.")
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise InputError(f"`{name}` is {value!r:.60}; report a number.")
    return float(value.item() if hasattr(value, "item") else value)  # `item` keeps no graph


def _whole_number(name: str, value: Any, *, least: int) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) < 2**62:
        raise InputError(f"`{name}` must be a whole number, {least} or more, not {value!r:.60}.")
    return operator.index(value)
