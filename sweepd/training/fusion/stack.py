"""Holds the weights of several trials in one set of tensors, and runs their losses at once under `torch.vmap`.

The first member's model and loss do the computing, with the stacked tensors in place of its own. Each member's
parameters and buffers are made to point into the stack, so its own `Trainer` can still validate, diagnose or save it.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweepd.training.data.structure import mapped
from sweepd.training.devices import Scalar, is_one, non_finite, reading_waits
from sweepd.training.fusion.overrides import Overrides
from sweepd.training.fusion.tracing import (
    CannotFuse,
    Scores,
    Trace,
    dropouts_of,
    replacing_dropout,
    score,
    trainable,
    without_fast_path,
)
from sweepd.training.fusion.updates import RowUpdate, alias, has_kernel
from sweepd.training.losses import AccumulatedLoss
from sweepd.training.optimizers import owned_parameters
from sweepd.training.precision import GROWTH_INTERVAL
from sweepd.training.randomness import reseed
from sweepd.training.step import SMALL_BUFFER, may_change, with_clipping
from sweepd.training.trainer import Trainer

ALIGNMENT = 16  # elements, so that each parameter starts on a cache line


class Batches(NamedTuple):
    """One batch of each member."""

    example: Any  # the first member's
    tensors: list[torch.Tensor]  # its leaves if all members have that same batch, and otherwise everyone's, stacked
    is_shared: bool
    samples: int
    trace: Trace
    seeds: Sequence[int] | None  # None if the random numbers go on from the batch before
    drops: bool = True  # false only to compare all else


class Gradients(NamedTuple):
    """Describes each member's gradient, which is in the stack."""

    loss: torch.Tensor
    weight: Scalar
    norm: torch.Tensor
    scale: Scalar  # what the stored gradients still have to be multiplied by
    skip: torch.Tensor
    zeroed: Scalar


