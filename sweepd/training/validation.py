"""Validates the model, and leaves the training exactly as it found it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from sweepd.errors import InputError
from sweepd.training.config import FitConfig
from sweepd.training.data.batch import DataSource, LazyBatch
from sweepd.training.devices import Scalar, read_back, reading_waits
from sweepd.training.distributed import ProcessGroup
from sweepd.training.losses import WeightedLoss, WeightedMean, as_number, as_scalar, as_weight, mean_and_weight
from sweepd.training.microbatches import MicroBatcher, MicroBatches
from sweepd.training.randomness import reseed

MAX_UNREAD_BATCHES = 64  # a guess; unread batches are kept for a replay, and those of a stream hold their samples

Score = tuple[LazyBatch, str, float, float]  # a batch, and one metric's name, mean and weight


class Validator:
    def __init__(
        self,
        loss_fn: WeightedLoss,
        source: DataSource | None,
        batcher: MicroBatcher,
        config: FitConfig,
        ranks: ProcessGroup,
    ) -> None:
        if config.metrics and source is None:
            raise InputError("`metrics` are measured on `val_data`; pass that too.")
        if source and not source.can_restart:
            raise InputError("`val_data` is an iterator, which can be read only once; pass a list or a data set.")
        self._batcher = batcher
        self.bad_batch: LazyBatch | None = None  # the first batch whose loss was not finite, in the latest run
        self.is_evaluating = False
        self.before_evaluate: Callable[[], None] = lambda: None
        self._loss_fn = loss_fn
        self.source = source
        self._metrics = config.metrics
        self._evaluate = config.evaluate
        self._device = loss_fn.precision.device
        self._ranks = ranks

    def run(self, *, whole_set: bool = True, scores: Iterable[Score] | None = None) -> dict[str, float]:
        self._ranks.broadcast(list(self._loss_fn.model.buffers()))  # each rank has its own running statistics
        if not (self.source or self._evaluate):
            return {}
        if self.source and scores is not None and not self._evaluate:
            return self._batch_means(self.source, scores)
        with in_eval_mode(self._loss_fn.model), self._loss_fn.precision.autocast():
            means = self._batch_means(self.source, scores) if self.source else {}
            if whole_set and self._evaluate:
                self.before_evaluate()
            return means | self._whole_set_metrics() if whole_set else means

    def _batch_means(self, source: DataSource, scores: Iterable[Score] | None) -> dict[str, float]:
        means: defaultdict[str, WeightedMean] = defaultdict(WeightedMean)
        self.bad_batch = None
        if scores is None:  # always the first epoch, for the same random numbers every time
            scores = self._scores(islice(source.epoch(0), self._ranks.rank, None, self._ranks.size))
        for batch, name, mean, weight in scores:
            means[name].add(mean, weight)
            if name == "loss" and weight and not math.isfinite(mean):
                self.bad_batch = self.bad_batch or batch
        source.release_workers()
        means = _joined(self._ranks.all_gather({name: mean.sums for name, mean in means.items()}))
        if not means:
            raise InputError("`val_data` has no samples; if it is iterable, its `__iter__` must start afresh.")
        return {name: mean.value for name, mean in means.items()}

    def _scores(self, batches: Iterable[LazyBatch]) -> Iterator[Score]:
        """Reads many batches' scores back at once, so that the next ones are loaded while the device works."""
        scored = ((batch, self._batcher.run([batch], self._score, undo=lambda: None)) for batch in batches)
        while unread := list(islice(scored, MAX_UNREAD_BATCHES if reading_waits(self._device) else 1)):
            numbers = iter(read_back([value for _, scores in unread for _, *values in scores for value in values]))
            for batch, scores in unread:
                for name, _, _ in scores:
                    yield batch, name, next(numbers), as_weight(next(numbers), f"`{name}`")

    def _score(self, micro_batches: MicroBatches) -> list[tuple[str, Scalar, Scalar]]:
        model, scores = self._loss_fn.model, []
        for batch, micro_batch in micro_batches:
            results = {"loss": self._loss_fn.loss(model, batch)}
            if self._metrics:
                results |= _named("metrics", self._metrics(model, batch))
            for name, result in results.items():
                source = f"`{name}`"
                mean, weight = mean_and_weight(result, micro_batch.size, source)
                scores.append((name, as_scalar(mean, source, self._device), as_scalar(weight, source, self._device)))
        return scores

    def _whole_set_metrics(self) -> dict[str, float]:
        if not self._evaluate:
            return {}
        reseed(0, self._device)
        self.is_evaluating = True
        metrics = _named("evaluate", self._evaluate(self._loss_fn.model))
        self.is_evaluating = False
        return self._ranks.all_gather({name: as_number(value, f"`{name}`") for name, value in metrics.items()})[0]


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # parents first; through `train`, which adapters override to unmerge
            if module.training != training:
                module.train(training)


def _joined(shares: list[dict[str, tuple[float, float]]]) -> defaultdict[str, WeightedMean]:
    means: defaultdict[str, WeightedMean] = defaultdict(WeightedMean)
    for name, (total, weight) in (item for share in shares for item in share.items()):
        so_far = means[name].sums
        means[name] = WeightedMean(so_far[0] + total, so_far[1] + weight)
    return means


def _named(function: str, metrics: object) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping):
        raise InputError(
            f'`{function}` must return a dict, such as {{"accuracy": value}}, not {type(metrics).__name__}.'
        )
    return metrics
