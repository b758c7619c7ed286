"""Reads the results of optimizer steps back from the device, and turns them into metrics."""

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, cast

import torch

from sweepd.context import TrialContext
from sweepd.protocol.workers import PREVIEW
from sweepd.training.data.batch import Step
from sweepd.training.data.steps import StepIterator
from sweepd.training.devices import Scalar, read_back, reading_waits
from sweepd.training.history import Recorder
from sweepd.training.losses import WeightedMean, as_weight
from sweepd.training.precision import COLLAPSED_SCALE, Precision
from sweepd.training.step import Callback, StepResult

# These are guesses.
ENTRIES_PER_TRAINING = 100
MAX_STEPS_PER_ENTRY = 50
MIN_FIRST_SAMPLES = 16  # divergence is measured against the first loss, and that of a few samples may be luck
MAX_UNREAD_STEPS = 16
MAX_UNREAD_BATCHES = 256  # unread batches are kept for a replay, and those of a stream hold their samples
MAX_SKIPS_IN_A_ROW = 20  # so many skipped steps in a row end a training


class NonFinite(Exception):
    """Non-finite steps have ended the training. The message says what was seen, and `step` is the one to replay."""

    def __init__(self, seen: str, step: Step) -> None:
        super().__init__(seen)
        self.step = step


class NonFiniteMetric(Exception):
    """The metric that the sweep ranks trials by was NaN or infinite."""

    def __init__(self, name: str, value: float, step: int) -> None:
        super().__init__(f"`{name}` was {'NaN' if math.isnan(value) else 'infinite'} at update {step:,}")


