"""One trial of a fused group: its first steps, which show whether it can be fused, and with which others."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import nn

from sweepd.training.data.batch import UNSPLIT, DataSource, LazyBatch, Step
from sweepd.training.data.sources import IndexedSource
from sweepd.training.data.structure import leaves, to_device
from sweepd.training.devices import pending_error
from sweepd.training.fusion.fingerprint import Fingerprint, digest
from sweepd.training.fusion.tracing import CannotFuse, Trace, dropouts_of, trace, trainable
from sweepd.training.optimizers import owned_parameters
from sweepd.training.trainer import Trainer

# Each trial takes so many steps alone. The first ones make lazy layers, caches and the optimizer's state. The later
# ones give its speed, and show whether its loss keeps any state.
FIRST_STEPS, SETTLING_STEPS = 8, 2

Result = TypeVar("Result")


class Member:
    def __init__(self, trainer: Trainer, steps: Iterator[Step], enter: Callable[[], None] = lambda: None) -> None:
        """`enter` gives the process this trial's folder, log and modules, before any of its code runs."""
        self.trainer, self.steps, self.enter = trainer, steps, enter
        self.device = trainer.loss_fn.precision.device
        self.is_done = False  # its training has ended, been stopped, or raised `error`
        self.error: BaseException | None = None
        self.step_seconds = math.inf  # alone
        self.draws_as_alone = True  # in a stack
        self.may_fuse_validation = False  # the last one changed nothing
        self._sources = trainer.source, trainer.validator.source
        self._changed: str | None = None  # in its first steps
        self._state: Fingerprint  # of what the loss can reach
        self.last: Step
        self.trace: Trace  # of a batch of its last step alone

    def train_first_steps(self) -> None:
        """Raises what the training would alone. Afterwards, `check` says whether it can go on in a stack."""
        for count, step in enumerate(islice(self.steps, FIRST_STEPS), 1):
            self.last, began = step, time.perf_counter()
            self.trainer.train_step(self.last)
            pending_error(self.device)  # which waits for a GPU
            self.step_seconds = min(self.step_seconds, time.perf_counter() - began)
            is_watched = count > SETTLING_STEPS and self.last.validates
            if is_watched:
                self._changed = self._changed or self._fingerprints()[0].change_from(self._state)
            self.is_done = self.trainer.end_step(self.last)
            if self.is_done:
                return
            if count == SETTLING_STEPS:
                self._state, self._metrics_state = self._fingerprints()
                self._data = [*map(_fingerprint, self._sources)]
            elif is_watched:
                self.has_changed()
        self.has_changed_data()

    def check(self) -> None:
        """Raises `CannotFuse`, without running any of the user's code."""
        trainer, config, model = self.trainer, self.trainer.config, self.trainer.model
        trained, tensors = trainable(model), [*model.parameters(), *model.buffers()]
        obstacles = {
            "it is compiled": config.compile or any(hasattr(it, "_orig_mod") for it in model.modules()),
            "it has loader workers": any(source and source.has_workers for source in self._sources),
            "its batches had to be split to fit in memory": trainer.batcher.limits.most,
            "its optimizer does not have exactly the model's trainable parameters": (
                {*owned_parameters(trainer.updater.optimizer)} - {*model.parameters()}
                or {*trained} - {*owned_parameters(trainer.updater.optimizer)}
            ),
            "its weights are not all float32, or all float64": (
                {it.dtype for it in trained} not in ({torch.float32}, {torch.float64})
            ),
            "its weights are not plain tensors on one CPU or CUDA device": (
                self.device.type not in ("cpu", "cuda")
                or any(type(it) not in (torch.Tensor, nn.Parameter) or it.layout != torch.strided for it in tensors)
                or any(it.device != self.device for it in tensors)
                or len({it.untyped_storage().data_ptr() for it in tensors}) < len(tensors)
            ),
            "its parameters have hooks": any(it._backward_hooks or it._post_accumulate_grad_hooks for it in trained),
            "its loss can reach too many objects to be watched": not self._state.is_whole,
            f"it uses a weight through `{self._state.held_weight}`, and not through the model": self._state.held_weight,
        }
        if obstacle := next((why for why, is_met in obstacles.items() if is_met), None):
            raise CannotFuse(obstacle)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """In a stack only the first member's Python runs, so the others would miss whatever it changes."""
        if changed := self._changed or self._fingerprints()[0].change_from(self._state):
            raise CannotFuse(f"its training changes `{changed}`, which is Python state")

    def describe(self) -> dict[str, object]:
        """Returns all that the members of a stack must have in common, by its name in a message."""
        trainer, config, model = self.trainer, self.trainer.config, self.trainer.model
        batch = self.last.batches[0]
        data = self.load(batch)
        self.trace = trace(trainer, data, batch.size)
        self.check_unchanged()
        validation = [self.load(next(source.epoch(0)))] if self._data[1] and (source := self._sources[1]) else []
        self._samples = [[digest(it) for _, it in leaves(each) if torch.is_tensor(it)] for each in (data, validation)]
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return {
            "model": [(name, each.shape, each.dtype, each.requires_grad) for name, each in tensors],
            "batches": (signature(data), config.accumulation_steps),
            "training length": (trainer.steps.state_dict(), trainer.steps.length, config.validate_every),
            "precision": (trainer.loss_fn.precision.dtype, config.on_nonfinite, self.device),
            "computation": self.trace.operations,
            "seed or dropout rate": self.trace.draws and (config.seed, [each.p for each in dropouts_of(model)]),
        }

    @property
    def own_values(self) -> list[float]:
        """The numbers that each member may have for itself."""
        groups = [*self.trainer.updater.optimizer.param_groups, {"lr": self.trainer.config.lr}]
        found = [value for group in groups for value in (*group.values(), *group.get("betas", ()))]
        found += [self.trainer.config.clip_norm, *(each.p for each in dropouts_of(self.trainer.model))]
        return [each for each in found if type(each) is float]

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """Runs code on this member's behalf. An error ends its training alone, and is raised from its `fit` later."""
        if self.is_done:
            return None
        self.enter()
        try:
            return function(*arguments)
        except BaseException as error:
            self.is_done, self.error = True, error
            return None

    def load(self, batch: LazyBatch) -> Any:
        if batch.loading_draws:
            self.enter()
        [whole] = batch.load(UNSPLIT)
        return to_device(whole.data, self.device)

    def has_changed(self) -> bool:
        """Says whether its own validation has changed anything that its loss or its `metrics` can reach."""
        before = self._state, self._metrics_state
        self._state, self._metrics_state = after = self._fingerprints()
        changes = [now.change_from(then) for now, then in zip(after, before, strict=True)]
        self.may_fuse_validation = not (any(changes) or self._metrics_state.held_weight) and after[1].is_whole
        return bool(changes[0])

    def has_changed_data(self) -> bool:
        """Data that has changed once is never shared again."""
        before, pairs = self._data, zip(self._data, self._sources, strict=True)
        self._data = [it if it and (now := _fingerprint(of)) and not now.change_from(it) else None for it, of in pairs]
        return self._data != before

    def has_data_of(self, other: "Member", *, validation: bool) -> bool:
        """The samples are compared too, since equal data sets may read files that differ."""
        own, theirs = self._data[validation], other._data[validation]
        is_seen_alike = self._samples[validation] == other._samples[validation]
        return self is other or bool(own and theirs and is_seen_alike and not own.change_from(theirs))

    def _fingerprints(self) -> tuple[Fingerprint, Fingerprint]:
        model, config = self.trainer.model, self.trainer.config
        weights = [*model.parameters(), *model.buffers()]
        return Fingerprint({"loss": config.loss, "model": model}, weights), Fingerprint(
            {"metrics": config.metrics}, weights
        )


def _fingerprint(source: DataSource | None) -> Fingerprint | None:
    found = Fingerprint({"data": source.contents}) if isinstance(source, IndexedSource) else None
    return found if found and found.is_whole else None


def signature(batch: Any) -> tuple[object, ...]:
    """All that Python code can tell of a batch without reading its values."""
    found = list(leaves(batch))
    for path, leaf in found:
        if not (leaf is None or (type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested)):
            raise CannotFuse(f"`{path}` is no plain tensor")
    return tuple((path, leaf.shape, leaf.dtype) for path, leaf in found if leaf is not None)
