"""One optimizer step: accumulate gradients over an effective batch, check them, clip them once, and step.

Nothing here reads a value from the device, so the host runs ahead of a GPU. Whether to skip a step is decided on the
device, by a flag that the named optimizers obey. Any other optimizer has to read that one flag.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn, optim

from sweepd.hook.forking import load_moments
from sweepd.training.config import FitConfig
from sweepd.training.data.batch import Step
from sweepd.training.devices import Scalar, by_kind, is_one, non_finite
from sweepd.training.distributed import GradientAllReduce, ProcessGroup
from sweepd.training.losses import AccumulatedLoss, WeightedLoss, scores_tokens
from sweepd.training.microbatches import MicroBatcher, MicroBatches
from sweepd.training.optimizers import FusedOptimizer, needs_dense_gradient, owned_parameters

SMALL_BUFFER = 2**20  # elements; a guess at the size above which a buffer is a constant mask or table

Number = TypeVar("Number", bound=Scalar)
Gradients = list[list[torch.Tensor]]  # by type and device
Around = Callable[[Scalar], contextlib.AbstractContextManager[Any]]  # is given `AccumulatedLoss.unit`
Buffers = dict[int, torch.Tensor]  # by their place among the buffers that are watched
Layout = dict[int, tuple[torch.Size, torch.dtype, torch.device]]


class StepResult(NamedTuple, Generic[Number]):
    """The result of one optimizer step, on the device or read back. `skipped` and `zeroed` are 0 or 1."""

    loss: Number
    weight: Number
    grad_norm: Number  # before clipping
    skipped: Number
    zeroed: Number
    loss_scale: Number


class Callback:
    """Watches a training from outside. A callback that has a `state_dict` is saved in checkpoints."""

    @property
    def next_wanted(self) -> float:
        """The number of the next step that it has to see. A fused group runs `before_step` only from there."""
        return math.inf

    def before_step(self, step: Step, gradient_scale: Scalar) -> None:
        """Runs before clipping. The true gradients are `.grad` times `gradient_scale`. Must not read the device."""

    def after_step(self) -> None:
        """Runs after the optimizer's step. Must not read the device."""

    def on_result(self, step: Step, *, was_applied: bool) -> None:
        """Runs once a step's result has been read back, which on a GPU is some steps later."""

    def extra_metrics(self, loss: float) -> dict[str, float]:
        """Returns metrics to log beside a mean training loss."""
        return {}


