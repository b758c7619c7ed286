"""Records the operations that a loss runs, so that trials are fused only if they compute the very same thing.

A hyperparameter that reaches the model or the loss shows here as another operation, argument or constant. The rates of
`nn.Dropout` modules are left out, since a stack gives each member its own.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sweepd.training.data.structure import mapped, tensors
from sweepd.training.fusion.fingerprint import digest
from sweepd.training.losses import mean_and_weight
from sweepd.training.trainer import Trainer

Scores = dict[str, tuple[Any, Any]]  # each name's mean and weight


class CannotFuse(Exception):
    """The message says why, and completes "It trains singly, since"."""


@dataclass
class Trace:
    """What one call of the loss did: in training with its backward pass, and in validation with `metrics`."""

    operations: list[object] = field(default_factory=list)
    dropout_inputs: list[torch.Tensor] = field(default_factory=list)  # ones, in the memory order that decides a mask
    draws: bool = False  # random numbers, beside those of `nn.Dropout`
    reached: list[bool] = field(default_factory=list)  # whether each trainable parameter gets a gradient
    bytes: int = 0  # of all results together
    allows_any_layout: bool = False  # of a linear layer's output, which `Tensor.view` may not


def trace(trainer: Trainer, batch: Any, samples: int) -> Trace:
    """Runs the loss once more, and leaves the model and the batch as they were."""
    model, found = trainer.model, Trace()
    batch = cloned(batch)
    recorder = _Recorder(found, [*model.parameters(), *model.buffers(), *(each for _, each in tensors(batch))])

    def dropout(place: int, inputs: torch.Tensor) -> torch.Tensor:
        found.operations.append(("dropout", place))
        found.dropout_inputs.append(torch.ones_like(inputs))
        return inputs.clone()

    before = _generator_states(trainer.loss_fn.precision.device)
    with keeping_buffers(model), replacing_dropout(dropouts_of(model), dropout), without_fast_path(), recorder:
        scores = score(trainer, batch, samples)
        found.operations.append(recorder.describe(scores))
        if torch.is_grad_enabled():
            gradients = torch.autograd.grad(scores["loss"][0], trainable(model), allow_unused=True)
            found.operations.append(recorder.describe(gradients))
            found.reached = [each is not None for each in gradients]
    after = _generator_states(trainer.loss_fn.precision.device)
    if after[0] != before[0]:
        raise CannotFuse("its loss draws from Python's or NumPy's random numbers")
    found.draws = after[1] != before[1]
    return found


def score(trainer: Trainer, batch: Any, samples: int) -> Scores:
    """Calls the loss and, in validation, `metrics`."""
    config = trainer.config
    with trainer.loss_fn.precision.autocast():
        results = {"loss": config.loss(trainer.model, batch)}
        if config.metrics and not torch.is_grad_enabled():
            results |= config.metrics(trainer.model, batch)
    return {name: mean_and_weight(result, samples) for name, result in results.items()}


def cloned(batch: Any) -> Any:
    """For an extra call of the loss, which may change its batch in place."""
    return mapped(batch, lambda leaf: None if leaf is None else leaf.clone())


def trainable(model: nn.Module) -> list[torch.Tensor]:
    return [each for each in model.parameters() if each.requires_grad]


def dropouts_of(model: nn.Module) -> list[nn.Dropout]:
    return [it for it in model.modules() if type(it) is nn.Dropout and not it.inplace and "forward" not in vars(it)]


@contextlib.contextmanager
def replacing_dropout(
    modules: Sequence[nn.Dropout], dropout: Callable[[int, torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    """`dropout` is given the module's place among `modules`, and its input."""
    active = {module: place for place, module in enumerate(modules) if module.training}
    for module, place in active.items():
        vars(module)["forward"] = partial(dropout, place)
    try:
        yield
    finally:
        for module in active:
            del vars(module)["forward"]


@contextlib.contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    saved = [(each, each.clone()) for each in model.buffers()]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.copy_(values)


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """In eval mode, transformer layers would call one kernel that `vmap` can only run in a loop."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class _Recorder(TorchDispatchMode):
    """Names each tensor by where it came from. One that came from nowhere is a constant, and counts by its value."""

    def __init__(self, found: Trace, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found = found
        self._origins: dict[int, tuple[int, torch.Tensor]] = {}  # the tensor keeps its address from reuse
        self._constants: dict[int, torch.Tensor] = {}  # by address; their views are constants too
        for each in inputs:
            self._add(each)

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        self._found.operations.append((operator, self.describe(arguments), options and self.describe(options)))
        result = operator(*arguments, **options or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor):
                self._found.bytes += self._add(each) * each.numel() * each.element_size()
        return result

    def describe(self, item: Any) -> object:
        if isinstance(item, dict):
            return [(name, self.describe(each)) for name, each in item.items()]
        if isinstance(item, tuple | list):
            return [self.describe(each) for each in item]
        if not isinstance(item, torch.Tensor):
            return repr(item)
        if origin := self._origins.get(item.untyped_storage().data_ptr()):
            return origin[0], item.shape, item.dtype
        if item.requires_grad:
            raise CannotFuse("its loss trains a tensor that is no parameter of the model")
        self._constants[item.untyped_storage().data_ptr()] = item
        return digest(item)

    def _add(self, tensor: torch.Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        if is_new := address not in self._origins and address not in self._constants:
            self._origins[address] = len(self._origins), tensor
        return is_new


def _generator_states(device: torch.device) -> tuple[object, object]:
    _, key, *place = np.random.get_state()
    on_device = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return (random.getstate(), np.asarray(key).tobytes(), place), (torch.get_rng_state().numpy().tobytes(), on_device)
