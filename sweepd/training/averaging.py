"""Previews what a decaying learning rate will bring, by validating the mean of the recent weights.

A high rate leaves noise in the weights, which the decay later removes, so the best trials often look poor early on.
Averaging removes that noise at once (Izmailov et al., "Averaging Weights Leads to Wider Optima", 2018; Hägele et al.,
"Scaling Laws and Compute-Optimal Training Beyond Fixed Training Durations", 2024). Only the search uses the result.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from sweepd.training.data.batch import Step
from sweepd.training.step import RunningStatistics

# Chosen on the development tasks of benchmarks/trials, where windows from 0.15 to 0.3 did equally well.
WINDOW = 0.2  # of the training before a rung
SNAPSHOTS = 8
BYTES_PER_WEIGHT = 8  # a float32 mean, and a copy to restore


class WeightAverage:
    """The mean of a few snapshots from just before each rung. It is kept on the host, so it takes no GPU memory.

    A trial pauses only at a rung, where the mean starts afresh, so checkpoints leave it out.
    """

    def __init__(self, model: nn.Module, rungs: Sequence[float], length: int, max_bytes: int) -> None:
        self._model, self._max_bytes = model, max_bytes
        self._marks = sorted(
            length * rung * (1 - WINDOW * back / (SNAPSHOTS - 1)) for rung in rungs for back in range(1, SNAPSHOTS)
        )
        self._means: list[torch.Tensor] = []
        self.count = 0

    def is_due(self, step: Step) -> bool:
        return step.at_rung or bisect(self._marks, step.start) < bisect(self._marks, step.end)

    def add(self, step: Step) -> None:
        """Takes a snapshot if one is due after this step."""
        if not (self._max_bytes and self.is_due(step)):
            return
        weights = self._weights()
        if BYTES_PER_WEIGHT * sum(each.numel() for each in weights) > self._max_bytes:
            self.turn_off()
            return
        if [each.shape for each in weights] != [mean.shape for mean in self._means]:
            self._means, self.count = (
                [torch.zeros(each.shape, dtype=torch.float32, device="cpu") for each in weights],
                0,
            )
        self.count += 1
        for mean, each in zip(self._means, weights, strict=True):
            mean.lerp_(each.to(mean), 1 / self.count)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the model the mean for a block, and then its own weights back, bit for bit."""
        weights = self._weights()
        own = [each.to("cpu", copy=True) for each in weights]
        statistics = RunningStatistics(self._model)  # some change even in eval mode, as a quantizer's do
        statistics.save()
        try:
            _assign(weights, self._means)
            yield
        finally:
            _assign(weights, own)
            statistics.restore()

    def reset(self) -> None:
        self._means, self.count = [], 0

    def turn_off(self) -> None:
        self._max_bytes = 0
        self.reset()

    def _weights(self) -> list[torch.Tensor]:
        """The trainable parameters, and the running statistics that belong with them."""
        found: list[torch.Tensor] = [each for each in self._model.parameters() if each.requires_grad]
        found += [each for name, each in self._model.named_buffers() if name.endswith(("running_mean", "running_var"))]
        plain = (each for each in found if type(each) in (nn.Parameter, torch.Tensor) and each.layout == torch.strided)
        return [each.detach() for each in plain if each.is_floating_point()]


def _assign(weights: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for each, value in zip(weights, values, strict=True):
        each.copy_(value)
