"""The callbacks for Lightning and the Hugging Face Trainer.

The hook adds these, which only watch. `sweepd.integrations` builds on them, and may also evaluate and pause.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import math
import os
import sys

from . import channel, pytorch
from .names import gist
from .patching import guarded, wrap
from .weights import WeightsKeeper, fingerprint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Mapping

    from .weights import Writer


class Sink:
    """Where a callback's findings go. This one serves a `command`, and is idle outside a sweep."""

    def __init__(self, send: Callable[..., None]) -> None:
        self.metric = os.environ.get("SWEEPD_METRIC", "val_loss")
        self.length: int | None = None
        self._send = send
        rules = json.loads(os.environ.get("SWEEPD_WEIGHTS", "null"))
        self.keeper = WeightsKeeper(**rules, note=self.note) if rules else None

    def start(self, length: float) -> None:
        self.length = int(length) if 0 < length < math.inf else None
        self._send(source="framework", new_training=True)

    def report(self, values: dict[str, float], position: int, step: int) -> None:
        self._send(source="framework", values=values, step=step, progress=self.length and [position, self.length])

    def note(self, kind: str, message: str) -> None:
        self._send(note=[kind, message])

    def obey_stop(self) -> None:
        pass


class _Reporting:
    """The name of `reports_to_sweepd` is how the hook knows a callback from another copy of this package."""

    reports_to_sweepd = True

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def _report(self, values: Mapping[str, Any], position: int, step: int, saving: tuple[Any, Writer] | None) -> None:
        """`saving` is the model and what writes its checkpoint, where its weights can be kept."""
        numbers = {str(name): float(value) for name, value in values.items() if _is_number(value)}
        name = self._name_of_metric(numbers)
        if name:
            numbers[self._sink.metric] = numbers.pop(name)
        if name and saving and self._sink.keeper and (position or not self._sink.length):
            self._sink.keeper.offer(numbers[self._sink.metric], f"step {step:,}", [saving[0]], saving[1])
        if numbers:
            self._sink.report(numbers, position, step)

    def _name_of_metric(self, values: Mapping[str, Any]) -> str | None:
        metric = self._sink.metric
        return metric if metric in values else next((name for name in values if gist(name) == gist(metric)), None)

    def _finish(self, saving: tuple[Any, Writer] | None) -> None:
        if saving and self._sink.keeper:
            self._sink.keeper.finish([saving[0]], saving[1])


