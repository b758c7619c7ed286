"""Puts the parts of a training together, and runs its loop."""

import sys
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from sweepd.context import Checkpointer, Stateful, TrialContext
from sweepd.memory import MemoryLog
from sweepd.training.averaging import WeightAverage
from sweepd.training.config import FitConfig
from sweepd.training.data import LoaderOptions, open_source
from sweepd.training.data.batch import Step
from sweepd.training.data.steps import StepIterator
from sweepd.training.devices import choose_device, made_current
from sweepd.training.distributed import ProcessGroup
from sweepd.training.history import Recorder
from sweepd.training.losses import WeightedLoss
from sweepd.training.metrics import MetricsLogger, SkipCounter
from sweepd.training.microbatches import make_batchers
from sweepd.training.model_setup import flatten_recurrent_weights, needs_two_samples, prepared
from sweepd.training.optimizers import LRSchedule, make_optimizer
from sweepd.training.precision import Precision
from sweepd.training.randomness import borrowed_generators
from sweepd.training.step import Callback, Updater
from sweepd.training.validation import Score, Validator

TERMINAL_REFRESH_SECONDS = 0.2  # for the progress bar; both are guesses
LOG_REFRESH_SECONDS = 30

# Where released checkpoints keep each part, in the order of loading. A checkpoint with other top-level keys would
# restart paused trials, so any further part is stored inside "history", and loads from `{}` if a checkpoint lacks it.
_CHECKPOINT_KEYS = {
    "model": "model",
    "updater": "updater",
    "steps": "plan",
    "schedule": "rates",
    "batcher": "feeder",
    "val_batcher": "feeder/validation",
    "source": "feeder/source",
    "counter": "tally",
    "layers": "layers",
    "logger": "journal",
    "recorder": "history",
}


