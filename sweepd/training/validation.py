"""Scores the model, and leaves the training exactly as it found it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sweepd.errors import InputError
from sweepd.training.batches import Batches
from sweepd.training.devices import seeded
from sweepd.training.losses import LossFunction, WeightedMean, as_number, mean_and_weight


@dataclass(frozen=True)
class Validation:
    model: nn.Module
    batches: Batches | None
    loss: LossFunction
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None
    evaluate: Callable[[Any], Mapping[str, Any]] | None
    device: torch.device

    def __post_init__(self) -> None:
        if self.metrics and self.batches is None:
            raise InputError("`metrics` are measured on `val_data`; pass that too.")

    def run(self) -> dict[str, float]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            # With random numbers of its own, so that how often it runs does not change the training.
            with torch.no_grad(), seeded(0, self.device):
                return self._batch_means() | self._whole_set_figures()
        finally:
            for module, training in modes:  # parents first; through `train`, which adapters override to unmerge
                if module.training != training:
                    module.train(training)

    def _batch_means(self) -> dict[str, float]:
        means: defaultdict[str, WeightedMean] = defaultdict(WeightedMean)
        for batch, size in self.batches or ():
            results = {"loss": self.loss(self.model, batch)}
            if self.metrics:
                results |= _named("metrics", self.metrics(self.model, batch))
            for name, result in results.items():
                mean, weight = mean_and_weight(result, size, f"`{name}`")
                means[name].add(as_number(mean, f"`{name}`"), weight)
        return {name: mean.value for name, mean in means.items()}

    def _whole_set_figures(self) -> dict[str, float]:
        figures = _named("evaluate", self.evaluate(self.model)) if self.evaluate else {}
        return {name: as_number(value, f"`{name}`") for name, value in figures.items()}


def _named(function: str, figures: object) -> Mapping[str, Any]:
    if not isinstance(figures, Mapping):
        raise InputError(
            f'`{function}` must return a dict, such as {{"accuracy": value}}, not {type(figures).__name__}.'
        )
    return figures
