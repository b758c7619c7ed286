"""One trial of a fused group: its first steps, which show whether it can be fused, and with which others."""

import math
import operator
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from sweepd.training.data.batch import UNSPLIT, DataSource, LazyBatch, MicroBatch, Step
from sweepd.training.data.sources import IndexedSource
from sweepd.training.data.structure import leaves, tensors, to_device
from sweepd.training.devices import pending_error
from sweepd.training.fusion.fingerprint import LARGE_BYTES, Fingerprint, digest
from sweepd.training.fusion.tracing import CannotFuse, Trace, dropouts_of, trace, trainable
from sweepd.training.optimizers import owned_parameters
from sweepd.training.trainer import Trainer
from sweepd.training.validation import Score

# Each trial takes so many steps alone. The first ones make lazy layers, caches and the optimizer's state. The later
# ones give its speed, and show whether its loss keeps any state.
FIRST_STEPS, SETTLING_STEPS = 8, 2

# So many objects of a data set are watched for state, such as a generator, and a larger one is not shared. Guesses.
NEAR_OBJECTS, MAX_SHARED_OBJECTS = 500, 20_000

Result = TypeVar("Result")


class _Data:
    """Watches one data set, to tell whether members may share its batches."""

    def __init__(self, source: DataSource | None, evaluate: object) -> None:
        self._roots = {"data": source.contents} if isinstance(source, IndexedSource) else {}
        self._near = Fingerprint(self._roots, most=NEAR_OBJECTS)
        whole = self._near if self._near.is_whole else Fingerprint(self._roots, most=MAX_SHARED_OBJECTS)
        self.contents = whole if whole.is_whole and self._roots else None  # None if it is not to be shared
        self.sample: list[object] | None = None
        self._is_exposed = bool(evaluate and self.contents and whole.overlaps(Fingerprint({"evaluate": evaluate})))
        if self._is_exposed and not (self._near.is_whole and whole.array_bytes <= LARGE_BYTES):
            self.contents = None  # it would take too long to look for a change after each `evaluate`

    def change(self) -> str | None:
        return Fingerprint(self._roots, most=NEAR_OBJECTS).change_from(self._near)

    def take_sample(self, batch: MicroBatch | None) -> None:
        """Equal data sets may still read files that differ."""
        self.sample = [digest(each) for _, each in tensors(batch.data)] if batch else None

    def unshare_if_changed(self) -> bool:
        if has_changed := bool(self.contents and self._is_exposed and self.change()):
            self.contents = None
        return has_changed

    def equals(self, other: "_Data") -> bool:
        is_seen_alike = self.sample is not None and self.sample == other.sample
        return bool(
            is_seen_alike and self.contents and other.contents and not self.contents.change_from(other.contents)
        )


class Changes(NamedTuple):
    """What a member's own code has changed in a validation."""

    loss: bool
    metrics: bool
    data: bool