class Trainer:
    """Trains one model. Every attribute and callback that has a `state_dict` is saved in its checkpoints."""

    def __init__(self, config: FitConfig, context: TrialContext, cleanup: ExitStack) -> None:
        """Closing `cleanup` ends the loader workers, and undoes what was changed only for this training."""
        self.config, self.context = config, context
        self.callbacks: dict[str, Callback] = {}
        cleanup.callback(self.callbacks.clear)  # they may point back here, which would keep the optimizer alive
        self.ranks = ranks = ProcessGroup()
        self.recorder = recorder = Recorder(context)
        device = choose_device(config.device, config.model)
        self.memory = MemoryLog(device)
        cleanup.enter_context(made_current(device))
        cleanup.enter_context(borrowed_generators(config.seed, device))
        self.model = model = cleanup.enter_context(prepared(config, device, recorder, ranks.size, context.group_size))

        options = LoaderOptions.from_config(config, device, recorder.note, ranks.size)
        self.source = open_source(config.data, replace(options, no_lone_sample=needs_two_samples(model)))
        cleanup.callback(self.source.close)
        val_source = None
        if config.val_data is not None:
            val_source = open_source(config.val_data, options.for_validation(self.source))
            cleanup.callback(val_source.close)
        self.steps = StepIterator(self.source, config, context, recorder, ranks)
        self.batcher, self.val_batcher = make_batchers(
            model, config, self.source.batch_size, device, self.memory, recorder, context
        )

        precision = Precision(config.precision, model, device, config.on_nonfinite)
        self.loss_fn = WeightedLoss(model, config.loss, precision, recorder, config.compile)
        optimizer = make_optimizer(model, config, recorder)
        self.schedule = LRSchedule(optimizer, config.schedule, config.warmup, self.steps)
        self.updater = Updater(self.loss_fn, optimizer, self.batcher, config, ranks, self.callbacks.values())
        cleanup.callback(self.updater.close)
        self.validator = Validator(self.loss_fn, val_source, self.val_batcher, config, ranks)
        self.counter = SkipCounter(precision, config.on_nonfinite, self.steps)
        self.logger = MetricsLogger(self.steps, self.counter, recorder, context, device, self.callbacks.values())
        # Under a constant rate the noise stays to the end, and the mean predicts worse than the weights themselves.
        can_preview = val_source and self.schedule.decays
        self.average = WeightAverage(model, context.rungs, self.steps.length, context.preview_bytes * bool(can_preview))

    def train(self) -> None:
        """Trains from the trial's checkpoint, if it has one, until the last step or until the context says to stop."""
        context = self.context
        context.start(self.steps.length, self.checkpointer())
        if context.stopped():
            return
        flatten_recurrent_weights(self.model)
        shows_bar = self.config.progress and self.ranks.rank == 0
        with closing(self._with_progress_bar() if shows_bar else iter(self.steps)) as steps:
            if context.train_fused(self, steps):
                return
            for step in steps:
                self.train_step(step)
                self.end_step(step)
                if context.stopped():
                    return

    def train_step(self, step: Step) -> None:
        """Queues one optimizer step on the device. The logger reads the results back later, several at a time."""
        lr = self.schedule.apply(step)
        self.logger.add(step, lr, self.updater.apply(step))
        self.average.add(step)
        self.memory.count()

    def end_step(self, step: Step) -> None:
        """Validates and saves, if that is due."""
        context = self.context
        if step.validates and not context.stopped():
            self.validate(step)
        if step.is_last:
            context.save_last(step.number)
        elif context.should_save(at_rung=step.at_rung):
            context.save(step.number)

    def validate(self, step: Step, scores: Iterable[Score] | None = None) -> None:
        """`scores` are those of `val_data`, if a fused group has worked them out."""
        preview = self.preview() if step.at_rung and not step.is_last else None
        metrics = self.logger.write(step, self.validator.run(scores=scores), preview)
        if step.ends_round:
            self.schedule.end_round(metrics)

    def preview(self) -> float | None:
        """The sweep's metric for the mean of the recent weights. `evaluate` is left out, as it may save the model."""
        value = None
        if self.average.count > 1:
            with self.average.swapped_in():
                value = self.logger.named(self.validator.run(whole_set=False)).get(self.context.metric or "")
            if value is None:
                self.average.turn_off()
        self.average.reset()
        return value

    def checkpointer(self) -> Checkpointer:
        members = {**vars(self), **self.callbacks}
        found = {name: each for name, each in members.items() if hasattr(each, "state_dict") and name != "context"}
        parts: dict[str, Stateful] = {}
        for name in dict.fromkeys([*_CHECKPOINT_KEYS, *found]):
            key, _, inner_key = _CHECKPOINT_KEYS.get(name, f"history/{name}").partition("/")
            if name in found:
                parts[key] = _Nested(parts[key], inner_key, found[name]) if inner_key else found[name]
        return Checkpointer(**parts)

    def _with_progress_bar(self) -> Generator[Step, None, None]:
        from tqdm import tqdm

        logger = self.logger

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # no thread, since loader workers are forked

            @property
            def format_dict(self) -> Any:
                shown = [f"{name} {logger.latest[name]:.4g}" for name in ("loss", "val_loss") if name in logger.latest]
                return {**super().format_dict, "postfix": ", ".join(shown)}

        is_live = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        interval = TERMINAL_REFRESH_SECONDS if is_live else LOG_REFRESH_SECONDS
        yield from Bar(iter(self.steps), total=self.steps.total, mininterval=interval, miniters=1)


class _Nested:
    """Stores one part's state inside another's, under `key`. In a fork, both start afresh."""

    def __init__(self, outer: Stateful, key: str, inner: Stateful) -> None:
        self._outer, self._key, self._inner = outer, key, inner

    def state_dict(self) -> dict[str, Any]:
        return {**self._outer.state_dict(), self._key: self._inner.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._outer.load_state_dict(state)
        self._inner.load_state_dict(state.get(self._key, {}))