class SkipCounter:
    """Counts applied and skipped steps, and raises `NonFinite` when the skips must end the training."""

    def __init__(self, precision: Precision, on_nonfinite: str, steps: StepIterator) -> None:
        self.losses, self.grad_norms = array("d"), array("d")  # of the steps that were applied
        self.updates = self.skipped = self.zeroed = 0
        self.overflowed = 0  # steps that overflowed the fp16 loss scale, which then halved
        self.last: Step | None = None
        self.last_skipped: Step | None = None
        self._steps = steps
        self._has_scaler = precision.scaler is not None
        self._most_in_a_row = 1 if on_nonfinite == "stop" else MAX_SKIPS_IN_A_ROW
        self._in_a_row, self._what = 0, "loss"
        self._first_bad: Step | None = None  # the first skip since the last applied step, which met the present weights

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "skipped": self.skipped,
            "zeroed": self.zeroed,
            "overflowed": self.overflowed,
            "losses": self.losses.tolist(),
            "grad_norms": self.grad_norms.tolist(),
            "running": (self._in_a_row, self._what),
            "windows": [each and each.state_dict() for each in (self._first_bad, self.last_skipped)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        self.skipped = state["skipped"]
        self.zeroed = state["zeroed"]
        self.overflowed = state.get("overflowed", 0)  # older checkpoints lack it
        self.losses, self.grad_norms = array("d", state["losses"]), array("d", state["grad_norms"])
        self._in_a_row, self._what = state.get("running", (0, "loss"))
        self._first_bad, self.last_skipped = (
            each and self._steps.recall(each) for each in state.get("windows", [None] * 2)
        )

    @property
    def skips_left(self) -> int:
        """How many more steps could end the training, once it is skipping."""
        return self._most_in_a_row - self._in_a_row if self._in_a_row else MAX_UNREAD_STEPS

    def unbroken_skips(self) -> NonFinite | None:
        """Describes the skips since the last step that was applied, if there are any."""
        if self._first_bad is None:
            return None
        start = self._first_bad.number
        when = f"for {self._in_a_row} updates running, from update {start:,}"
        when = when if self.losses else "from the first update"
        when = f"at update {start:,}" if self._in_a_row == 1 and self.losses else when
        return NonFinite(f"The {self._what} was NaN or infinite {when}", self._first_bad)

    def count(self, step: Step, result: StepResult[float]) -> None:
        self.updates, self.last = step.number, step
        if not result.skipped:
            self.losses.append(result.loss)
            self.grad_norms.append(result.grad_norm)
            self.zeroed += int(result.zeroed)
            self._in_a_row, self._first_bad = 0, None
        elif result.weight and self._has_scaler and math.isfinite(result.loss):
            self.overflowed += 1
            if result.loss_scale < COLLAPSED_SCALE:
                raise NonFinite(f"The fp16 loss scale collapsed to {result.loss_scale:.1g}", step)
        elif result.weight:
            self._count_skip(step, "gradient" if math.isfinite(result.loss) else "loss")

    def _count_skip(self, step: Step, what: str) -> None:
        self.skipped += 1
        self._in_a_row += 1
        self._first_bad = self._first_bad or step
        self.last_skipped = step
        self._what = what
        is_fatal = self._in_a_row >= self._most_in_a_row or (step.is_last and not self.losses)
        if is_fatal and (error := self.unbroken_skips()):
            raise error


class MetricsLogger:
    """Reads the results of several steps back at once, and logs their means to the history and the trial."""

    def __init__(
        self,
        steps: StepIterator,
        counter: SkipCounter,
        recorder: Recorder,
        context: TrialContext,
        device: torch.device,
        callbacks: Iterable[Callback],
    ) -> None:
        self.latest: dict[str, float] = {}
        self._steps = steps
        self._counter = counter
        self._callbacks = callbacks
        self._recorder = recorder
        self._context = context
        self._reads_freely = not reading_waits(device)
        self._entry_every = min(max((steps.total or 1_000) // ENTRIES_PER_TRAINING, 1), MAX_STEPS_PER_ENTRY)
        self._unread: list[tuple[Step, float, StepResult[Scalar]]] = []
        self._loss, self._grad_norm, self._round_loss = WeightedMean(), WeightedMean(), WeightedMean()
        self._lr = self._loss_scale = 0.0
        self._samples = 0

    def add(self, step: Step, lr: float, result: StepResult[Scalar]) -> None:
        """Queues a step's result. A step that is to be validated is logged by the `write` after its validation."""
        self._unread.append((step, lr, result))
        if step.validates or len(self._unread) >= self._most_unread(step):
            self._read()

    def add_all(self, results: Sequence[tuple[Step, float, StepResult[Scalar]]]) -> None:
        """Queues results that have been read back, for no more than `steps_until_read` steps."""
        self._unread += results[:-1]
        self.add(*results[-1])

    def steps_until_read(self, last: Step) -> int:
        """How many steps may follow `last` before one of them could end the training, unless it is validated."""
        return max(self._most_unread(last) - len(self._unread), 1)

    def write(self, step: Step, validation: Mapping[str, float], preview: float | None = None) -> dict[str, float]:
        """Logs the means since the last entry, together with any validation metrics. `preview` is for the sweep."""
        metrics = self._take_metrics(step) | self.named(validation)
        for name, value in metrics.items():
            self._recorder.history.setdefault(name, []).append((step.number, value))
        self.latest |= metrics
        self._context.report(metrics if preview is None else {PREVIEW: preview, **metrics}, step.number, step.end)
        metric = self._context.metric
        if metric and not math.isfinite(metrics.get(metric, 0)) and not self._context.stopped():
            raise NonFiniteMetric(metric, metrics[metric], step.number)
        return metrics

    def named(self, validation: Mapping[str, float]) -> dict[str, float]:
        return {self._validation_name(name): each for name, each in validation.items()}

    def state_dict(self) -> dict[str, Any]:
        """Unread steps are saved as unread, because when they are read can change what happens."""
        return {
            "latest": self.latest,
            "samples": self._samples,
            "loss_scale": self._loss_scale,
            "means": [mean.sums for mean in (self._loss, self._grad_norm, self._round_loss)],
            "unread": [(step.state_dict(), lr, read_back(result)) for step, lr, result in self._unread],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest = state["latest"]
        self._samples = state["samples"]
        self._loss_scale = state["loss_scale"]
        self._loss, self._grad_norm, self._round_loss = (WeightedMean(*sums) for sums in state["means"])
        unread = state.get("unread", [])
        self._unread = [(self._steps.recall(step), lr, StepResult(*values)) for step, lr, values in unread]

    def _most_unread(self, step: Step) -> int:
        promptly = step.number // 8 + 1 if self._reads_freely else MAX_UNREAD_STEPS  # most failures come early
        return min(MAX_UNREAD_STEPS, -(-MAX_UNREAD_BATCHES // step.batch_count), self._counter.skips_left, promptly)

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        on_device = [result for _, _, result in unread if type(result.skipped) is not float]
        numbers = iter(read_back([value for result in on_device for value in result]))
        for step, self._lr, result in unread:
            is_read = type(result.skipped) is float
            self._count(
                step, cast("StepResult[float]", result) if is_read else StepResult(*islice(numbers, len(result)))
            )
            if self._is_entry_due(step) and not step.validates:
                self.write(step, {})
                if self._context.stopped():  # so that a diagnosis describes the step at which it was stopped
                    return

    def _count(self, step: Step, result: StepResult[float]) -> None:
        as_weight(result.weight)
        if not result.skipped:
            self._samples += step.samples
            self._loss.add(result.loss, result.weight)
            self._round_loss.add(result.loss, result.weight)
            self._grad_norm.add(result.grad_norm, 1)
        if result.weight and (result.loss_scale != 1 or self._loss_scale):
            self._loss_scale = result.loss_scale
        for callback in self._callbacks:
            callback.on_result(step, was_applied=not result.skipped)
        self._counter.count(step, result)

    def _is_entry_due(self, step: Step) -> bool:
        is_first_loss = "loss" not in self.latest and self._samples >= MIN_FIRST_SAMPLES
        return is_first_loss or step.number % self._entry_every == 0

    def _take_metrics(self, step: Step) -> dict[str, float]:
        metrics = {"lr": self._lr}
        if self._loss.weight and (self._samples >= MIN_FIRST_SAMPLES or step.ends_round):
            metrics |= {"loss": self._loss.value, "grad_norm": self._grad_norm.value}
            for callback in self._callbacks:
                metrics |= callback.extra_metrics(self._loss.value)
            self._loss, self._grad_norm = WeightedMean(), WeightedMean()
        if step.ends_round and self._round_loss.weight:
            metrics["epoch_loss"], self._round_loss = self._round_loss.value, WeightedMean()
        counter = self._counter
        counts = {
            "skipped_updates": counter.skipped,
            "zeroed_updates": counter.zeroed,
            "overflowed_updates": counter.overflowed,
        }
        return metrics | {name: each for name, each in {**counts, "loss_scale": self._loss_scale}.items() if each}

    def _validation_name(self, name: str) -> str:
        is_sweeps_metric = name == self._context.metric and name != "loss"
        return name if is_sweeps_metric or name.startswith("val_") else f"val_{name}"