class Stack:
    def __init__(self, trainers: Sequence[Trainer], reached: Sequence[bool]) -> None:
        """`reached` is as in a `Trace`. The stack has copies, and changes no member, until `adopt` is called."""
        self._trainers, self._first = trainers, trainers[0]
        first, size = self._first, len(trainers)
        self._device, self._config = first.loss_fn.precision.device, first.config
        self._owned = [[*each.model.parameters(), *each.model.buffers()] for each in trainers]
        place_of = {each: place for place, each in enumerate(self._owned[0])}
        is_reached = dict(zip(trainable(first.model), reached, strict=True))
        self.trained = [place_of[each] for each in owned_parameters(first.updater.optimizer) if is_reached.get(each)]
        ends = [
            *accumulate((-(-self._owned[0][at].numel() // ALIGNMENT) * ALIGNMENT for at in self.trained), initial=0)
        ]
        self._spans = [slice(*ends[at : at + 2]) for at in range(len(self.trained))]
        self.weights = self._owned[0][self.trained[0]].new_zeros(size, ends[-1])
        self.gradients = torch.zeros_like(self.weights)
        self._gradient_parts = self._parts(self.gradients)
        parts = dict(zip(self.trained, self._parts(self.weights), strict=True))
        with torch.no_grad():
            copies = [torch.stack(each).contiguous() for each in zip(*self._owned, strict=True)]
            self._values = [parts[at].copy_(each) if at in parts else each for at, each in enumerate(copies)]
        self._inputs = [
            it.detach().requires_grad_(own.requires_grad) for it, own in zip(self._values, place_of, strict=True)
        ]
        unreached = [place_of[each] for each in is_reached if not is_reached[each]]
        self._leaves = [self._inputs[at] for at in (*self.trained, *unreached)]

        tables: list[Any] = [
            table for module in first.model.modules() for table in (module._parameters, module._buffers)
        ]
        self._slots = [(table, name, place_of[it]) for table in tables for name, it in table.items() if it is not None]
        changing = {
            place_of[buffer]: may_change(module, name, buffer)
            for module in first.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.numel() <= SMALL_BUFFER
        }
        self._buffers = [(self._values[at], self._values[at].clone(), is_undone) for at, is_undone in changing.items()]
        self._dropouts = dropouts_of(first.model)
        self._rates = [tuple(module.p for module in dropouts_of(each.model)) for each in trainers]
        self._generators: list[tuple[torch.Generator, tuple[float, ...]]] = []  # one for each seed and set of rates
        self._generator_of = torch.zeros(size, 1, dtype=torch.long, device=self._device)
        self._last_generators: list[int] = []
        self._ones = torch.ones(size, dtype=self.weights.dtype, device=self._device)
        scalers = [scaler for each in trainers if (scaler := each.loss_fn.precision.scaler)]
        self._scale = torch.stack([each.scale for each in scalers]) if scalers else None
        self._clean_updates = torch.stack([each.clean_updates for each in scalers]) if scalers else None
        self._counts = torch.zeros(size, len(self.trained), dtype=torch.float32, device=self._device)
        self._skip = torch.zeros(size, dtype=torch.float32, device=self._device)
        self.skips = self._skip.unbind()
        self.updates: list[RowUpdate | None] = [None] * size  # None for a member whose own optimizer has to step
        self._addresses: list[list[int]] = []
        self._member_gradients: dict[int, list[torch.Tensor]] = {}

    def adopt(self) -> None:
        """Makes each member's tensors point into the stack."""
        for member, (trainer, owned) in enumerate(zip(self._trainers, self._owned, strict=True)):
            for tensor, stacked in zip(owned, self._values, strict=True):
                tensor.data = alias(stacked[member])
            self._addresses.append([each.data_ptr() for each in owned])
            if (scaler := trainer.loss_fn.precision.scaler) and self._scale is not None:
                scaler.scale, scaler.clean_updates = alias(self._scale[member]), alias(self._clean_updates[member])  # type: ignore[index]
            if has_kernel(trainer.updater.optimizer):
                self.updates[member] = self.row_update(member, trainer.updater.optimizer, owned)

    def row_update(self, member: int, optimizer: torch.optim.Optimizer, owned: Sequence[torch.Tensor]) -> RowUpdate:
        places = {owned[at]: span for at, span in zip(self.trained, self._spans, strict=True)}
        return RowUpdate(optimizer, places, self.weights[member], self.gradients[member], self._counts[member])

    def holds(self, member: int) -> bool:
        """False once the user's code has moved or replaced any of that member's tensors."""
        update = self.updates[member]
        is_in_place = [each.data_ptr() for each in self._owned[member]] == self._addresses[member]
        return is_in_place and (update is None or update.is_current)

    def score(self, batches: Batches) -> Scores:
        """Gives each mean, and each weight that is a tensor, a row for each member."""
        if batches.seeds and (batches.trace.draws or batches.trace.dropout_inputs):
            self._reseed(batches.seeds, draws=batches.trace.draws)
        inputs = iter(batches.trace.dropout_inputs)

        def dropout(generator: torch.Tensor, place: int, values: torch.Tensor) -> torch.Tensor:
            ones = next(inputs)
            if not batches.drops:
                return values
            if not self._generators:
                return values * _mask(ones, self._rates[0][place], None)
            masks = torch.stack([_mask(ones, rates[place], each) for each, rates in self._generators])
            return values * masks.index_select(0, generator)[0]

        return self._call(batches, dropout, "same")

    def check_control_flow(self, batches: Batches) -> bool:
        """Raises if the code reads any value that could differ between members or steps, as `.item()` does.

        Returns a trace's `allows_any_layout`.
        """
        size = len(self._trainers)

        def run(trace: Trace) -> bool:
            tensors = [torch.stack([each] * size) if batches.is_shared else each.clone() for each in batches.tensors]
            self.save_buffers()
            try:
                own = batches._replace(tensors=tensors, is_shared=False, trace=trace)
                self._call(own, lambda *given: given[-1], "different")
            finally:
                self.restore_buffers()
            return trace.allows_any_layout

        with contextlib.suppress(RuntimeError):
            return run(Trace(allows_any_layout=True))
        return run(Trace())

    def backward(self, micro_batches: Sequence[Batches]) -> Gradients:
        """Accumulates the gradient of each member's weighted mean loss, as `Updater` does for one."""
        self.save_buffers()
        total = self.accumulate(micro_batches)
        norm = torch.linalg.vector_norm(self.gradients, dim=1)
        zeroed: Scalar = 0.0
        if self._config.on_nonfinite == "zero":
            zeroed = non_finite(norm)
            norm = torch.linalg.vector_norm(self.gradients.nan_to_num_(0.0, 0.0, 0.0), dim=1)
        scale = total.correction if self._scale is None else total.correction / self._scale.to(norm.dtype)
        norm = norm if is_one(scale) else norm * scale
        return Gradients(total.loss, total.weight, norm, scale, non_finite(norm + total.loss), zeroed)

    def stop_at_first_skip(self, found: Gradients) -> Gradients:
        """For `on_nonfinite="stop"`, under which each member's `Updater` remembers a skip."""
        rows = zip(self._trainers, found.loss, found.weight * self._ones, found.norm, strict=True)
        return found._replace(skip=torch.stack([each.updater.decide(*row) for each, *row in rows]))

    def clip(self, found: Gradients, clip_norms: torch.Tensor | None) -> None:
        """Readies the gradients, the step counts and `skips` for the members' optimizers."""
        factor = with_clipping(found.scale, found.norm, clip_norms)
        if not is_one(factor):
            self.gradients.mul_(factor if isinstance(factor, float) else factor[:, None])
        self._skip.copy_(found.skip)
        self._counts += (1 - found.skip)[:, None]

    def end_step(self, found: Gradients) -> torch.Tensor:
        """Undoes what skipped steps did to the buffers, and returns a row for each field of `StepResult`."""
        if self._buffers and (reading_waits(self._device) or found.skip.any()):
            is_skipped = found.skip.bool()
            for buffer, saved, is_undone in self._buffers:
                if is_undone:
                    torch.where(is_skipped.view(-1, *[1] * (buffer.ndim - 1)), saved, buffer, out=buffer)
        loss_scale: Scalar = 1.0
        if self._scale is not None and self._clean_updates is not None:  # as `LossScaler.adapt`
            overflowed = (non_finite(found.norm) * (1 - non_finite(found.loss))).bool()
            self._clean_updates.add_(1).masked_fill_(overflowed, 0)
            grows = self._clean_updates == GROWTH_INTERVAL
            self._clean_updates.masked_fill_(grows, 0)
            scale = self._scale * torch.where(overflowed, 0.5, 1.0 + grows)
            loss_scale = self._scale.copy_(scale.where(scale.isfinite(), self._scale))
        fields = found.loss, found.weight, found.norm, found.skip, found.zeroed, loss_scale
        return torch.stack([self._ones * each if isinstance(each, float) else each for each in fields])

    @contextlib.contextmanager
    def lending_gradients(self, member: int) -> Iterator[None]:
        """Shows a member its gradients as `.grad`."""
        if member not in self._member_gradients:
            self._member_gradients[member] = self.gradients_of(member)
        parameters = [self._owned[member][at] for at in self.trained]
        for parameter, gradient in zip(parameters, self._member_gradients[member], strict=True):
            parameter.grad = gradient
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.grad = None

    def gradients_of(self, member: int) -> list[torch.Tensor]:
        """In the order of `trained`."""
        return [each[member] for each in self._gradient_parts]

    def buffers_of(self, member: int) -> list[torch.Tensor]:
        """Returns copies."""
        return [each[member].clone() for each in self._values[len([*self._first.model.parameters()]) :]]

    def restore_buffers(self) -> None:
        for buffer, saved, _ in self._buffers:
            buffer.copy_(saved)

    def save_buffers(self) -> None:
        if self._buffers:
            torch._foreach_copy_([each[1] for each in self._buffers], [each[0] for each in self._buffers])

    def _parts(self, rows: torch.Tensor) -> list[torch.Tensor]:
        shapes = (self._owned[0][at].shape for at in self.trained)
        spans = zip(self._spans, shapes, strict=True)
        return [rows[:, it.start : it.start + shape.numel()].view(len(rows), *shape) for it, shape in spans]

    def accumulate(self, micro_batches: Sequence[Batches]) -> AccumulatedLoss:
        """As in `GradientAccumulator`, each micro-batch is weighted against the first that has any weight."""
        loss = None
        total: Scalar = 0.0
        expected: Scalar = 0.0
        for batches in micro_batches:
            means, weight = self.score(batches)["loss"]
            means, is_empty = means.float() if means.dtype.itemsize < 4 else means, None
            if isinstance(weight, float) and isinstance(expected, float):
                expected = expected or weight
                share: Scalar = weight / expected
                values = means.detach()
            else:
                weight, expected = self._ones * weight, self._ones * expected
                expected, is_empty = torch.where(expected > 0, expected, weight), weight == 0
                share, values = (weight / expected).masked_fill(is_empty, 0), means.detach().masked_fill(is_empty, 0)
            factor = share if self._scale is None else self._scale * share
            factors = (self._ones if is_one(factor) else self._ones * factor).to(means.dtype)
            found = torch.autograd.grad(means, self._leaves, factors, allow_unused=True)
            gradients = [each for each in found[: len(self.trained)] if each is not None]
            if not len(self.trained) == len(gradients) == sum(each is not None for each in found):
                raise CannotFuse("the parameters that its loss reaches vary from step to step")
            if is_empty is not None:  # the mean of nothing is NaN, and so are its gradients
                gradients = [each.masked_fill(is_empty.view(-1, *[1] * (each.ndim - 1)), 0) for each in gradients]
            (torch._foreach_copy_ if loss is None else torch._foreach_add_)(self._gradient_parts, gradients)
            values = values if is_one(share) else values * share
            loss, total = values if loss is None else loss + values, total + weight
        assert loss is not None
        correction = expected / total
        return AccumulatedLoss(loss if is_one(correction) else loss * correction, total, correction, expected)

    def _call(self, batches: Batches, dropout: Any, randomness: str) -> Scores:
        numbers: dict[tuple[str, int], float] = {}  # `vmap` passes on only tensors
        names: list[tuple[str, int]] = []
        count, trace = len(self._inputs), batches.trace
        is_plain = self._device.type == "cpu" and not (trace.draws or self._first.loss_fn.precision.is_half)
        overrides = Overrides(samples_innermost=is_plain and trace.allows_any_layout)

        def run(generator: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            leaves = iter(batches.tensors if batches.is_shared else inputs[count:])
            batch = mapped(batches.example, lambda leaf: None if leaf is None else next(leaves))
            for table, name, place in self._slots:
                table[name] = inputs[place]
            with replacing_dropout(self._dropouts, lambda *given: dropout(generator, *given)), overrides:
                scores = score(self._first, batch, batches.samples)
            values = {(name, part): it for name, pair in scores.items() for part, it in enumerate(pair)}
            numbers.update({key: float(it) for key, it in values.items() if not isinstance(it, torch.Tensor)})
            names.extend(key for key in values if key not in numbers)
            return tuple(values[key].reshape(()) if values[key].ndim else values[key] for key in names)

        try:
            with without_fast_path(), self._attention(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # which is measured
                given = () if batches.is_shared else batches.tensors
                rows = torch.vmap(run, randomness=randomness)(self._generator_of, *self._inputs, *given)
        finally:
            for table, name, place in self._slots:
                table[name] = self._owned[0][place]
        found = {**numbers, **dict(zip(names, rows, strict=True))}
        return {name: (found[name, 0], found[name, 1]) for name, _ in [*names, *numbers]}

    def _attention(self) -> contextlib.AbstractContextManager[Any]:
        """`vmap` could run the CPU's fused attention only in a loop."""
        return sdpa_kernel(SDPBackend.MATH) if self._device.type == "cpu" else contextlib.nullcontext()

    def _reseed(self, seeds: Sequence[int], *, draws: bool) -> None:
        """Members with the same seed and rates share their dropout masks, as they would alone."""
        keys = list(zip(seeds, self._rates, strict=True))
        distinct = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        if len(distinct) == 1:
            self._generators = []
            reseed(seeds[0], self._device)
            return
        if draws:
            raise CannotFuse("its loss draws random numbers, which would differ between the trials")
        self._generators = [(torch.Generator(self._device).manual_seed(seed), rates) for seed, rates in distinct]
        if (places := [distinct[key] for key in keys]) != self._last_generators:
            self._last_generators = places
            self._generator_of.copy_(torch.tensor(places, device="cpu")[:, None])


def _mask(ones: torch.Tensor, rate: float, generator: torch.Generator | None) -> torch.Tensor:
    """Draws what `torch.dropout` draws on the CPU, in the same memory order."""
    if not 0 < rate < 1:
        return ones * (1 - rate)
    return torch.empty_like(ones).bernoulli_(1 - rate, generator=generator).div_(1 - rate)