class Updater:
    """Makes the optimizer steps."""

    def __init__(
        self,
        loss_fn: WeightedLoss,
        optimizer: optim.Optimizer,
        batcher: MicroBatcher,
        config: FitConfig,
        ranks: ProcessGroup,
        callbacks: Iterable[Callback],
    ) -> None:
        self._on_nonfinite = config.on_nonfinite
        self.is_stepping = False
        self.optimizer = optimizer
        self._batcher = batcher
        self._callbacks = callbacks
        self._clip_norm = config.clip_norm
        self._scaler = loss_fn.precision.scaler
        self._accumulator = GradientAccumulator(loss_fn, owned_parameters(optimizer))
        self._statistics = RunningStatistics(loss_fn.model)
        self._stopped: Scalar = 0.0
        # The optimizer may hold more, such as the loss function's own parameters.
        self._parameters = list(dict.fromkeys([*loss_fn.model.parameters(), *owned_parameters(optimizer)]))
        self._beyond_model = self._parameters[len(list(loss_fn.model.parameters())) :]
        self._is_of_one_kind = len(by_kind(self._parameters)) == 1
        self._all_reduce = GradientAllReduce(ranks, self._parameters, batcher) if ranks.size > 1 else None
        self._clear_gradients()

    def apply(self, step: Step) -> StepResult[Scalar]:
        """Steps on one effective batch. If its loss or gradient is not finite, nothing changes."""
        self._statistics.save()
        total = self._accumulate(step)
        if self._all_reduce:
            while not self._all_reduce.send(step, total):
                self._undo()
                total = self._accumulate(step)
            total = self._all_reduce.receive()
        self._batcher.announce()
        if total is None:  # every micro-batch had a weight of zero
            self._undo()
            return StepResult(loss=0.0, weight=0.0, grad_norm=0.0, skipped=1.0, zeroed=0.0, loss_scale=1.0)
        gradients = self._gradients()
        norm = _total_norm(gradients, total.loss)
        zeroed: Scalar = 0.0
        if self._on_nonfinite == "zero":
            zeroed = non_finite(norm)  # a norm that has only overflowed will do so again, and the step is skipped
            for gradient in chain.from_iterable(gradients):
                gradient.nan_to_num_(0.0, 0.0, 0.0)
            norm = _total_norm(gradients, total.loss)

        factor = total.correction / self._scaler.scale.to(norm.dtype) if self._scaler else total.correction
        norm = norm if is_one(factor) else norm * factor
        skip = self.decide(total.loss, total.weight, norm)
        for callback in self._callbacks:
            callback.before_step(step, factor)
        factor = with_clipping(factor, norm, self._clip_norm)
        if not is_one(factor):
            _multiply(gradients, factor)
        self.step_optimizer(skip)
        for callback in self._callbacks:
            callback.after_step()
        self._statistics.restore(only_if=skip)
        self._clear_gradients()
        scale = self._scaler.adapt(non_finite(norm) * (1 - non_finite(total.loss))) if self._scaler else 1.0
        return StepResult(total.loss, total.weight, norm, skip, zeroed, scale)

    def state_dict(self) -> dict[str, Any]:
        scaler = self._scaler and [self._scaler.scale, self._scaler.clean_updates]
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": scaler,
            "beyond_model": self._beyond_model,
            "stopped": float(self._stopped),
            "has_checked_weights": self._accumulator.has_checked_weights,
            "layout": self._layout(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._stopped = state.get("stopped", 0.0)
        self._accumulator.has_checked_weights = state.get("has_checked_weights", False)
        self._load_tensors(state)

    def fork_from(self, state: Mapping[str, Any]) -> None:
        """A fork takes the optimizer's moments, and keeps its own learning rate and weight decay."""
        if state.get("layout") != self._layout():
            raise ValueError("a fork needs its parent's `optimizer`, `freeze` and `param_groups` patterns")
        load_moments(self.optimizer, state["optimizer"])
        self._load_tensors(state)

    def close(self) -> None:
        self._accumulator.close()
        if self._all_reduce:
            self._all_reduce.close()
        self._clear_gradients()

    def _layout(self) -> list[Any]:
        """Names the optimizer's class, and the parameter that each entry of its state belongs to."""
        places = {parameter: place for place, parameter in enumerate(self._parameters)}
        return [type(self.optimizer).__name__, *(places.get(each) for each in owned_parameters(self.optimizer))]

    def _load_tensors(self, state: Mapping[str, Any]) -> None:
        pairs = list(zip(self._beyond_model, state["beyond_model"], strict=True))
        if self._scaler and state["scaler"]:  # with precision="auto", the last GPU may have had none
            pairs += zip([self._scaler.scale, self._scaler.clean_updates], state["scaler"], strict=True)
        for tensor, saved in pairs:
            tensor.detach().copy_(saved.detach())

    def _accumulate(self, step: Step) -> AccumulatedLoss | None:
        work = partial(self._accumulator.run, step, self._all_reduce.overlapping if self._all_reduce else None)
        return self._batcher.run(step.batches, work, self._undo)

    def _gradients(self) -> Gradients:
        gradients = []
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    needs_dense = needs_dense_gradient(self.optimizer, parameter)
                    parameter.grad = gradient.to_dense() if needs_dense else gradient.coalesce()
                    gradient = parameter.grad.values() if parameter.grad.is_sparse else parameter.grad
                gradients.append(gradient)
        return [gradients] if gradients and self._is_of_one_kind else by_kind(gradients)

    def decide(self, loss: torch.Tensor, weight: Scalar, norm: torch.Tensor) -> torch.Tensor:
        """Returns the flag that makes the optimizer skip this step."""
        skip = non_finite(norm + loss)
        if self._on_nonfinite == "stop":  # the host finds out later, and until then the weights must stay as they are
            fault = (non_finite(loss) if self._scaler else skip) * (weight != 0)
            self._stopped = fault.clamp(min=self._stopped)
            return skip.maximum(self._stopped)
        return skip

    def step_optimizer(self, skip: torch.Tensor) -> None:
        self.is_stepping = True
        if isinstance(self.optimizer, FusedOptimizer):
            self.optimizer.step_unless(skip)
        elif not skip:
            self.optimizer.step()
        self.is_stepping = False

    def _undo(self) -> None:
        if self._all_reduce:
            self._all_reduce.abandon()
        self._clear_gradients()
        self._statistics.restore()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


class GradientAccumulator:
    """Gradient accumulation that gives the gradient of the weighted mean loss, however the samples are split.

    An effective batch's total weight is known only at its end, so each micro-batch is weighted against the first. That
    keeps every backward pass near its natural size, which half precision needs, and equal micro-batches need no
    arithmetic.
    """

    def __init__(self, loss_fn: WeightedLoss, trained: list[torch.Tensor]) -> None:
        self._trained = trained
        self._loss_fn = loss_fn
        self._is_empty: torch.Tensor | None = None
        self._masks: list[torch.utils.hooks.RemovableHandle] = []
        self.has_checked_weights = False

    def run(
        self, step: Step, around_last_backward: Around | None, micro_batches: MicroBatches
    ) -> AccumulatedLoss | None:
        """Runs the forward and backward passes. Returns None if every micro-batch had a weight of zero."""
        loss, scaler, samples = None, self._loss_fn.precision.scaler, step.samples
        left = sum(batch.size for batch in step.batches) if around_last_backward else 0
        total: Scalar = 0.0
        expected: Scalar = 0.0
        for batch, micro_batch in micro_batches:
            mean, weight = self._loss_fn(batch, micro_batch.size)
            left -= micro_batch.size
            if isinstance(weight, float) and not weight:
                continue
            if isinstance(weight, float) and isinstance(expected, float):
                if micro_batch.size < samples and not self.has_checked_weights:
                    self._check_weights(micro_batch.data, is_weighted=weight != micro_batch.size)
                expected = expected or weight
                share: Scalar = weight / expected
                value = mean.detach()
            else:  # the same, for a weight that is on the device and must not be read
                weight, expected = _like(mean, weight), _like(mean, expected)
                expected = torch.where(expected > 0, expected, weight)
                is_empty = weight == 0
                share, value = (weight / expected).masked_fill(is_empty, 0), mean.detach().masked_fill(is_empty, 0)
                self._drop_gradients_if(is_empty if micro_batch.size < samples else None)
            if scaler or not is_one(share):
                mean = mean * (scaler.scale * share if scaler else share)
            try:
                if around_last_backward and not left:
                    with around_last_backward(expected):
                        mean.backward()
                else:
                    mean.backward()
            finally:
                self._is_empty = None
            value = value if is_one(share) else value * share
            loss = value if loss is None else loss + value
            total = total + weight
        if loss is None:
            return None
        correction = expected / total
        return AccumulatedLoss(loss if is_one(correction) else loss * correction, total, correction, expected)

    def close(self) -> None:
        for mask in self._masks:
            mask.remove()

    def _drop_gradients_if(self, is_empty: torch.Tensor | None) -> None:
        """Masks the gradients of a micro-batch with no weight. Its mean is 0/0, so they are NaN even times zero."""
        self._is_empty = is_empty
        if is_empty is not None and not self._masks:
            parameters = dict.fromkeys([*self._loss_fn.model.parameters(), *self._trained])
            self._masks = [each.register_hook(self._mask) for each in parameters if each.requires_grad]

    def _mask(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if self._is_empty is None or gradient is None:
            return None
        if gradient.is_sparse:
            return torch.zeros_like(gradient) if self._is_empty else None
        return gradient.masked_fill(self._is_empty, 0)

    def _check_weights(self, batch: object, *, is_weighted: bool) -> None:
        self.has_checked_weights = True
        if not is_weighted and scores_tokens(batch):
            self._loss_fn.recorder.note(
                "unweighted_tokens",
                "The batches hold padded labels but the loss has no weight, so accumulating gives short sequences "
                "too much say; return `(mean, token_count)`.",
            )


class RunningStatistics:
    """Saves and restores buffers such as running means, which a forward pass changes even if its step is skipped.

    Buffers of one type are copied together, so the number of kernels does not grow with the number of layers.
    """

    def __init__(self, model: nn.Module) -> None:
        self._watched = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if module.training and may_change(module, name, buffer)
        ]
        self._layout: Layout | None = None  # at the last save
        self._copies: list[_Copy] = []

    def save(self) -> None:
        if not self._watched:
            return
        buffers = self._buffers()
        if (layout := _buffer_layout(buffers)) != self._layout:
            alike: defaultdict[object, Buffers] = defaultdict(dict)
            for place, buffer in buffers.items():
                alike[buffer.dtype, buffer.device][place] = buffer
            self._layout, self._copies = layout, [_Copy(each) for each in alike.values()]
        with torch.no_grad():
            for copy in self._copies:
                copy.save(buffers)

    def restore(self, only_if: torch.Tensor | None = None) -> None:
        """Restores the saved values. `only_if` is a flag on the device, which is never read."""
        if self._layout is None:
            return
        buffers, condition = self._buffers(), None if only_if is None else only_if.bool()
        layout = _buffer_layout(buffers)
        unchanged = {place: each for place, each in buffers.items() if layout[place] == self._layout.get(place)}
        with torch.no_grad():
            for copy in self._copies:
                copy.restore(unchanged, condition)
            for place in buffers.keys() - self._layout.keys():  # a lazy layer has run for the first time
                first = self._watched[place][1] == "running_var"
                buffers[place].fill_(first) if condition is None else buffers[place].masked_fill_(condition, first)

    def _buffers(self) -> Buffers:
        """Looks the buffers up each time, since a module may replace them."""
        found = enumerate(getattr(module, name) for module, name in self._watched)
        return {place: each for place, each in found if each is not None and not nn.parameter.is_lazy(each)}


class _Copy:
    """A saved copy of buffers that have one type and device."""

    def __init__(self, buffers: Buffers) -> None:
        self._places = list(buffers)
        self._saved, self._saved_parts = _flat_like(list(buffers.values()))
        self._merged, self._merged_parts = _flat_like(list(buffers.values()))

    def save(self, buffers: Buffers) -> None:
        torch._foreach_copy_(self._saved_parts, [buffers[place] for place in self._places])

    def restore(self, buffers: Buffers, condition: torch.Tensor | None) -> None:
        targets = [buffers.get(place, spare) for place, spare in zip(self._places, self._merged_parts, strict=True)]
        if condition is not None:
            torch._foreach_copy_(self._merged_parts, targets)
            torch.where(condition.to(self._saved.device), self._saved, self._merged, out=self._merged)
        torch._foreach_copy_(targets, self._saved_parts if condition is None else self._merged_parts)


def with_clipping(factor: Scalar, norm: torch.Tensor, clip_norm: Scalar | None) -> Scalar:
    """Adds clipping to the gradients' factor, with the epsilon of `clip_grad_norm_`, so that a plain loop agrees."""
    if clip_norm is None:
        return factor
    clipping = (norm + 1e-6).reciprocal_().mul_(clip_norm).clamp_max_(1.0)
    return clipping if is_one(factor) else clipping * factor


def _total_norm(gradients: Gradients, loss: torch.Tensor) -> torch.Tensor:
    norms: list[torch.Tensor] = []
    for alike in gradients:
        first = alike[0]
        is_half = first.dtype.itemsize < 4  # its own type would overflow, or round
        found = torch._foreach_norm(alike, 2, torch.float32) if is_half else torch._foreach_norm(alike)
        norms += found if first.device == loss.device else [each.to(loss.device) for each in found]
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros_like(loss)
    return norm


def _multiply(gradients: Gradients, factor: Scalar) -> None:
    for alike in gradients:
        if isinstance(factor, float):
            torch._foreach_mul_(alike, factor)
        elif (first := alike[0]).is_cuda:  # on a GPU this is one kernel only if the types agree
            torch._foreach_mul_(alike, factor.to(first.device, first.dtype))
        else:
            torch._foreach_mul_(alike, factor if factor.device == first.device else factor.to(first.device))


def _like(mean: torch.Tensor, value: Scalar) -> torch.Tensor:
    return torch.full_like(mean, value) if isinstance(value, float) else value.detach().reshape(()).to(mean)


def _flat_like(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    sizes = [each.numel() for each in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    return flat, [part.view(each.shape) for part, each in zip(flat.split(sizes), tensors, strict=True)]


def _buffer_layout(buffers: Buffers) -> Layout:
    return {place: (each.shape, each.dtype, each.device) for place, each in buffers.items()}


def may_change(module: nn.Module, name: str, buffer: torch.Tensor) -> bool:
    if hasattr(module, "running_mean"):
        return True
    is_stored = name not in getattr(module, "_non_persistent_buffers_set", ())
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and buffer.is_floating_point()
    return is_stored and is_plain and buffer.is_contiguous() and buffer.numel() <= SMALL_BUFFER
