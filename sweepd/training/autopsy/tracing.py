"""Follows a NaN back to the operation that made it."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sweepd.training.data.structure import tensors
from sweepd.training.patterns import plain_name

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")


@dataclass(frozen=True)
class Culprit:
    operation: str
    module: str | None  # None in the loss function, and "" in the model's own `forward`
    line: str | None
    largest_input: float
    dtype: torch.dtype | None = None
    is_first: bool = True  # else what it was given was not finite already

    def __str__(self) -> str:
        place = f"`{self.module}`" if self.module else "the loss function" if self.module is None else "the model"
        return f"`{self.operation}` in {place}{f' ({self.line})' if self.line else ''}"

    def evidence(self) -> dict[str, Any]:
        return {
            "operation": self.operation,
            "module": self.module,
            "line": self.line,
            "largest_input": self.largest_input,
        }


class ForwardTrace(TorchFunctionMode):
    """Gives each non-finite tensor the culprit of its non-finite input, or else the operation that made it.

    So a mask's infinities, which a softmax then removes, are never blamed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.culprits = WeakIdKeyDictionary()
        self._modules: list[str] = []

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._entering(plain_name(name))))
                    stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "?")
        if name == "__get__" or "empty" in name:  # an attribute; or memory that is yet to be written
            return func(*args, **(kwargs or {}))
        inputs = _floats([args, dict(kwargs or {})])
        spoiled = sorted((each for each in inputs if not _is_finite(each)), key=lambda each: not each.isnan().any())
        had_nan = bool(spoiled and spoiled[0].isnan().any())
        largest = _largest(inputs)  # before the call, which may be in place
        result = func(*args, **(kwargs or {}))
        module = self._modules[-1] if self._modules else None
        for output in _floats(args[0] if name == "__setitem__" else result):
            _mark_nodes(output.grad_fn, module=module, had_finite_inputs=not spoiled)
            if _is_finite(output):
                continue
            own = Culprit(name.strip("_"), module, _own_line(traceback.format_stack()), largest, output.dtype)
            inherited = self.culprits.get(spoiled[0], replace(own, is_first=False)) if spoiled else own
            # Infinities that were written on purpose are to blame only together with what turned them into NaN.
            was_meant = re.match(r"masked_fill|full|fill|where", inherited.operation) and inherited.is_first
            self.culprits[output] = own if was_meant and not had_nan and output.isnan().any() else inherited
        return result

    def _entering(self, name: str) -> Callable[..., None]:
        return lambda *_: self._modules.append(name)

    def _leave(self, *_: object) -> None:
        self._modules.pop()


def trace_backward(mean: torch.Tensor) -> Culprit | None:
    """Run the backward pass, and return the first operation that made a non-finite gradient from finite ones.

    Anomaly detection supplies the line of the forward pass. Its own check would pass over an infinity, such as the
    slope of `sqrt` at zero, and blame whatever next multiplies that by zero.
    """
    found: list[Culprit] = []

    def watch(node: Any) -> None:
        name, metadata = node.name(), node.metadata

        def check(made: Any, given: Any) -> None:
            if not found and not all(map(_is_finite, _floats(made))):
                line = _own_line(metadata.get("traceback_", ()))
                is_first = metadata.get("had_finite_inputs", True)
                found.append(Culprit(name, metadata.get("module"), line, _largest(_floats(given)), is_first=is_first))

        node.register_hook(check)

    for node in _nodes(mean.grad_fn):
        watch(node)
    mean.backward()
    return next(iter(found), None)


def _nodes(root: Any, is_new: Callable[[Any], bool] = lambda node: True) -> Iterator[Any]:
    seen, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not hasattr(node, "variable") and is_new(node):
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def _mark_nodes(root: Any, **marks: object) -> None:
    for node in _nodes(root, lambda node: "module" not in node.metadata):
        node.metadata.update(marks)


def _floats(value: Any) -> list[torch.Tensor]:
    found = (each for _, each in tensors(value) if not nn.parameter.is_lazy(each))
    return [each for each in found if each.is_floating_point() and each.layout == torch.strided and not each.is_nested]


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.detach().isfinite().all())


def _largest(inputs: Iterable[torch.Tensor]) -> float:
    return max((each.detach().nan_to_num(0, 0, 0).abs().max().item() for each in inputs if each.numel()), default=0.0)


def _own_line(stack: Iterable[str]) -> str | None:
    """The innermost line that is neither PyTorch's nor ours, and was reached from the replay."""
    line = None
    for path, number in re.findall(r'^ *File "(.+)", line (\d+)', "".join(stack), re.MULTILINE):
        if path.startswith(str(Path(__file__).parent)) and path != __file__:
            line = None
        elif not path.startswith(_LIBRARIES):
            line = f"{Path(path).name}:{number}"
    return line
