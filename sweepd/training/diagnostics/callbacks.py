"""The diagnostics that measure a training while it runs."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from sweepd.divergence import BASELINE, DivergenceDetector
from sweepd.findings import LayerSample
from sweepd.hook.layers import LayerSampler, next_sample
from sweepd.training.data.batch import Step
from sweepd.training.devices import Scalar
from sweepd.training.losses import WeightedMean, as_number, as_weight, mean_and_weight
from sweepd.training.step import Callback, RunningStatistics
from sweepd.training.trainer import Trainer

# These are guesses.
SAMPLES_PER_TRAINING = 20
NO_WORSE = 3  # the first batch still scores well if its loss is within this many times what it was


class LayerStats(Callback):
    """Samples each layer's gradient norm and update-to-weight ratio, at a few of the steps."""

    def __init__(self, trainer: Trainer) -> None:
        self._recorder, total = trainer.recorder, trainer.steps.total
        self.sampler = LayerSampler({name: it for name, it in trainer.model.named_parameters() if it.requires_grad})
        self._longest_gap = total // SAMPLES_PER_TRAINING if total else math.inf
        self._next = 1.0
        self._sampled = 0  # the number of the step that was sampled last
        self._taken: dict[int, tuple[list[str], torch.Tensor]] = {}

    @property
    def next_wanted(self) -> float:
        return self._next

    def before_step(self, step: Step, gradient_scale: Scalar) -> None:
        if self.sampler.unreached:
            self.sampler.note_gradients()
        if step.number >= self._next:
            self._sampled, self._next = step.number, next_sample(step.number, self._longest_gap)
            self.sampler.before_step(gradient_scale)

    def after_step(self) -> None:
        if measured := self.sampler.after_step():
            self._taken[self._sampled] = measured

    def on_result(self, step: Step, *, was_applied: bool) -> None:
        if (taken := self._taken.pop(step.number, None)) is None:
            return
        if not was_applied:
            self._next = min(self._next, step.number + 1)
            return
        grad_norms, ratios = self.sampler.by_layers(taken[0], taken[1].tolist())
        self._recorder.add_layers(LayerSample(update=step.number, grad_norm=grad_norms, update_ratio=ratios))

    def state_dict(self) -> dict[str, Any]:
        sizes = {"taken": self._taken, "first_sizes": self.sampler.first_sizes}
        return {"next": self._next, "unreached": list(self.sampler.unreached), **sizes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sampler = self.sampler
        self._next, self._taken = state["next"], dict(state.get("taken", {}))
        sampler.unreached = {name: sampler.named[name] for name in state["unreached"]}
        sampler.first_sizes = state.get("first_sizes", sampler.first_sizes)


class LossBaseline(Callback):
    """Tells a loss that has diverged from data that has only become harder, as sorted data does."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._detector = DivergenceDetector("loss")
        self._first: Step | None = None  # the first step that was applied

    def on_result(self, step: Step, *, was_applied: bool) -> None:
        if was_applied:
            self._first = self._first or step

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first and self._first.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Runs after the history has loaded, and rebuilds the detector from the curves, which all checkpoints have."""
        steps, history = self._trainer.steps, self._trainer.recorder.history
        if self._trainer.counter.losses:
            self._first = steps.recall(state["first"]) if state else steps.recall_first()
        baselines = dict(history.get(BASELINE, []))
        for number, loss in history.get("loss", []):
            self._detector.add(loss)
            if number in baselines:
                self._detector.rebase(loss)

    def extra_metrics(self, loss: float) -> dict[str, float]:
        """Gives a new baseline for divergence, if `loss` has blown up but the first batch still scores well."""
        self._detector.add(loss)
        if not (self._detector.blown_up and self._first and not self._detector.diverged):
            return {}
        step, before = self._first, self._trainer.counter.losses[0]
        totals, weights = zip(*self._trainer.ranks.all_gather(self._score(step).sums), strict=True)
        if not WeightedMean(sum(totals), sum(weights)).value <= before + (NO_WORSE - 1) * abs(before):
            return {}
        self._detector.rebase(loss)
        return {BASELINE: loss}

    def _score(self, step: Step) -> WeightedMean:
        loss_fn, total = self._trainer.loss_fn, WeightedMean()
        statistics = RunningStatistics(loss_fn.model)
        statistics.save()
        try:
            with torch.no_grad(), loss_fn.precision.autocast():
                for batch, micro_batch in self._trainer.batcher.again(step.batches):
                    mean, weight = mean_and_weight(loss_fn.loss(loss_fn.model, batch), micro_batch.size)
                    total.add(as_number(mean, "The loss function"), as_weight(weight))
        except Exception:  # such as a data set that opens its files only in loader workers
            return WeightedMean(torch.nan, 1)
        finally:
            statistics.restore()
        return total
