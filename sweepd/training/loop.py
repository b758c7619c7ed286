"""The training loop."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from sweepd.errors import TrainingError
from sweepd.memory import out_of_memory_reason
from sweepd.training.arguments import check_arguments
from sweepd.training.batches import Batches, Collate
from sweepd.training.devices import default_device, seeded
from sweepd.training.journal import History, Journal, Listener
from sweepd.training.losses import LossFunction
from sweepd.training.modes import enter_training_mode, needs_two_samples
from sweepd.training.optimizers import OptimizerFactory, Schedule, make_optimizer
from sweepd.training.update import Updater
from sweepd.training.validation import Validation


def fit(
    model: nn.Module,
    data: Any,
    loss: LossFunction,
    *,
    val_data: Any = None,
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    validate_every: int | None = None,
    epochs: int = 1,
    lr: float = 1e-3,
    batch_size: int = 32,
    accumulation_steps: int = 1,
    clip_norm: float | None = None,
    weight_decay: float = 0.0,
    optimizer: str | OptimizerFactory = "adamw",
    schedule: str | None = None,
    warmup: float = 0,
    shuffle: bool = True,
    seed: int = 0,
    device: torch.device | str | None = None,
    collate_fn: Collate | None = None,
    _listener: Listener | None = None,
) -> History:
    """Train `model` in place, and return each figure's curve as `{name: [(update, value), ...]}`.

    Every update is the gradient of the weighted mean loss over its whole window of
    `batch_size * accumulation_steps` samples, however short the last window of an epoch is.

    Args:
        data, val_data: a map-style data set, a tensor, or a tuple of tensors with a row for each sample.
        loss: `loss(model, batch)` gives the batch's mean loss, or `(mean, weight)`.
        metrics: `metrics(model, batch)` gives named batch means, recorded as `val_<name>`.
        evaluate: `evaluate(model)` gives named whole-set figures, recorded as `val_<name>`.
        validate_every: updates between validations. By default, there is one after each epoch.
        optimizer: "adamw", "adam", "sgd", or `callable(parameters, lr)`.
        schedule: "constant", "linear" or "cosine".
        warmup: a number of updates, or a share of the training when it is below 1.
        device: by default where the model is, or a GPU if the model is on the CPU and there is one.

    Raises:
        TrainingError: the training went NaN, diverged or ran out of memory.
    """
    check_arguments(
        model,
        loss,
        counts={"epochs": epochs, "batch_size": batch_size, "accumulation_steps": accumulation_steps},
        amounts={"lr": lr, "weight_decay": weight_decay, "warmup": warmup},
        validate_every=validate_every,
        clip_norm=clip_norm,
    )
    device = torch.device(device) if device else default_device(model)
    enter_training_mode(model, accumulating=accumulation_steps > 1)
    batches = Batches(data, batch_size, device, collate_fn, no_lone_sample=needs_two_samples(model))
    val_batches = None if val_data is None else Batches(val_data, batch_size, device, collate_fn, name="val_data")
    validation = Validation(model, val_batches, loss, metrics, evaluate, device)
    window_size = batch_size * accumulation_steps
    journal = Journal(len(batches), batches.window_count(window_size), epochs, validate_every, _listener)

    with seeded(seed, device), _naming_out_of_memory(journal):
        model.to(device)
        stepper = make_optimizer(optimizer, model, lr, weight_decay)
        rates = Schedule(stepper, schedule, warmup, journal.total_samples, journal.total_updates)
        updater = Updater(model, loss, stepper, clip_norm)
        order = torch.Generator().manual_seed(seed) if shuffle else None

        for _ in range(epochs):
            for window in batches.windows(window_size, order):
                rate = rates.apply(journal.samples, len(window))
                journal.count(updater.update(batches.cut(window), len(window)), len(window), rate)
                if journal.validation_due():
                    journal.write(validation.run())
                elif journal.entry_due():
                    journal.write({})
    return journal.history


@contextmanager
def _naming_out_of_memory(journal: Journal) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if reason := out_of_memory_reason(error):
            raise TrainingError(reason, "oom", {"updates": journal.updates}) from error
        raise