class Member:
    def __init__(self, trainer: Trainer, steps: Iterator[Step], enter: Callable[[], None] = lambda: None) -> None:
        """`enter` gives the process this trial's folder, log and modules, before any of its code runs."""
        self.trainer, self.steps, self.enter = trainer, steps, enter
        self.device = trainer.loss_fn.precision.device
        self.is_done = False  # its training has ended, been stopped, or raised `error`
        self.error: BaseException | None = None
        self.step_seconds = math.inf  # alone
        self.watching_seconds = 0.0  # spent on fingerprints
        self.draws_as_alone = True  # in a stack
        self.may_fuse_validation = False  # it has scored `val_data` alone, and that changed nothing
        self._sources = trainer.source, trainer.validator.source
        self._changed: str | None = None  # by its training or the loading of its data, in its first steps
        self._states: tuple[Fingerprint, Fingerprint]  # of what the loss can reach, and of what `metrics` can
        self.data: tuple[_Data, _Data]  # for training and for validation
        self.last: Step
        self.batch: MicroBatch  # the last that it took alone, on the device
        self.trace: Trace  # of that batch

    def train_first_steps(self) -> None:
        """Raises what the training would alone. Afterwards, `check` says whether it can go on in a stack."""
        trainer = self.trainer
        for count, step in enumerate(islice(self.steps, FIRST_STEPS), 1):
            self.last, began = step, time.perf_counter()
            trainer.train_step(step)
            pending_error(self.device)  # which waits for a GPU
            self.step_seconds = min(self.step_seconds, time.perf_counter() - began)
            if count == FIRST_STEPS or (count > SETTLING_STEPS and step.validates):
                self._changed = self._changed or self._fingerprints()[0].change_from(self._states[0])
                self._changed = self._changed or self.data[0].change()
            if count > SETTLING_STEPS and step.validates and not trainer.context.stopped():
                self.validate(None)
                trainer.end_step(replace(step, validates=False))
            else:
                trainer.end_step(step)
            self.is_done = step.is_last or bool(trainer.context.stopped())
            if self.is_done:
                return
            if count == SETTLING_STEPS:
                began = time.perf_counter()
                self.data = (
                    _Data(self._sources[0], trainer.config.evaluate),
                    _Data(self._sources[1], trainer.config.evaluate),
                )
                self.watching_seconds += time.perf_counter() - began
                self._states = self._fingerprints()
        assert trainer.batcher.latest
        self.batch = trainer.batcher.latest._replace(data=to_device(trainer.batcher.latest.data, self.device))
        self.data[0].take_sample(self.batch)

    def validate(self, scores: list[Score] | None) -> Changes:
        """Also looks at what its own code has changed, such as a temperature that `evaluate` lowers.

        The first look comes before `evaluate`, which may reset what `metrics` has added up.
        """
        trainer, validator = self.trainer, self.trainer.validator
        found = [False, False]

        def look() -> bool:
            before, self._states = self._states, self._fingerprints()
            changed = [bool(now.change_from(then)) for now, then in zip(self._states, before, strict=True)]
            found[:] = map(operator.or_, found, changed)
            return any(changed)

        def judge_scoring() -> None:
            is_pure = not (look() or self._states[1].held_weight or self.data[1].change())
            self.may_fuse_validation = is_pure and self._states[1].is_whole

        validator.before_evaluate = judge_scoring if scores is None else lambda: None
        try:
            trainer.validate(self.last, scores)
        finally:
            validator.before_evaluate = lambda: None
        if trainer.config.evaluate:
            look()
        elif scores is None:
            judge_scoring()
        is_new = self.data[1].sample is None and trainer.val_batcher.latest is not None
        if is_new:
            self.data[1].take_sample(trainer.val_batcher.latest)
        return Changes(found[0], found[1], data=any([is_new, *(each.unshare_if_changed() for each in self.data)]))

    def check(self) -> None:
        """Raises `CannotFuse`, without running any of the user's code."""
        trainer, config, model = self.trainer, self.trainer.config, self.trainer.model
        trained, owned, state = trainable(model), [*model.parameters(), *model.buffers()], self._states[0]
        obstacles = {
            "it is compiled": config.compile or any(hasattr(it, "_orig_mod") for it in model.modules()),
            "it has a recurrent layer, which `torch.vmap` cannot run": any(
                isinstance(it, nn.RNNBase) for it in model.modules()
            ),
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
                or any(type(it) not in (torch.Tensor, nn.Parameter) or it.layout != torch.strided for it in owned)
                or any(it.device != self.device for it in owned)
                or len({it.untyped_storage().data_ptr() for it in owned}) < len(owned)
            ),
            "its parameters have hooks": any(it._backward_hooks or it._post_accumulate_grad_hooks for it in trained),
            "its loss can reach too many objects to be watched": not state.is_whole,
            f"it uses a weight through `{state.held_weight}`, and not through the model": state.held_weight,
        }
        if obstacle := next((why for why, is_met in obstacles.items() if is_met), None):
            raise CannotFuse(obstacle)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """In a stack only the first member's Python runs, so the others would miss whatever it changes."""
        changes = (now.change_from(then) for now, then in zip(self._fingerprints(), self._states, strict=True))
        if changed := self._changed or next(filter(None, changes), None):
            raise CannotFuse(f"its training changes `{changed}`, which is Python state")

    def describe(self) -> dict[str, object]:
        """Returns all that the members of a stack must have in common, by its name in a message."""
        trainer, config, model = self.trainer, self.trainer.config, self.trainer.model
        self.trace = trace(trainer, self.batch.data, self.batch.size)
        self.check_unchanged()
        owned = [*model.named_parameters(), *model.named_buffers()]
        return {
            "model": [(name, each.shape, each.dtype, each.requires_grad) for name, each in owned],
            "batches": (signature(self.batch.data), config.accumulation_steps),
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

    def _fingerprints(self) -> tuple[Fingerprint, Fingerprint]:
        model, config, began = self.trainer.model, self.trainer.config, time.perf_counter()
        weights = [*model.parameters(), *model.buffers()]
        roots = {"loss": config.loss, "model": model}, {"metrics": config.metrics}
        found = Fingerprint(roots[0], weights), Fingerprint(roots[1], weights)
        self.watching_seconds += time.perf_counter() - began
        return found


def signature(batch: Any) -> tuple[object, ...]:
    """All that Python code can tell of a batch without reading its values."""
    found = list(leaves(batch))
    for path, leaf in found:
        if not (leaf is None or (type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested)):
            raise CannotFuse(f"`{path}` is no plain tensor")
    return tuple((path, leaf.shape, leaf.dtype) for path, leaf in found if leaf is not None)