class LightningReporting(_Reporting):
    """Every rank reads `callback_metrics`, since that can wait for the others."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._reported: dict[str, Any] = {}
        self._position = self._epoch = 0
        self._scored: list[Any] | None = None  # the weights' fingerprint when the metric was last reported
        self._scored_at = -1

    def on_train_start(self, trainer: Any, module: Any) -> None:
        epochs, steps = trainer.max_epochs or 0, trainer.max_steps or 0
        by_epochs = epochs * trainer.num_training_batches if epochs > 0 else math.inf
        by_steps = steps * trainer.accumulate_grad_batches if steps > 0 else math.inf
        self._reported = dict(trainer.callback_metrics)
        self._sink.start(min(by_epochs, by_steps))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int, *_: Any) -> None:
        self._epoch = trainer.current_epoch
        position = (self._epoch and self._epoch * trainer.num_training_batches) + index + 1
        self._position = int(position if math.isfinite(position) else trainer.fit_loop.total_batch_idx + 1)
        self._sink.obey_stop()
        loss: Any = outputs.get("loss") if isinstance(outputs, dict) else outputs
        logs_its_own = self._sink.metric == "loss" and "loss" in trainer.callback_metrics
        if self._position % (trainer.log_every_n_steps or 50) == 0 and _is_number(loss) and not logs_its_own:
            scale = trainer.accumulate_grad_batches if module.automatic_optimization else 1  # Lightning divided it
            self._report({"loss": loss.detach() * scale}, self._position, trainer.global_step, None)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self.report_news(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """The module's `on_train_epoch_end` comes after a callback's, so what that logs is read only here."""
        self.report_news(trainer, module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.report_news(trainer, module)
        self._finish(self._saving(trainer, module))

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self.report_news(trainer, module)
        is_restored = self._scored_at == self._position and self._scored != fingerprint([module])
        if is_restored and self._sink.keeper:
            self._sink.keeper.note_restored(self._sink.metric)

    def report_news(self, trainer: Any, module: Any) -> None:
        """`callback_metrics` keeps every metric until it is logged again, as another tensor."""
        news = {name: it for name, it in trainer.callback_metrics.items() if self._reported.get(name) is not it}
        self._reported.update(news)
        is_fitting, name = trainer.state.fn == "fit", self._name_of_metric(news)
        if self._sink.metric != "loss":
            news.pop("loss", None)
        if name and not is_fitting and self._scored == fingerprint([module]):
            del news[name]  # the same weights again, perhaps on other data
        elif name:
            self._scored, self._scored_at = fingerprint([module]), self._position
        if news and is_fitting:
            news["epoch"] = self._epoch
        self._report(news, self._position, trainer.global_step, self._saving(trainer, module))
        if name and not is_fitting:
            self._finish(self._saving(trainer, module))

    def _saving(self, trainer: Any, module: Any) -> tuple[Any, Writer] | None:
        def write(folder: str) -> None:
            # `save_checkpoint` would wait for the other ranks, which keep nothing.
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=trainer.state.fn != "fit")
            sys.modules["torch"].save(checkpoint, os.path.join(folder, "lightning.ckpt"))

        is_sharded = any(name in type(trainer.strategy).__name__ for name in ("FSDP", "DeepSpeed", "ModelParallel"))
        return (module, write) if trainer.is_global_zero and not is_sharded else None


class TrainerReporting(_Reporting):
    """`eval_loss` is reported as `val_loss`, and so on, unless the sweep's metric has the Trainer's spelling."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._trainer: Any = None
        self._is_training = False
        self._scored: tuple[int, list[Any], float] | None = None  # the last score's step, fingerprint and value

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """A callback is not given its Trainer."""
        frame: Any = sys._getframe()
        while frame and not _is_a(frame.f_locals.get("self"), "Trainer"):
            frame = frame.f_back
        self._trainer = frame and frame.f_locals["self"]

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = True
        self._sink.start(state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, model: Any = None, **_: Any) -> None:
        logs, step = self._renamed(logs or {}), state.global_step
        name = self._name_of_metric(logs)
        if name and self._scored and self._scored[:2] == (step, fingerprint([model])):
            self._hear_repeat(logs[name], self._scored[2])
            return
        if name:
            self._scored = step, fingerprint([model]), logs[name]
        self._report(logs, step, step, self._saving(state, model))
        if name and not self._is_training:
            self._finish(self._saving(state, model))

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **named: Any) -> None:
        self.on_log(args, state, control, logs=metrics, model=named.get("model"))

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """With `load_best_model_at_end` it ends with the weights of an earlier step, and so with their score."""
        self._is_training, saving, last = False, self._saving(state, model), state.global_step
        best = args.load_best_model_at_end and state.best_model_checkpoint
        step = int(best.rpartition("-")[2]) if best else last
        for logs in (self._renamed(each) for each in state.log_history if each["step"] == step != last):
            name = self._name_of_metric(logs)
            if name:
                self._scored = last, fingerprint([model]), logs[name]
                if saving and self._sink.keeper:
                    self._sink.keeper.offer(logs[name], f"step {step:,}", [model], saving[1])
                self._report({key: logs[key] for key in logs.keys() - {"step", "epoch"}}, last, last, None)
        self._finish(saving)

    def _renamed(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        if "eval" in gist(self._sink.metric):
            return logs
        return {f"val_{name[5:]}" if name.startswith("eval_") else name: value for name, value in logs.items()}

    def _hear_repeat(self, value: float, first: float) -> None:
        if not math.isclose(value, first, rel_tol=1e-4):
            self._sink.note(
                "evaluated_again",
                f"The same weights were evaluated again, and gave a `{self._sink.metric}` of {value:.4g}. That is "
                f"taken to be on other data, so {first:.4g} stands; to record both, pass `metric_key_prefix`.",
            )

    def _saving(self, state: Any, model: Any) -> tuple[Any, Writer] | None:
        trainer = self._trainer

        def write(folder: str) -> None:
            with contextlib.redirect_stderr(io.StringIO()):  # `save_pretrained` draws a progress bar
                trainer._save(folder)

        is_sharded = any(getattr(trainer, name, False) for name in ("is_fsdp_enabled", "is_deepspeed_enabled"))
        return (model, write if trainer else _write_nothing) if state.is_world_process_zero and not is_sharded else None


def watch_lightning(connectors: Any) -> None:
    """The callback joins after the module's own, so that one of ours among those is seen."""
    package = connectors.__name__.partition(".trainer")[0]
    added: list[type] = []

    def add_callback(connector: Any) -> None:
        trainer, pytorch.copies_saves = connector.trainer, False
        added[:] = added or [_watching(LightningReporting, importlib.import_module(package).Callback)]
        if not any(map(_is_ours, trainer.callbacks)):
            trainer.callbacks = connector._reorder_callbacks([*trainer.callbacks, added[0]()])

    wrap(connectors._CallbackConnector, "_attach_model_callbacks", after=add_callback)


def watch_trainer(callbacks: Any) -> None:
    kind = _watching(TrainerReporting, callbacks.TrainerCallback)

    def add_callback(handler: Any, *_: Any, **__: Any) -> None:
        pytorch.copies_saves = False
        if not any(map(_is_ours, handler.callbacks)):
            handler.callbacks.append(kind())

    def give_way(handler: Any, callback: Any) -> None:
        if _is_ours(callback):
            handler.callbacks[:] = [each for each in handler.callbacks if not isinstance(each, kind)]

    wrap(callbacks.CallbackHandler, "on_init_end", before=add_callback)
    wrap(callbacks.CallbackHandler, "add_callback", before=give_way)


def _watching(reporting: Any, base: type) -> Any:
    """A callback class whose faults cannot reach the script, and which pickles with its trainer as an idle one."""

    def start(self: Any) -> None:
        reporting.__init__(self, Sink(channel.send))
        channel.send(source="framework")

    methods = {name: guarded(method) for name, method in vars(reporting).items() if name.startswith("on_")}
    return type("SweepdCallback", (reporting, base), {**methods, "__init__": start, "__reduce__": lambda _: (base, ())})


def _write_nothing(folder: str) -> None:
    pass


def _is_ours(callback: Any) -> bool:
    return hasattr(callback, "reports_to_sweepd")


def _is_a(thing: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and all(size == 1 for size in getattr(value, "shape", ()))
